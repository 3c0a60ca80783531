"""What several subcommands share."""

import argparse
import sys

from zcbed.options import declare_kernel_options, kernel_request

__all__ = ["add_kernel_options", "kernel_request", "progress"]


def add_kernel_options(parser: argparse.ArgumentParser) -> None:
    declare_kernel_options(parser.add_argument)


def progress(text: str) -> None:
    print(f"zcbed: {text}", file=sys.stderr, flush=True)
