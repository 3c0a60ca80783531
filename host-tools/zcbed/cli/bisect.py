"""Find the first commit at which a test regresses. The tree is only read."""

import argparse

from zcbed.cli.check import publish, result_directory, selected_suite
from zcbed.cli.options import add_plan_arguments, progress
from zcbed.errors import ZcbedError
from zcbed.kernel.spec import parse_repository
from zcbed.report.comparison_text import describe_comparison
from zcbed.report.text import printable
from zcbed.verdict.bisection import bisect

INTERMIXED = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plan_arguments(parser)
    parser.add_argument("--good", required=True, metavar="REV", help="a commit that passes")
    parser.add_argument("--bad", metavar="REV", help="a later commit that fails (default: HEAD)")


def execute(args: argparse.Namespace) -> int:
    if args.kernel is None:
        raise ZcbedError("bisect needs --kernel TREE, a git repository")
    tree = parse_repository(args.kernel)
    if tree.revision and args.bad:
        raise ZcbedError(f"{args.kernel} and --bad both name the bad commit; keep one of them")
    suite, bad = selected_suite(args), args.bad or tree.revision or "HEAD"
    with result_directory(suite) as out:
        suspects, ends = bisect(suite, tree.directory, args.good, bad, out, progress)
        if len(suspects) == 1:
            head = [f"The first bad commit is {suspects[0]}"]
        else:
            head = ["Skipped commits hide the first bad one. It is one of:"]
            head += (f"  {suspect}" for suspect in suspects)
        lines = [*map(printable, head), "", *describe_comparison(ends)]
        publish(out, "\n".join(lines) + "\n")
    return 0 if len(suspects) == 1 else 2
