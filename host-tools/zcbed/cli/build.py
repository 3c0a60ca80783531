"""Fetch or build a kernel without booting it, and print the path of its image."""

import argparse

from zcbed.cli.options import progress
from zcbed.kernel.resolve import resolve
from zcbed.options import declare_kernel_options, kernel_request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    declare_kernel_options(parser.add_argument)


def execute(args: argparse.Namespace) -> int:
    kernel = resolve(kernel_request(args), progress)
    commit = [f"commit {kernel.commit}"] if kernel.commit else []
    progress(", ".join([kernel.release, *commit, *(f"+ {title}" for title in kernel.patches)]))
    print(kernel.image)
    return 0
