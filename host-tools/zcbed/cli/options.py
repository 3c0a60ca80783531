"""What several subcommands share."""

import argparse
import sys

from zcbed.options import declare_suite_options


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    declare_suite_options(add, "--strict")
    add("-k", dest="keyword", metavar="EXPR", help="select tests, as pytest does")
    add("tests", nargs="*", metavar="TEST_PATH", help="files, directories or ids (default: all)")


def progress(text: str) -> None:
    print(f"zcbed: {text}", file=sys.stderr, flush=True)
