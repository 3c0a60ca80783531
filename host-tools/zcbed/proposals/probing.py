"""Ask a guest whether its kernel has a feature, and remember the answer."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from zcbed.errors import KernelFailure, MissingFeature
from zcbed.guest.guest import Guest

AnswerT = TypeVar("AnswerT")


def once_per_kernel(probe: Callable[[Guest], AnswerT], option: str) -> Callable[[Guest], AnswerT]:
    """`probe` may raise MissingFeature. If the config has `option`, that is the kernel's fault."""
    answers: dict[Path, AnswerT | MissingFeature] = {}

    def require(guest: Guest) -> AnswerT:
        kernel = guest.kernel
        if kernel.image not in answers:
            try:
                answers[kernel.image] = probe(guest)
            except MissingFeature as missing:
                if option in (kernel.config or {}):
                    raise KernelFailure(f"CONFIG_{option} is on, but the probe fails") from missing
                answers[kernel.image] = missing
        if isinstance(answer := answers[kernel.image], MissingFeature):
            raise answer.with_traceback(None)
        return answer

    return require
