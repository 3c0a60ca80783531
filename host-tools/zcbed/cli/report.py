"""Merge stored runs or shards into the files that one run writes."""

import argparse
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.report.directory import make_directory, remove_earlier_run, write_reports
from zcbed.report.merge import copy_files, merge
from zcbed.report.overview import Overview
from zcbed.report.runset import load_runs
from zcbed.report.services import Publication

INTERMIXED = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directories", type=Path, nargs="+", metavar="DIR", help="the --out of a run or shard")
    add("--out", type=Path, required=True, metavar="DIR", help="write the reports here")
    add("--baseline", type=Path, metavar="DIR", help="fail only for regressions against this")
    add("--branch", metavar="NAME", help="for nipa.json: the branch of NIPA's that was tested")
    add("--url", help="for nipa.json: where --out will be on the web")


def execute(args: argparse.Namespace) -> int:
    out, publication = args.out.expanduser(), Publication(args.branch, args.url)
    for directory in args.directories:
        if (directory.parent if directory.is_file() else directory).resolve() == out.resolve():
            raise ZcbedError(f"--out {out} is one of the directories to merge")
    results, copies = merge(args.directories)
    overview = Overview.of(results, args.baseline and load_runs(args.baseline))
    make_directory(out)
    remove_earlier_run(out)
    copy_files(copies, out)
    write_reports(out, overview, publication)
    print(overview.describe())
    return overview.verdict.exit_status
