"""Confirm a regression while the other tests are still to come."""

from zcbed.engine.local import Enough
from zcbed.kernel.model import Progress
from zcbed.report.comparison import Comparison, regressed
from zcbed.report.comparison_text import describe_changes
from zcbed.report.journal import Entry
from zcbed.report.text import printable
from zcbed.verdict.base import Base
from zcbed.verdict.suite import Subject, Suite

_ATTEMPTS = 3
"""Each costs two guests, and a failure that needs the tests before it never comes alone."""


class EarlyConfirmation:
    """Watches the run of a patched kernel, which waits during a repeat."""

    def __init__(
        self,
        suite: Suite,
        base: Base,
        repeated: Subject,
        patched: Subject,
        progress: Progress,
        *,
        stop: bool,
    ) -> None:
        self._suite, self._base = suite, base
        self._subjects = repeated.beside("first"), patched.beside("first")
        self._progress, self._stop = progress, stop
        self._tried: set[str] = set()
        self.repeat: Comparison | None = None
        """The one that confirmed a regression."""

    def __call__(self, entry: Entry) -> None:
        after = entry.result
        before, function = self._base.expectation(after.id), after.id.partition("[")[0]
        spent = self.repeat or function in self._tried or len(self._tried) == _ATTEMPTS
        # A remembered race may have been held in other functions, and so missed a known fault.
        doubtful = after.reach and after.outcome == "known"
        if spent or doubtful or not (first := regressed(before, after)):
            return
        self._tried.add(function)
        self._progress(printable(f"repeating {after.id} on both kernels"))
        repeat = self._suite.only([after.id]).repeat(*self._subjects, self._progress)
        if not first.is_borne_out_by(repeat.changes[0] if repeat.changes else None):
            self._progress("it did not regress again")
            return
        self.repeat = repeat
        if self._stop:
            raise Enough("it stopped at the first confirmed regression")
        lines = ["a regression is confirmed, and the tests go on:", *describe_changes([first]), ""]
        self._progress("\n".join(lines))
