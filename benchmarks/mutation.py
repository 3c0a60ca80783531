"""Run the default suite against each seeded fault, and say which test catches it.

One kernel holds the faults of vm/patches/faults/, and a boot parameter selects one. Those in an
experimental series have a kernel for each series.
Exit status: 0 each kernel passes with none and every fault is caught, 1 not so, 2 no verdict.
"""

import argparse
import os
import tempfile
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from harness import run_script

from zcbed.cli.options import progress
from zcbed.engine.local import carry_out
from zcbed.engine.plan import Plan
from zcbed.errors import ZcbedError, unknown_name
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve
from zcbed.kernel.shipped import BASE
from zcbed.options import SuiteOptions
from zcbed.report.model import Result
from zcbed.resources import data_path

FAULTS = data_path("vm/patches/faults")
NONE = "none"


@dataclass(frozen=True)
class Fault:
    name: str
    origin: str
    likely: str | None
    series: str | None


def load_faults() -> dict[str, Fault]:
    faults = {}
    for entry in tomllib.loads((FAULTS / "faults.toml").read_text())["fault"]:
        name, series = entry["name"], entry.get("series")
        faults[name] = Fault(name, series or entry["origin"], entry.get("likely"), series)
    return faults


def faulty_kernel(series: str | None) -> KernelRequest:
    if series:
        return KernelRequest(BASE, (series, str(FAULTS / f"proposals/{series}.patch")))
    return KernelRequest(BASE, (str(FAULTS / "0001-seeded-faults.patch"),))


def first_failure(name: str, series: str | None, keyword: str | None, out: Path) -> Result | None:
    options = SuiteOptions(faulty_kernel(series), append=(f"zcbed_fault={name}",), out=out)
    run, _ = carry_out(Plan(options, keyword, stop_at_failure=True), lambda _: None)
    failure = next((result for result in run.tests if result.outcome == "fail"), None)
    if failure and "zcbed_fault: unknown fault" in (failure.splat or ""):
        raise ZcbedError(f"the kernel does not know the fault '{name}'")
    if run.verdict().exit_status == 2:
        causes = [f"{r.id}: {r.message}" for r in run.tests if r.outcome == "error"]
        raise ZcbedError(f"no verdict on '{name}': {(causes or run.notes or ['it stopped'])[0]}")
    return failure


def hunt(fault: Fault, out: Path) -> int:
    """Print one fault's fate, and return its exit status."""
    try:
        for keyword in dict.fromkeys([fault.likely, None]):
            if failure := first_failure(fault.name, fault.series, keyword, out / fault.name):
                print(f"caught    {fault.name}\n          {failure.id}")
                return 0
    except ZcbedError as error:
        print(f"ERROR     {error}")
        return 2
    print(f"SURVIVED  {fault.name}")
    return 1


def check_unfaulted(series: str | None, out: Path) -> int:
    what = f"with no fault selected in {series}" if series else "with no fault selected"
    if failure := first_failure(NONE, series, None, out / "-".join(filter(None, (NONE, series)))):
        print(f"FALSE ALARM {what}\n          {failure.id}: {failure.message}")
        return 1
    print(f"passed    {what}")
    return 0


def main() -> int:
    faults = load_faults()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAULT", help=f"default: `{NONE}`, then all")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep each run's results")
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    names = list(dict.fromkeys(args.names or [NONE, *faults]))
    for name in set(names) - {NONE, *faults}:
        raise unknown_name("fault", name, faults)

    chosen = [faults[name] for name in names if name != NONE]
    kernels = list(dict.fromkeys(fault.series for fault in chosen)) or [None]
    for series in kernels:
        resolve(faulty_kernel(series), progress)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        out = (args.out or Path(scratch)).absolute()
        controls = pool.map(
            lambda series: check_unfaulted(series, out), kernels if NONE in names else []
        )
        hunts = list(pool.map(lambda fault: hunt(fault, out), chosen))
        statuses = [*controls, *hunts]
    tried = Counter(fault.origin for fault in chosen)
    caught = Counter(
        fault.origin for fault, status in zip(chosen, hunts, strict=True) if not status
    )
    for origin, count in sorted(tried.items()):
        print(f"{origin}: {caught[origin]} of {count} caught")
    return max(statuses)


if __name__ == "__main__":
    run_script(main)
