"""A selection of tests, and running it on one kernel after another."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from zcbed.engine.dispatch import Job
from zcbed.engine.local import carry_out, collect
from zcbed.engine.plan import Plan
from zcbed.errors import ZcbedError
from zcbed.kernel.model import KernelRequest, Progress
from zcbed.report.comparison import Comparison, compare_runs
from zcbed.report.journal import Entry
from zcbed.report.model import Run

_TESTS_IN_A_STEP = 250


@dataclass(frozen=True)
class Subject:
    """A kernel to test, and the directory for its results."""

    request: KernelRequest
    directory: Path

    @property
    def again(self) -> "Subject":
        return replace(self, directory=self.directory.with_name(f"{self.directory.name}-repeat"))


@dataclass(frozen=True)
class Suite:
    plan: Plan

    def only(self, ids: Iterable[str]) -> "Suite":
        return replace(self, plan=replace(self.plan, only=frozenset(ids)))

    def check_selection(self) -> None:
        """Refuse a typo now, rather than after a build."""
        collect(self.plan)

    def run(self, subject: Subject, progress: Progress) -> Run:
        def watch(job: Job, _: Entry) -> None:
            if job.journal and (done := len(job.journal.results)) % _TESTS_IN_A_STEP == 0:
                progress(f"{done} of {len(job.tests)} tests")

        options = replace(self.plan.options, kernel=subject.request, out=subject.directory)
        return carry_out(replace(self.plan, options=options), progress, watch)[0]

    def confirm(
        self, first: Comparison, before: Subject, after: Subject, progress: Progress
    ) -> Comparison:
        """Repeat what regressed, on both kernels: either one may have had a stroke of luck."""

        def repeat(suite: Suite) -> Comparison:
            runs = [suite.run(subject.again, progress) for subject in (before, after)]
            for run, earlier in zip(runs, (first.before, first.after), strict=True):
                if run.kernel.fingerprint != earlier.kernel.fingerprint:
                    raise ZcbedError(f"{run.kernel.spec} or a patch changed while it was tested")
            return first.confirmed_by(compare_runs(*runs))

        suspects = [change.id for change in first.of_kind("regressed")]
        if not suspects:
            return first
        progress(f"repeating what regressed ({len(suspects)}) on both kernels")
        second = repeat(self.only(suspects))
        if second.of_kind("regressed") or len(suspects) == len(first.changes):
            return second
        progress("repeating all tests, since the failure may need those before it")
        return repeat(self)
