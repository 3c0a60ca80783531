"""Run the default suite against each seeded fault, and say which test catches it.

One kernel holds the faults of vm/patches/faults/, and a boot parameter selects one. Those in an
experimental series have a kernel for each series, those in Debian's latest source have one, and
races, which `zcbed race` hunts, one for each patch of them.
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
from zcbed.options import RaceOptions, SuiteOptions
from zcbed.report.model import Result, Run
from zcbed.resources import data_path

FAULTS = data_path("vm/patches/faults")
NONE = "none"
FLOODS = "test_two_threads_flood"


@dataclass(frozen=True)
class Build:
    """One kernel, which holds many faults."""

    series: str | None = None
    races: str | None = None
    kernel: str | None = None

    @property
    def name(self) -> str | None:
        return self.series or self.races or self.kernel

    def request(self) -> KernelRequest:
        if self.series:
            return KernelRequest(BASE, (self.series, f"{FAULTS}/proposals/{self.series}.patch"))
        if self.kernel:
            return KernelRequest(f"debian-source:{self.kernel}", (f"{FAULTS}/{self.kernel}",))
        stems = filter(None, ("0001-seeded-faults", self.races))
        return KernelRequest(BASE, tuple(f"{FAULTS}/{stem}.patch" for stem in stems))


@dataclass(frozen=True)
class Fault:
    name: str
    origin: str
    build: Build
    likely: str | None = None
    function: str | None = None


def load_faults() -> dict[str, Fault]:
    faults = {}
    for entry in tomllib.loads((FAULTS / "faults.toml").read_text())["fault"]:
        name, build = entry["name"], Build(*map(entry.get, ("series", "races", "kernel")))
        hints = entry.get("likely"), entry.get("function")
        faults[name] = Fault(name, build.name or entry["origin"], build, *hints)
    return faults


def attempt(fault: Fault, out: Path, keyword: str | None, function: str | None = None) -> Run:
    is_race = fault.build.races or fault.function
    races = RaceOptions((function,) if function else (), alone=True) if is_race else None
    append = (f"zcbed_fault={fault.name}",)
    options = SuiteOptions(fault.build.request(), append=append, out=out, races=races)
    return carry_out(Plan(options, keyword, stop_at_failure=True), lambda _: None)[0]


def failure_in(run: Run, name: str, *, hinted: bool = False) -> Result | None:
    failure = next((result for result in run.tests if result.outcome == "fail"), None)
    if failure and "zcbed_fault: unknown fault" in (failure.splat or ""):
        raise ZcbedError(f"the kernel does not know the fault '{name}'")
    # A hint may name a function that is inlined, or that no race reaches.
    if run.verdict().exit_status == 2 and not hinted:
        causes = [f"{r.id}: {r.message}" for r in run.tests if r.outcome == "error"]
        raise ZcbedError(f"no verdict on '{name}': {(causes or run.notes or ['it stopped'])[0]}")
    return failure


def first_failure(fault: Fault, out: Path, flood: bool) -> Result | None:
    if flood:
        return failure_in(attempt(fault, out, FLOODS), fault.name)
    if fault.likely or fault.function:
        run = attempt(fault, out, fault.likely, fault.function)
        if failure := failure_in(run, fault.name, hinted=bool(fault.function)):
            return failure
    return failure_in(attempt(fault, out, None), fault.name)


def hunt(fault: Fault, out: Path, flood: bool, runs: int) -> int:
    """Print one fault's fate, and return its exit status."""
    try:
        failures = [first_failure(fault, out / fault.name, flood) for _ in range(runs)]
    except ZcbedError as error:
        print(f"ERROR     {error}")
        return 2
    catchers = [failure.id for failure in failures if failure]
    fate = "caught" if len(catchers) == runs else "SURVIVED"
    score = f", caught in {len(catchers)} runs of {runs}" if runs > 1 else ""
    print(f"{fate:10}{fault.name}{score}", *dict.fromkeys(catchers), sep="\n          ")
    return int(len(catchers) < runs)


def check_unfaulted(build: Build, out: Path, flood: bool) -> int:
    what = f"with no fault selected in {build.name}" if build.name else "with no fault selected"
    directory = out / "-".join(filter(None, (NONE, build.name)))
    if failure := first_failure(Fault(NONE, NONE, build), directory, flood):
        print(f"FALSE ALARM {what}\n          {failure.id}: {failure.message}")
        return 1
    print(f"passed    {what}")
    return 0


def main() -> int:
    faults = load_faults()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="FAULT", help=f"or an origin; default: `{NONE}`, then all"
    )
    parser.add_argument("--flood", action="store_true", help="run only the floods with two CPUs")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="must be caught N times")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep each run's results")
    args = parser.parse_args()
    if min(args.jobs, args.repeat) < 1:
        parser.error("--jobs and --repeat must be at least 1")
    origins = {fault.origin for fault in faults.values()}
    names = args.names or [NONE, *faults]
    for name in set(names) - {NONE, *faults, *origins}:
        raise unknown_name("fault", name, [*faults, *origins])

    chosen = [fault for fault in faults.values() if {fault.name, fault.origin} & set(names)]
    builds = list(dict.fromkeys(fault.build for fault in chosen)) or [Build()]
    for build in builds:
        resolve(build.request(), progress)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        out = (args.out or Path(scratch)).absolute()
        controls = pool.map(
            lambda build: check_unfaulted(build, out, args.flood), builds if NONE in names else []
        )
        hunts = list(pool.map(lambda fault: hunt(fault, out, args.flood, args.repeat), chosen))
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
