"""Boot a kernel and test it against the zerocopy contract."""

import argparse

from zcbed.cli.options import progress
from zcbed.engine.dispatch import Job
from zcbed.engine.local import Interrupted, carry_out, collect
from zcbed.engine.plan import Plan, checked_jobs
from zcbed.kernel.spec import parse_spec
from zcbed.options import (
    SuiteOptions,
    declare_kernel_options,
    declare_machine_options,
    declare_suite_options,
)
from zcbed.report.journal import Entry
from zcbed.report.text import failures, printable, summary

_MARKS = {"pass": ".", "fail": "F", "known": "x", "skip": "s", "error": "E"}
_MARKS_IN_A_LINE = 72

INTERMIXED = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    declare_kernel_options(parser.add_argument)
    declare_machine_options(parser.add_argument)
    declare_suite_options(parser.add_argument, "--strict")
    parser.add_argument("-k", dest="keyword", metavar="EXPR", help="select tests, as pytest does")
    parser.add_argument("-x", dest="stop", action="store_true", help="stop at the first failure")
    parser.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help="guests at once (default: 2 for the whole suite, else 1)",
    )
    parser.add_argument("-v", dest="verbose", action="store_true", help="name each test")
    parser.add_argument("--list", action="store_true", help="list the tests and boot nothing")
    parser.add_argument(
        "tests", nargs="*", metavar="TEST_PATH", help="files, directories or ids (default: all)"
    )


def execute(args: argparse.Namespace) -> int:
    options, jobs = SuiteOptions.parsed(args), checked_jobs(args.jobs)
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
    print("", *coverage, *failures(run), *summary(run), sep="\n")
    return run.verdict().exit_status


def _name(_: Job, entry: Entry) -> None:
    print(printable(entry.result.id), entry.result.outcome.upper(), flush=True)


def _mark(job: Job, entry: Entry) -> None:
    done, end = len(job.journal.results) if job.journal else 0, ""
    if done % _MARKS_IN_A_LINE == 0 or done == len(job.tests):
        end = f"{' ' * (-done % _MARKS_IN_A_LINE)} [{100 * done // len(job.tests):3}%]\n"
    print(_MARKS[entry.result.outcome], end=end, flush=True)
