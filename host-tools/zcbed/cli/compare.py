"""Compare two stored runs: what regressed, was fixed or stayed from the first to the second."""

import argparse
from pathlib import Path

from zcbed.report.comparison import compare_runs
from zcbed.report.comparison_text import conclusion, describe_comparison
from zcbed.report.model import load_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", type=Path, metavar="DIR_A", help="the --out of the first run")
    parser.add_argument("after", type=Path, metavar="DIR_B", help="the --out of the second run")
    parser.add_argument("-v", dest="verbose", action="store_true", help="name unchanged tests too")


def execute(args: argparse.Namespace) -> int:
    comparison = compare_runs(load_run(args.before), load_run(args.after))
    print(f"{'Verdict:':10}{conclusion(comparison)}\n")
    print("\n".join(describe_comparison(comparison, every_test=args.verbose)))
    return comparison.exit_status()
