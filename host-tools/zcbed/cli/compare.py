"""Compare two stored runs: what regressed, was fixed or stayed from the first to the second."""

import argparse
from pathlib import Path

from zcbed.report.comparison import compare_runs
from zcbed.report.comparison_text import describe_comparison
from zcbed.report.overview import Overview
from zcbed.report.runset import load_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", type=Path, metavar="DIR_A", help="the --out of the first run")
    parser.add_argument("after", type=Path, metavar="DIR_B", help="the --out of the second run")
    parser.add_argument("-v", dest="verbose", action="store_true", help="name unchanged tests too")


def execute(args: argparse.Namespace) -> int:
    before, after = load_runs(args.before), load_runs(args.after)
    if len(before.runs) > 1 or len(after.runs) > 1:
        overview = Overview.of(after, before)
        print(overview.describe())
        return overview.verdict.exit_status
    comparison = compare_runs(*before.runs.values(), *after.runs.values())
    print(f"{'Verdict:':10}{comparison.verdict().conclusion}\n")
    print("\n".join(describe_comparison(comparison, every_test=args.verbose)))
    return comparison.verdict().exit_status
