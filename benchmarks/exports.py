"""Export each test of exports.toml, and run its program on a kernel without the fault.

That kernel has no part in the export. Exit status: 0 each program fails and passes as it should,
1 not so, 2 no verdict.
"""

import argparse
import functools
import statistics
import tempfile
import tomllib
from pathlib import Path

from harness import Figure, Sample, run_script, zcbed

from zcbed.engine.plan import Plan
from zcbed.errors import ZcbedError, unknown_name
from zcbed.export.exporter import Export, export
from zcbed.export.program import program
from zcbed.export.trials import Bench
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve
from zcbed.kernel.shipped import BASE
from zcbed.net.lab import Lab, checked_machine
from zcbed.options import SuiteOptions
from zcbed.resources import data_path

CASES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
SEEDED = KernelRequest(BASE, (str(data_path("vm/patches/faults/0001-seeded-faults.patch")),))
FIXED = KernelRequest("debian-source:latest", ("fixes",))


def one_export() -> Sample:
    """With a sound kernel, and so with the longest shrinking."""
    test = CASES["known"]["IP_RECVERR-discards-notifications"]["test"]
    with tempfile.TemporaryDirectory() as out:
        kernels = ("--kernel", "debian:6.1", "--sound", "debian:6.12", "--accel", "tcg")
        return zcbed("export", test, *kernels, "--out", out)


FIGURES = [Figure("export", "zcbed export", 3, one_export, functools.cache(one_export))]


def kernel(name: str) -> KernelRequest:
    return FIXED if name == "fixes" else KernelRequest(f"debian:{name}")


def exported(name: str) -> tuple[Export, KernelRequest]:
    """A seeded fault is shrunk against its base, as a user's patch is, and a known one alone."""

    def quietly(_: str) -> None:
        pass

    if case := CASES["known"].get(name):
        plan = Plan(SuiteOptions(kernel(case["on"]), slow=True), tests=(case["test"],))
        return export(plan, None, quietly), kernel(case["sound"])
    options = SuiteOptions(SEEDED, append=(f"zcbed_fault={name}",), slow=True)
    plan = Plan(options, tests=(CASES["seeded"][name],))
    return export(plan, None, quietly), KernelRequest()


def lines_if_right(name: str, out: Path) -> int | None:
    try:
        result, sound = exported(name)
    except ZcbedError as error:
        print(f"NOT EXPORTED  {name}: {error}")
        return None
    script, subject = result.script, result.subject
    machine, topologies = checked_machine(SuiteOptions()), filter(None, [subject.topology])
    with Lab(resolve(sound, print), machine, topologies) as lab:
        ending = Bench(lab, subject, out / name).start(script)()
    lines = len(program(script, subject).splitlines())
    wiring = script.wiring if script.nic_namespace else "-"
    verdict = "right" if ending.passed else "FALSE ALARM"
    print(f"{verdict:14}{name:40}{lines:4} {wiring:6}{subject.test}")
    if not ending.passed:
        print(ending.output)
    return lines if ending.passed else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAULT", help="default: all")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep the programs")
    args = parser.parse_args()
    known = [*CASES["known"], *CASES["seeded"]]
    for name in set(args.names) - set(known):
        raise unknown_name("fault", name, known)
    with tempfile.TemporaryDirectory() as scratch:
        (out := args.out or Path(scratch)).mkdir(exist_ok=True)
        results = [lines_if_right(name, out) for name in args.names or known]
    right = [lines for lines in results if lines]
    print(f"{len(right)} of {len(results)}; the median has {statistics.median(right or [0])} lines")
    return int(len(right) < len(results))


if __name__ == "__main__":
    run_script(main)
