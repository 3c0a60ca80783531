"""Boot a kernel and test it against the zerocopy contract."""

import argparse

from zcbed.cli.options import add_plan_arguments, progress
from zcbed.engine.dispatch import Job
from zcbed.engine.local import Interrupted, carry_out, collect
from zcbed.engine.plan import Plan, checked_jobs
from zcbed.kernel.spec import parse_spec
from zcbed.machine.refusals import tap_remedy
from zcbed.options import SuiteOptions
from zcbed.report.journal import Entry
from zcbed.report.reach import describe_gaps
from zcbed.report.text import failures, printable, summary

_MARKS = {"pass": ".", "fail": "F", "known": "x", "skip": "s", "error": "E"}
_MARKS_IN_A_LINE = 72

INTERMIXED = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plan_arguments(parser)
    add = parser.add_argument
    add("-x", dest="stop", action="store_true", help="stop at the first failure")
    add("--jobs", type=int, metavar="N", help="guests at once (default: up to one per CPU)")
    add("-v", dest="verbose", action="store_true", help="name each test")
    add("--list", action="store_true", help="list the tests and boot nothing")


def execute(args: argparse.Namespace) -> int:
    return execute_with(args, SuiteOptions.parsed(args))


def execute_with(args: argparse.Namespace, options: SuiteOptions) -> int:
    jobs = checked_jobs(args.jobs)
    plan = Plan(options, args.keyword, tuple(args.tests), stop_at_failure=args.stop, jobs=jobs)
    if args.list:
        print("\n".join(test.id for test in collect(plan)))
        return 0
    if options.kernel.patches:
        parse_spec(options.kernel)  # A wrong base need not wait for the tests to be collected.
    try:
        run, coverage = carry_out(plan, progress, _name if args.verbose else _mark)
    except Interrupted as interruption:
        progress("interrupted")
        run, coverage = interruption.run, []
    if options.races and (gaps := describe_gaps(run.reaches())):
        coverage += [*map(printable, gaps), ""]
    if run.machine.lacks_virtio_net:
        coverage += [f"There are no taps, since {tap_remedy(run.machine.network or '')}", ""]
    print("", *coverage, *failures(run), *summary(run), sep="\n")
    return run.verdict().exit_status


def _name(_: Job, entry: Entry) -> None:
    print(printable(entry.result.id), entry.result.outcome.upper(), flush=True)


def _mark(job: Job, entry: Entry) -> None:
    done, end = len(job.journal.results) if job.journal else 0, ""
    if done % _MARKS_IN_A_LINE == 0 or done == len(job.tests):
        end = f"{' ' * (-done % _MARKS_IN_A_LINE)} [{100 * done // len(job.tests):3}%]\n"
    print(_MARKS[entry.result.outcome], end=end, flush=True)
