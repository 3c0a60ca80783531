"""Run the default suite against each seeded fault, and say which test catches it.

One kernel holds all faults of vm/patches/faults/, and a boot parameter selects one.
Exit status: 0 the kernel passes with none and every fault is caught, 1 not so, 2 no verdict.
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
from zcbed.errors import ZcbedError, unknown_name
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve
from zcbed.options import SuiteOptions
from zcbed.report.model import Result
from zcbed.resources import data_path
from zcbed.verdict.suite import Subject, Suite

FAULTS = data_path("vm/patches/faults")
KERNEL = KernelRequest("debian-source:6.12", (str(FAULTS / "0001-seeded-faults.patch"),))
NONE = "none"


@dataclass(frozen=True)
class Fault:
    name: str
    origin: str
    likely: str | None


def load_faults() -> dict[str, Fault]:
    entries = tomllib.loads((FAULTS / "faults.toml").read_text())["fault"]
    return {
        entry["name"]: Fault(entry["name"], entry["origin"], entry.get("likely"))
        for entry in entries
    }


def first_failure(name: str, keyword: str | None, out: Path) -> Result | None:
    options = SuiteOptions(append=(f"zcbed_fault={name}",))
    run = Suite(options, keyword, stop_at_failure=True).run(Subject(KERNEL, out), lambda _: None)
    failure = next((result for result in run.tests if result.outcome == "fail"), None)
    if failure and "zcbed_fault: unknown fault" in (failure.splat or ""):
        raise ZcbedError(f"the kernel does not know the fault '{name}'")
    if run.exit_status() == 2:
        causes = [f"{r.id}: {r.message}" for r in run.tests if r.outcome == "error"]
        raise ZcbedError(f"no verdict on '{name}': {(causes or run.notes or ['it stopped'])[0]}")
    return failure


def hunt(fault: Fault, out: Path) -> int:
    """Print one fault's fate, and return its exit status."""
    try:
        for keyword in dict.fromkeys([fault.likely, None]):
            if failure := first_failure(fault.name, keyword, out / fault.name):
                print(f"caught    {fault.name}\n          {failure.id}")
                return 0
    except ZcbedError as error:
        print(f"ERROR     {error}")
        return 2
    print(f"SURVIVED  {fault.name}")
    return 1


def check_unfaulted(out: Path) -> int:
    if failure := first_failure(NONE, None, out / NONE):
        print(f"FALSE ALARM with no fault selected\n          {failure.id}: {failure.message}")
        return 1
    print("passed    with no fault selected")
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

    resolve(KERNEL, progress)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        out = (args.out or Path(scratch)).absolute()

        def judge(name: str) -> int:
            return check_unfaulted(out) if name == NONE else hunt(faults[name], out)

        statuses = dict(zip(names, pool.map(judge, names), strict=True))
    tried = Counter(faults[name].origin for name in names if name != NONE)
    caught = Counter(faults[name].origin for name in names if name != NONE and not statuses[name])
    for origin, count in sorted(tried.items()):
        print(f"{origin}: {caught[origin]} of {count} caught")
    return max(statuses.values())


if __name__ == "__main__":
    run_script(main)
