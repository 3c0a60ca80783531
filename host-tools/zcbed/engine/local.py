"""Carry out one plan on this machine."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from zcbed.engine.dispatch import Job, dispatch
from zcbed.engine.hosts import LocalHost
from zcbed.engine.plan import Plan
from zcbed.errors import ZcbedError
from zcbed.kernel.model import Progress
from zcbed.kernel.resolve import resolve
from zcbed.report.directory import claimed
from zcbed.report.finding import Finding
from zcbed.report.journal import Entry
from zcbed.report.model import Result, Run
from zcbed.report.text import printable


class Interrupted(KeyboardInterrupt):
    """With what the run had by then, which is stored."""

    def __init__(self, run: Run) -> None:
        self.run = run


def collect(plan: Plan) -> list[Result]:
    """The tests that a plan selects. This fetches and boots nothing."""
    job = Job(replace(plan.loaded(), jobs=1), None)
    dispatch([job], [LocalHost()])
    if job.refusal or job.losses:
        raise _problem(job)
    return job.tests


def carry_out(
    plan: Plan, progress: Progress, watch: Callable[[Job, Entry], None] = lambda job, entry: None
) -> tuple[Run, list[str]]:
    """Return the run, which is stored in the plan's directory, and the text on its coverage."""
    job = Job(plan.loaded(), lambda: resolve(plan.options.kernel, progress), watch)
    with claimed(plan.options.out) if plan.options.out else contextlib.nullcontext():
        try:
            dispatch([job], [LocalHost()] * plan.guests)
        except KeyboardInterrupt:
            if run := _store(job):
                raise Interrupted(run) from None
            raise
        except Exception:
            _store(job)  # The terminal may have gone, and the results need not go with it.
            raise
        run = _store(job)
    if not (run and job.journal) or job.refusal:
        raise _problem(job)
    return run, job.journal.coverage


def _store(job: Job) -> Run | None:
    """A run that was refused before its first test leaves the directory as it is."""
    if not (job.journal and job.journal.machine.qemu):
        return None
    # A test that takes its process along has made a mistake, whatever status that gives.
    for test_id, ending in job.losses:
        for test in (test for test in job.tests if test.id == test_id):
            test.enter([Finding(kind="error", message=f"the test's process {ending}")])
            job.journal.enter(Entry(result=test))
    return job.journal.store()


def _problem(job: Job) -> ZcbedError:
    why = job.refusal or f"the process for the tests {job.losses[0][1]} before it ran any"
    return ZcbedError(printable(why))
