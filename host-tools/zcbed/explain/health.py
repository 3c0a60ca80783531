"""Outside the suite, too, a kernel's own complaint is the better account of a failure."""

import contextlib
from collections.abc import Iterator

from zcbed.errors import KernelFailure, MissingFeature, ZcbedError
from zcbed.guest.process import GuestError
from zcbed.net.lab import Lab


@contextlib.contextmanager
def watching_health(lab: Lab) -> Iterator[None]:
    """Raise KernelBug if the kernel crashes or warns during the block."""
    try:
        yield
    except (KernelFailure, GuestError, MissingFeature, ZcbedError):
        _check(lab)
        raise
    _check(lab)


def _check(lab: Lab) -> None:
    if lab.current_guest:
        lab.current_guest.check_health()
