"""How long to wait for something that the kernel owes."""

import itertools
import time
from collections.abc import Callable

from zcbed.errors import KernelFailure, without_numbers

_FULL = 10.0
# By whether the symptom is familiar, and whether the audited test has waited in vain already.
_SHARE = {(False, False): 1, (False, True): 0.1, (True, False): 0.03, (True, True): 0.01}
_LEAST_LOOKS = 10
_CALM_TESTS = 100


class Patience:
    """Every wait gets the full time, but for two cases in which a failure is on record.

    A symptom that has just failed a test is familiar: a kernel that loses every notification
    would otherwise take hours. And what a test waited for in vain has had its time by the audit.
    """

    def __init__(self, factor: float = 1) -> None:
        self.factor = factor
        self.seconds = _FULL * factor
        self.hang_seconds = 3 * _FULL * factor
        self.auditing = False
        self._expired: set[str] = set()
        self._familiar: set[str] = set()
        self._calm_tests = 0

    def allowance(self, what: str) -> float:
        """How long to wait before failing with `what`."""
        familiar = without_numbers(what) in self._familiar
        return self.seconds * _SHARE[familiar, self.auditing and bool(self._expired)]

    def expired(self, what: str) -> KernelFailure:
        """Return the failure to raise when `what` did not happen in time."""
        failure = KernelFailure(f"{what} (waited {self.allowance(what):.1f} s)")
        self._expired.add(without_numbers(what))
        return failure

    def end_test(self, *, failed: bool) -> None:
        self._calm_tests = 0 if self._expired else self._calm_tests + 1
        if failed:
            self._familiar |= self._expired
        if self._calm_tests >= _CALM_TESTS:
            self._familiar.clear()
        self._expired.clear()

    def reached(
        self, condition: Callable[[], object], allowance: Callable[[], float] | None = None
    ) -> bool:
        """Poll for a state that the kernel announces by no event."""
        waited, seconds, pause = 0.0, self.seconds, 0.0005
        for looks in itertools.count():
            if allowance and looks == _LEAST_LOOKS:
                seconds = allowance()
            start = time.monotonic()
            if (done := bool(condition())) or waited >= seconds:
                break
            time.sleep(pause)
            pause = min(pause * 1.5, 0.02)
            # A look that took long did so because the guest stood still, which is not its fault.
            waited += min(time.monotonic() - start, seconds / _LEAST_LOOKS)
        return done

    def until(self, condition: Callable[[], object], failure: str | Callable[[], str]) -> None:
        describe = failure if callable(failure) else lambda: failure
        hurry = self._familiar or (self.auditing and self._expired)
        if not self.reached(condition, (lambda: self.allowance(describe())) if hurry else None):
            raise self.expired(describe())
