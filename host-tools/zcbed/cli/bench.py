"""Measure what zerocopy costs. With --baseline, exit with 1 if a gated row has become slower."""

import argparse
import math
from pathlib import Path

from zcbed.bench.catalog import BENCHMARKS, find_benchmark
from zcbed.bench.files import write_measurement
from zcbed.bench.gate import DEFAULT_THRESHOLD, check_comparable, gate
from zcbed.bench.model import UNITS, load_measurement
from zcbed.bench.session import Session
from zcbed.bench.tables import describe_measurement
from zcbed.cli.options import progress
from zcbed.errors import ZcbedError
from zcbed.kernel.resolve import resolve
from zcbed.machine.virtme import qemu_version
from zcbed.options import AddOption, SuiteOptions, declare_boot_options
from zcbed.report.directory import make_directory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help="without one, list the benchmarks")
    declare_boot_options(add)
    add("--meter", choices=UNITS, default="instructions", type=str.lower, help="what to count")
    add("--functions", action="store_true", help="send-size: also find the top kernel functions")
    add("--out", type=Path, metavar="DIR", help="write CSV, JSON, plots and report.html here")
    add("--baseline", type=Path, metavar="DIR", help="the --out of an earlier measurement")
    declare_threshold(add)


def declare_threshold(add: AddOption) -> None:
    add(
        "--threshold",
        default=f"{DEFAULT_THRESHOLD:g}",
        metavar="PERCENT",
        help="how much slower a gated row may be (default: %(default)s)",
    )


def parse_threshold(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 < percent < math.inf:
        raise ZcbedError(f"--threshold must be a positive number, not '{text}'")
    return percent


def execute(args: argparse.Namespace) -> int:
    threshold = parse_threshold(args.threshold)
    if args.name is None:
        for name, benchmark in BENCHMARKS.items():
            print(f"{name:16}{benchmark.summary}")
        return 0
    benchmark = find_benchmark(args.name)
    if args.functions and benchmark.name != "send-size":
        raise ZcbedError("--functions belongs to the benchmark send-size")
    options = SuiteOptions.parsed(args)
    baseline = args.baseline and load_measurement(args.baseline)
    if baseline:
        check_comparable(baseline, benchmark=benchmark.name, meter=args.meter)
    if out := args.out and args.out.expanduser():
        make_directory(out)
    kernel = resolve(options.kernel, progress)
    if baseline:
        check_comparable(baseline, architecture=kernel.arch)
        check_comparable(baseline, QEMU=qemu_version(kernel))

    progress(f"measuring {len(benchmark.cases)} rows on {kernel.release}")
    with Session(kernel, options, args.meter) as session:
        measurement = session.run(benchmark, functions=args.functions)
    shifts = gate(baseline, measurement, threshold) if baseline else None
    if out:
        write_measurement(out, measurement, shifts)
    print(describe_measurement(measurement))
    if shifts:
        print("", *shifts.describe(), shifts.verdict.conclusion, sep="\n")
    return shifts.verdict.exit_status if shifts else 0
