"""How long to wait for something that the kernel owes."""

import time
from collections.abc import Callable

from zcbed.errors import KernelFailure

_FULL, _LEAST = 10.0, 0.3


class Patience:
    """Generous while the verdict is open, and shorter with each wait that the kernel let expire.

    A kernel that loses notifications would otherwise spend the full time on every test.
    """

    def __init__(self, factor: float = 1) -> None:
        self.seconds = _FULL * factor
        self._least = _LEAST * factor
        self.hang_seconds = 3 * _FULL * factor

    def expired(self, what: str) -> KernelFailure:
        """Return the failure to raise when `what` did not happen in time."""
        failure = KernelFailure(f"{what} (waited {self.seconds:.1f} s)")
        self.seconds = max(self.seconds / 2, self._least)
        return failure

    def reached(self, condition: Callable[[], object]) -> bool:
        """Poll for a state that the kernel announces by no event."""
        deadline = time.monotonic() + self.seconds
        pause = 0.0005
        while True:
            # The last look starts after the deadline, however long the host was busy.
            last = time.monotonic() > deadline
            if (done := bool(condition())) or last:
                return done
            time.sleep(pause)
            pause = min(pause * 1.5, 0.02)

    def until(self, condition: Callable[[], object], failure: str | Callable[[], str]) -> None:
        if not self.reached(condition):
            raise self.expired(failure if isinstance(failure, str) else failure())
