"""Measure zcbed's speed under emulation, against its targets.

B is the wall time of `vng --disable-kvm -r <Debian 6.12 image> -- true`, measured in the same run.
Each module in this directory that assigns FIGURES, a list of harness.Figure, adds its figures.
Exit status: 0 all targets met, 1 one missed, 2 something could not be measured.
"""

import argparse
import importlib
import os
import re
import statistics
from pathlib import Path

from harness import BIN, Figure, Sample, run_script, timed

from zcbed.cli.options import progress
from zcbed.errors import ZcbedError, unknown_name
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve


def discover() -> dict[str, Figure]:
    files = sorted(Path(__file__).parent.glob("*.py"))
    names = [file.stem for file in files if re.search(r"(?m)^FIGURES\b", file.read_text())]
    return {f.name: f for name in names for f in importlib.import_module(name).FIGURES}


def measure_b(repeat: int) -> float:
    image = resolve(KernelRequest("debian:6.12"), progress).image
    command = (BIN / "vng", "--disable-kvm", "-r", image, "--", "true")
    # The first boot of an unpacked package runs depmod, which is no part of a boot.
    if not any(image.parents[1].glob("**/modules/*/modules.dep")):
        timed(*command)
    return statistics.median(timed(*command).seconds for _ in range(repeat))


def report(figure: Figure, samples: list[Sample], b: float) -> bool:
    seconds = statistics.median(sample.seconds for sample in samples)
    ratio = statistics.median(sample.seconds / (sample.baseline_seconds or b) for sample in samples)
    peak = max(sample.peak_bytes for sample in samples)
    misses = ["time"] if ratio > figure.target else []
    misses += ["memory"] if peak >= figure.memory_target else []
    verdict = f"MISSED ({', '.join(misses)})" if misses else "met"
    print(
        f"{figure.name:16}{seconds:7.1f} s{ratio:7.2f} {figure.unit:5}{figure.target:6.2f} "
        f"{figure.unit:5}{peak >> 20:6} MiB  {verdict}"
    )
    return not misses


def main() -> int:
    figures = discover()
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="figures:\n" + "\n".join(f"  {f.name:16}{f.description}" for f in figures.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="FIGURE", help="default: all")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="take medians of N")
    args = parser.parse_args()
    if args.repeat < 1:
        parser.error("--repeat must be at least 1")
    for name in args.names:
        if name not in figures:
            raise unknown_name("figure", name, figures)
    chosen = [figures[name] for name in args.names or figures]

    print(f"{len(os.sched_getaffinity(0))} CPUs, load average {os.getloadavg()[0]:.1f}")
    b = 0.0
    if any(figure.unit == "B" for figure in chosen):
        b = measure_b(args.repeat)
        print(f"B = {b:.1f} s")
    print(f"{'figure':16}{'wall':>9}{'ratio':>9}{'target':>14}{'peak':>12}")
    status = 0
    for figure in chosen:
        try:
            figure.prepare()
            met = report(figure, [figure.measure() for _ in range(args.repeat)], b)
            status = max(status, int(not met))
        except ZcbedError as error:
            print(f"{figure.name:16}NOT MEASURED: {error}")
            status = 2
    return status


if __name__ == "__main__":
    run_script(main)
