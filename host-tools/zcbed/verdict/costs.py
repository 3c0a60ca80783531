"""The instruction gate as a part of the verdict on a patch."""

from dataclasses import replace

from zcbed.bench.catalog import BENCHMARKS
from zcbed.bench.files import write_measurement
from zcbed.bench.gate import gate
from zcbed.bench.model import Measurement
from zcbed.bench.session import Session
from zcbed.errors import KernelFailure, MissingFeature, ZcbedError
from zcbed.guest.process import GuestError
from zcbed.kernel.model import Progress
from zcbed.kernel.resolve import resolve
from zcbed.options import SuiteOptions
from zcbed.report.text import printable
from zcbed.report.verdict import Verdict
from zcbed.verdict.suite import Subject

_GATED = ("send-size", "notification", "revert")


class CostExamination:
    def __init__(self, options: SuiteOptions, threshold: float, progress: Progress) -> None:
        self._options, self._threshold, self._progress = options, threshold, progress
        self._measured: dict[Subject, Measurement] = {}

    def __call__(self, base: Subject, patched: Subject) -> Verdict:
        try:
            before, after = self._measure(base), self._measure(patched)
        except (KernelFailure, GuestError, MissingFeature, ZcbedError) as error:
            lines = printable(f"Cost: {error}").splitlines()
            return Verdict("NO VERDICT on the cost", doubtful=True, details=lines)
        shifts = gate(before, after, self._threshold)
        lines = [f"  {line}" for line in shifts.describe(every_row=False)]
        heading = "Cost of each message, in instructions under icount:"
        return replace(shifts.verdict, details=[heading, *lines])

    def _measure(self, subject: Subject) -> Measurement:
        """All rows together. With --each, a patched kernel is also the next patch's base."""
        if subject not in self._measured:
            self._progress(f"counting the instructions of {subject.directory.name}")
            options = replace(self._options, kernel=subject.request, accel="tcg")
            kernel = resolve(subject.request, self._progress)
            with Session(kernel, options, "instructions") as session:
                parts = [session.run(BENCHMARKS[name], gated_only=True) for name in _GATED]
            for part in parts:
                (subject.directory / part.benchmark).mkdir(exist_ok=True)
                write_measurement(subject.directory / part.benchmark, part, None)
            rows = {row.case: row for part in parts for row in part.rows}
            self._measured[subject] = parts[0].model_copy(update={"rows": list(rows.values())})
        return self._measured[subject]
