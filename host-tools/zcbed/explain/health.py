"""Outside the suite, too, a kernel's own complaint is the better account of a failure."""

import contextlib
from collections.abc import Iterator

from zcbed.errors import KernelFailure, ZcbedError
from zcbed.guest.guest import Guest
from zcbed.guest.process import GuestError


@contextlib.contextmanager
def watching_health(guest: Guest) -> Iterator[None]:
    """Raise KernelBug if the kernel crashes or warns during the block."""
    try:
        yield
    except (KernelFailure, GuestError, ZcbedError):
        guest.check_health()
        raise
    guest.check_health()
