"""Say for each protocol and size whether a send is copied, where, and on whose behalf."""

import argparse
from pathlib import Path

from zcbed.cli.options import progress
from zcbed.errors import KernelFailure, MissingFeature
from zcbed.explain.model import Explanation
from zcbed.explain.survey import SIZES, Selection, take_surveys
from zcbed.explain.text import LEGEND, describe_survey
from zcbed.kernel.resolve import resolve
from zcbed.net.lab import Lab, checked_machine
from zcbed.net.topology import FAMILIES, PROTOCOLS, load_topologies, shipped_names
from zcbed.options import SuiteOptions, declare_machine_options
from zcbed.report.directory import make_directory, write_file

_SIZE_RANGE = f"from {SIZES[0]} to {SIZES[-1]}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    declare_machine_options(add)
    add("--protocol", choices=PROTOCOLS, type=str.lower, help="default: both")
    add("--family", choices=FAMILIES, type=str.lower, help="default: both")
    add(
        "--size",
        action="append",
        default=[],
        type=_size,
        metavar="BYTES",
        help=f"trace a send of this size, {_SIZE_RANGE}, and not the usual ones; repeatable",
    )
    add("--stacks", action="store_true", help="print each copy's call chain")
    add("--out", type=Path, metavar="DIR", help="write explain.json here")


def execute(args: argparse.Namespace) -> int:
    options = SuiteOptions.parsed(args)
    topologies = load_topologies(args.topology or shipped_names()).values()
    wanted = Selection(
        [args.protocol] if args.protocol else PROTOCOLS,
        [args.family] if args.family else FAMILIES,
        args.size,
    )
    if out := args.out and args.out.expanduser():
        make_directory(out)
    kernel = resolve(options.kernel, progress)
    explanation = Explanation(kernel=kernel.release, patches=kernel.patches)
    print(f"Linux {kernel.release}", *(f"with {name}" for name in kernel.patches), "", sep="\n")
    with Lab(kernel, checked_machine(options), topologies) as lab:
        for survey in take_surveys(lab, topologies, wanted):
            explanation.surveys.append(survey)
            print(describe_survey(survey, stacks=args.stacks), end="\n\n", flush=True)
    print(LEGEND, flush=True)
    for note in lab.notes:
        progress(note)
    if out:
        write_file(out / "explain.json", explanation.model_dump_json(indent=1) + "\n")
    if failed := [survey.topology for survey in explanation.surveys if survey.failure]:
        raise KernelFailure(f"the kernel failed on {', '.join(failed)}")
    missing = [survey for survey in explanation.surveys if survey.missing]
    if missing and (args.topology or len(missing) == len(topologies)):
        raise MissingFeature(f"{missing[0].topology}: {missing[0].missing}")
    return 0


def _size(text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 20 and int(text) in SIZES):
        raise argparse.ArgumentTypeError(f"'{text[:20]}' is not a number of bytes {_SIZE_RANGE}")
    return int(text)
