"""Run a matrix of kernels and topologies on local and remote workers, and give one verdict."""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from zcbed.cli.options import progress
from zcbed.engine.plan import checked_jobs
from zcbed.matrix.execution import Execution
from zcbed.matrix.file import load_matrix
from zcbed.matrix.plan import matrix_id, parse_shard, plan_cells, shard_of
from zcbed.options import declare_qemu_options
from zcbed.report.directory import claimed, remove_earlier_run, write_reports
from zcbed.report.overview import Overview, pair_names
from zcbed.report.runset import MatrixInfo, RunSet, load_runs
from zcbed.report.text import aligned, printable

_DEFAULT_JOBS_LIMIT = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="the matrix, in TOML")
    add("--out", type=Path, metavar="DIR", help="write the reports here, and resume from there")
    add("-k", dest="keyword", metavar="EXPR", help="select tests, as pytest does")
    add("--jobs", type=int, metavar="N", help="local workers (default: one for each CPU, up to 8)")
    add(
        "--worker",
        action="append",
        default=[],
        metavar="HOST",
        help="a worker over ssh: [USER@]HOST, or an execnet specification; repeatable",
    )
    add("--shard", default="1/1", metavar="I/N", help="run only the Ith of N parts")
    add("--baseline", type=Path, metavar="DIR", help="fail only for regressions against this")
    add("--list", action="store_true", help="show the cells, and boot nothing")
    declare_qemu_options(add)


def execute(args: argparse.Namespace) -> int:
    jobs = _jobs(args)
    index, count = parse_shard(args.shard)
    matrix = load_matrix(args.file, args.keyword)
    options = replace(matrix.options, accel=args.accel, fresh_boot=args.fresh_boot)
    matrix = replace(matrix, options=options)
    all_cells = plan_cells(matrix)
    cells = shard_of(all_cells, index, count)
    if args.list:
        rows = [(cell.variant.name, cell.topology, f"{len(cell.tests)} tests") for cell in cells]
        print(printable("\n".join(aligned(rows))))
        return 0
    names = list(dict.fromkeys(cell.variant.name for cell in all_cells))
    info = MatrixInfo(id=matrix_id(matrix, all_cells), kernels=names, shards=count, present=[index])
    baseline = args.baseline and load_runs(args.baseline)
    if baseline:
        pair_names(names, baseline)

    with (
        tempfile.TemporaryDirectory(prefix="zcbed-") as scratch,
        claimed(Path(args.out or scratch).expanduser().absolute()) as out,
    ):
        remove_earlier_run(out, keep_files=True)
        execution, notes = Execution(matrix, cells, out, progress), []
        try:
            execution.run(jobs, list(args.worker))
        except KeyboardInterrupt:
            notes.append("interrupted; the same command resumes" if args.out else "interrupted")
        results = RunSet(execution.runs(), info, [*execution.troubles, *notes])
        overview = Overview.of(results, baseline)
        if args.out:
            write_reports(out, overview)
    print(overview.describe())
    return overview.verdict.exit_status


def _jobs(args: argparse.Namespace) -> int:
    if (jobs := checked_jobs(args.jobs, least=0 if args.worker else 1)) is not None:
        return jobs
    return 0 if args.worker else min(len(os.sched_getaffinity(0)), _DEFAULT_JOBS_LIMIT)
