"""Checks that record their failure and let the test go on, as the kernel's ksft_eq() does."""

import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Self

from zcbed.errors import KernelFailure
from zcbed.guest.channel import GuestLost
from zcbed.guest.process import GuestError

_SHOWN_LIMIT = 2000
_BREACHES_LIMIT, _RECORDED_LIMIT = 20, 500


def describe_comparison(got: object, wanted: object) -> str:
    if isinstance(got, bytes) and isinstance(wanted, bytes):
        pairs = enumerate(zip(got, wanted, strict=False))
        at = next((i for i, (a, b) in pairs if a != b), min(len(got), len(wanted)))
        return (
            f"{len(got)} bytes == {len(wanted)} bytes, but they differ from byte {at}: "
            f"{got[at : at + 12]!r} is not {wanted[at : at + 12]!r}"
        )
    return f"{repr(got)[:_SHOWN_LIMIT]} == {repr(wanted)[:_SHOWN_LIMIT]}"


class Checks:
    """`with check:` records the assertion, breach or failed call that ends the block."""

    def __init__(self) -> None:
        self.failures: list[BaseException] = []

    def equal(self, got: object, wanted: object, what: str = "") -> bool:
        """Record what `assert got == wanted, what` would raise, and return whether they are."""
        with self:
            if got != wanted:
                raise AssertionError(f"{what}\nassert {describe_comparison(got, wanted)}".strip())
            return True
        return False

    def breach(self, what: str) -> None:
        if len(self.failures) >= _RECORDED_LIMIT:
            raise KernelFailure(what)  # A kernel that repeats itself would be read for ever.
        self.failures.append(KernelFailure(what))

    def raise_first(self) -> None:
        """For a caller that has room for only one."""
        if self.failures:
            raise self.failures[0]

    def exhaust(self, step: Callable[[], object]) -> None:
        """Repeat a step that stops at its first breach, until it finds no new one."""
        seen: list[str] = []
        while len(seen) == len(set(seen)) < _BREACHES_LIMIT:
            with self:
                step()
                return
            seen.append(str(self.failures[-1]))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, AssertionError | GuestError) or isinstance(error, GuestLost):
            return False
        assert trace
        # A traceback ends at the handler, and the test's own line may lie further out.
        for frame, line in list(traceback.walk_stack(trace.tb_frame))[1:]:
            trace = TracebackType(trace, frame, frame.f_lasti, line)
        self.failures.append(error.with_traceback(trace))
        return True
