"""Reproduce a TOCTTOU or tcpdump scenario. Exit status: 0 reproduced, 1 not, 2 no verdict."""

import argparse
from pathlib import Path

from zcbed.cli.options import progress
from zcbed.errors import KernelFailure, ZcbedError, unknown_name
from zcbed.guest.process import GuestError
from zcbed.kernel.resolve import resolve
from zcbed.net.lab import Lab, checked_machine
from zcbed.net.topology import FAMILIES, Topology, load_topologies
from zcbed.options import SuiteOptions, declare_machine_options
from zcbed.report.directory import make_directory
from zcbed.repro.catalog import SCENARIOS, find_scenario
from zcbed.repro.evidence import perform
from zcbed.repro.scenario import Scenario
from zcbed.repro.text import describe_report

_STATUS = {"reproduced": 0, "not reproduced": 1, "control failed": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="without one, list the scenarios")
    declare_machine_options(parser.add_argument)
    parser.add_argument(
        "--family", choices=FAMILIES, default="ipv4", type=str.lower, help="default: ipv4"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("zcbed-repro"),
        metavar="DIR",
        help="where the timeline, JSON and pcaps go (default: %(default)s)",
    )


def execute(args: argparse.Namespace) -> int:
    if args.name is None:
        for name, scenario in SCENARIOS.items():
            print(f"{name:20}{scenario.summary}")
        return 0
    scenario = find_scenario(args.name)
    topology = _choose_topology(scenario, args.topology)
    options = SuiteOptions.parsed(args)
    kernel = resolve(options.kernel, progress)
    make_directory(out := args.out.expanduser())
    try:
        with (
            Lab(kernel, checked_machine(options), [topology]) as lab,
            lab.watching_health(),
        ):
            report = perform(scenario, lab.path(topology), args.family, out)
    except (KernelFailure, GuestError) as failure:
        # Status 1 would read as a closed window.
        raise ZcbedError(f"no verdict on {scenario.name}: {failure}") from failure
    print(describe_report(report), flush=True)
    for note in (*lab.notes, f"the timeline, JSON and pcaps are in {out}"):
        progress(note)
    return _STATUS[report.outcome]


def _choose_topology(scenario: Scenario, names: list[str]) -> Topology:
    choices = load_topologies(scenario.topologies)
    if len(names) > 1:
        raise ZcbedError("a scenario takes one --topology")
    name = names[0].strip().lower() if names else next(iter(choices))
    if name not in choices:
        raise unknown_name(f"topology for {scenario.name}", names[0], choices)
    return choices[name]
