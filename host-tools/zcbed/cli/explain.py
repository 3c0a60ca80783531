"""Say for each protocol and size whether a send is copied, where, and on whose behalf."""

import argparse
from pathlib import Path

from zcbed.cli.options import progress
from zcbed.errors import MissingFeature
from zcbed.explain.health import watching_health
from zcbed.explain.survey import Explanation, Survey, trace_sends
from zcbed.explain.text import LEGEND, describe_survey
from zcbed.explain.tracer import Tracer
from zcbed.guest.boot import MachineSpec
from zcbed.kernel.resolve import resolve
from zcbed.net.lab import Lab
from zcbed.net.topology import load_topologies, shipped_names
from zcbed.options import (
    SuiteOptions,
    boot_arguments,
    declare_kernel_options,
    declare_machine_options,
    kernel_request,
)
from zcbed.report.directory import make_directory, write_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    declare_kernel_options(parser.add_argument)
    declare_machine_options(parser.add_argument)
    parser.add_argument("--stacks", action="store_true", help="print each copy's call chain")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write explain.json here")


def execute(args: argparse.Namespace) -> int:
    options = SuiteOptions(kernel_request(args), append=boot_arguments(args), accel=args.accel)
    topologies = load_topologies(args.topology or shipped_names()).values()
    if out := args.out and args.out.expanduser():
        make_directory(out)
    kernel = resolve(options.kernel, progress)
    explanation = Explanation(kernel=kernel.release)
    with Lab(kernel, MachineSpec(options.accel, options.append), topologies) as lab:
        guest = lab.guest()
        guest.require(*["IPV6"] * guest.has("IPV6"))  # If it is a module, it has a probe point.
        with watching_health(guest), Tracer(guest) as tracer:
            print(f"Linux {kernel.release}\n")
            for topology in topologies:
                survey = Survey(topology=topology.name, description=topology.file.description)
                try:
                    survey.sends = list(trace_sends(lab.path(topology), tracer))
                except MissingFeature as missing:
                    survey.missing = str(missing)
                explanation.surveys.append(survey)
                print(describe_survey(survey, stacks=args.stacks), end="\n\n", flush=True)
    print(LEGEND)
    for note in lab.notes:
        progress(note)
    if out:
        write_file(out / "explain.json", explanation.model_dump_json(indent=1) + "\n")
    for survey in explanation.surveys:
        if survey.missing and args.topology:
            raise MissingFeature(f"{survey.topology}: {survey.missing}")
    return 0
