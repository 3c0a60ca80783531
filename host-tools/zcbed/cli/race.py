"""Hold one CPU at each point where a second can interfere, and let the second act."""

import argparse
from dataclasses import replace

from zcbed.cli import run
from zcbed.options import RaceOptions, Replay, SuiteOptions

INTERMIXED = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run.add_arguments(parser)
    parser.add_argument(
        "--function",
        action="append",
        default=[],
        metavar="NAME",
        help="hold only in this kernel function and what it calls; repeatable",
    )
    parser.add_argument("--at", metavar="POINT", help="replay one interleaving of a finding")


def execute(args: argparse.Namespace) -> int:
    replay = None if args.at is None else Replay.parse(args.at)
    races = RaceOptions(tuple(dict.fromkeys(args.function)), replay, alone=True)
    return run.execute_with(args, replace(SuiteOptions.parsed(args), races=races))
