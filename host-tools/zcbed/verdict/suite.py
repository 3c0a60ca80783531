"""A selection of tests, and running it on one kernel after another."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from zcbed.engine.dispatch import TESTS_WORTH_A_GUEST, Job
from zcbed.engine.local import carry_out_together, collected
from zcbed.engine.plan import Plan, stands_alone
from zcbed.errors import ZcbedError
from zcbed.kernel.model import Kernel, KernelRequest, Progress
from zcbed.kernel.resolve import resolve
from zcbed.meter import meter
from zcbed.report.comparison import Comparison, compare_runs
from zcbed.report.journal import Entry
from zcbed.report.model import Run

_TESTS_IN_A_STEP = 250

Watch = Callable[[Entry], object]


@dataclass(frozen=True)
class Subject:
    """A kernel to test, and the directory for its results."""

    request: KernelRequest
    directory: Path
    kernel: Kernel | None = field(default=None, compare=False)
    """With none, the request is resolved for each run."""

    @property
    def built(self) -> Kernel:
        assert self.kernel
        return self.kernel

    def beside(self, suffix: str) -> "Subject":
        return replace(self, directory=self.directory.with_name(f"{self.directory.name}-{suffix}"))


@dataclass(frozen=True)
class Suite:
    plan: Plan

    def only(self, ids: Iterable[str]) -> "Suite":
        return replace(self, plan=replace(self.plan, only=frozenset(ids)))

    def check_selection(self) -> list[str]:
        """Refuse a typo now, rather than after a build. Return the files of the user's tests."""
        plan = self.plan
        typed = plan.keyword or plan.tests or plan.options.topologies or plan.options.known_faults
        return collected(plan).users_files if typed else []

    def run(self, subject: Subject, progress: Progress, watch: Watch = lambda _: None) -> Run:
        with self._job(subject, progress, watch) as job:
            return carry_out_together([job], job.plan.guests)[0]

    def run_both(self, before: Subject, after: Subject, progress: Progress) -> list[Run]:
        """Side by side, on half of the machine each."""
        only, guests = self.plan.only, self.plan.guests
        worth = len(only) // TESTS_WORTH_A_GUEST if only and all(map(stands_alone, only)) else 1
        share = min(worth, guests // 2) if self.plan.narrowed else guests // 2
        half = replace(self, plan=replace(self.plan, jobs=max(share, 1)))
        with half._job(before, progress) as one, half._job(after, progress) as other:
            return carry_out_together([one, other], guests)

    def repeat(self, before: Subject, after: Subject, progress: Progress) -> Comparison:
        """On both kernels: either one may have had a stroke of luck."""
        return compare_runs(
            *self.run_both(before.beside("repeat"), after.beside("repeat"), progress)
        )

    def confirm(
        self,
        first: Comparison,
        before: Subject,
        after: Subject,
        progress: Progress,
        early: Comparison | None = None,
    ) -> Comparison:
        """Repeat what regressed. `early` is a repeat that has confirmed some of it already."""

        def confirmed(suite: Suite) -> Comparison:
            repeat = suite.repeat(before, after, progress)
            for run, earlier in ((repeat.before, first.before), (repeat.after, first.after)):
                if run.kernel.fingerprint != earlier.kernel.fingerprint:
                    raise ZcbedError(f"{run.kernel.spec} or a patch changed while it was tested")
            return first.confirmed_by(replace(repeat, changes=(*repeat.changes, *settled)))

        settled = early.changes if early else ()
        suspects = {change.id for change in first.of_kind("regressed")}
        if not (unsettled := suspects - {change.id for change in settled}):
            return first.confirmed_by(early) if early else first
        progress(f"repeating what regressed ({len(unsettled)}) on both kernels")
        second = confirmed(self.only(unsettled))
        if second.of_kind("regressed") or len(suspects) == len(first.changes):
            return second
        progress("repeating all tests, since the failure may need those before it")
        return confirmed(self)

    @contextlib.contextmanager
    def _job(
        self, subject: Subject, progress: Progress, watch: Watch = lambda _: None
    ) -> Iterator[Job]:
        def log(done: int, total: int, _: str) -> None:
            if done % _TESTS_IN_A_STEP == 0:
                progress(f"{done} of {total} tests")

        def hear(job: Job, entry: Entry) -> None:
            advance(*job.standing())
            watch(entry)

        options = replace(self.plan.options, kernel=subject.request, out=subject.directory)
        plan = replace(self.plan, options=options).loaded()
        with meter(subject.directory.name, log) as advance:
            yield Job(plan, lambda: subject.kernel or resolve(subject.request, progress), hear)
