"""Carry out plans on this machine."""

import contextlib
from collections.abc import Callable, Sequence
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


class Enough(Exception):
    """From a job's `watch`: end the run at once, with the results that it has."""


def collect(plan: Plan) -> list[Result]:
    """The tests that a plan selects. This fetches and boots nothing."""
    return collected(plan).tests


def collected(plan: Plan) -> Job:
    job = Job(replace(plan.loaded(), jobs=1), None)
    dispatch([job], [LocalHost()])
    if job.refusal or job.losses:
        raise _problem(job)
    return job


def carry_out(
    plan: Plan, progress: Progress, watch: Callable[[Job, Entry], None] = lambda job, entry: None
) -> tuple[Run, list[str]]:
    """Return the run, which is stored in the plan's directory, and the text on its coverage."""
    job = Job(plan.loaded(), lambda: resolve(plan.options.kernel, progress), watch)
    [run] = carry_out_together([job], plan.guests)
    assert job.journal
    return run, job.journal.coverage


def carry_out_together(jobs: Sequence[Job], guests: int) -> list[Run]:
    with contextlib.ExitStack() as claims:
        for out in filter(None, (job.plan.options.out for job in jobs)):
            claims.enter_context(claimed(out))
        try:
            dispatch(jobs, [LocalHost()] * guests)
        except Enough as reason:
            for journal in filter(None, (job.journal for job in jobs)):
                journal.notes[str(reason)] = None
        except KeyboardInterrupt:
            if stored := list(filter(None, map(_store, jobs))):
                raise Interrupted(stored[0]) from None
            raise
        except Exception:
            for job in jobs:
                _store(job)  # The terminal may have gone, and the results need not go with it.
            raise
        runs = list(map(_store, jobs))
    for job, run in zip(jobs, runs, strict=True):
        if not run or job.refusal:
            raise _problem(job)
    return list(filter(None, runs))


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
