"""Boot a kernel and test it against the zerocopy contract."""

import argparse
import os

from zcbed.errors import ZcbedError
from zcbed.kernel.spec import parse_spec
from zcbed.net.topology import load_topologies
from zcbed.options import (
    SuiteOptions,
    declare_kernel_options,
    declare_machine_options,
    declare_suite_options,
)
from zcbed.plugin.selection import full_id
from zcbed.plugin.session import JOBS_LIMIT, collect_tests, parallel, run_tests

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
    options = SuiteOptions.parsed(args)
    load_topologies(options.real_topologies)
    if args.list:
        print("\n".join(map(full_id, collect_tests(options, args.keyword, args.tests))))
        return 0
    if options.kernel.patches:
        parse_spec(options.kernel)  # A wrong base need not wait for the tests to be collected.
    flags = ["--tb=no", "-rN", "--no-header", "-v" if args.verbose else "-qq", *["-x"] * args.stop]
    jobs = _jobs(args, options)
    if jobs > 1 and (args.jobs or options.known_faults):
        collect_tests(options, args.keyword, args.tests)  # A worker could not refuse bad input.
    return run_tests(options, args.keyword, args.tests, [*flags, *parallel(jobs)])


def _jobs(args: argparse.Namespace, options: SuiteOptions) -> int:
    """A second guest costs a boot, and a third would pass 2 GiB."""
    if args.jobs is None:
        whole_suite = not (args.tests or args.keyword or options.topologies or args.stop)
        return min(len(os.sched_getaffinity(0)), 2) if whole_suite else 1
    if not 1 <= args.jobs <= JOBS_LIMIT:
        raise ZcbedError(f"--jobs must be from 1 to {JOBS_LIMIT}, not {args.jobs}")
    return int(args.jobs)
