"""Turn a failing test into repro.c and run.sh, which need nothing of zcbed."""

import argparse
import dataclasses
import os
from pathlib import Path

from zcbed.cli.options import progress
from zcbed.engine.plan import Plan
from zcbed.errors import ZcbedError
from zcbed.export import source
from zcbed.export.exporter import export
from zcbed.kernel.model import Kernel, KernelRequest
from zcbed.kernel.resolve import resolve
from zcbed.kernel.series import base_request
from zcbed.options import SuiteOptions, declare_machine_options
from zcbed.report.directory import make_directory, write_file
from zcbed.report.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("test", metavar="TEST", help="a test's id, or a file with one test")
    declare_machine_options(add)
    add("-k", dest="keyword", metavar="EXPR", help="narrow TEST down to one, as pytest does")
    add("--out", type=Path, required=True, metavar="DIR", help="where the two files go")
    add(
        "--sound",
        metavar="SPEC",
        help="a kernel without the fault, which must pass (default: the base of --patch)",
    )


def execute(args: argparse.Namespace) -> int:
    out = args.out.expanduser()
    if os.path.lexists(out) and not out.is_dir():
        make_directory(out)  # It says what is wrong, before a guest is booted.
    options = dataclasses.replace(SuiteOptions.parsed(args), out=None, slow=True)
    plan = Plan(options, args.keyword, (args.test,), jobs=1)
    result = export(plan, lambda: _sound_kernel(args.sound, options.kernel), progress)
    if args.sound and not result.sound_release:
        raise ZcbedError(f"the program does not pass on --sound {args.sound}")
    make_directory(out)
    script = result.script
    write_file(out / "repro.c", program := source.program(script, result.subject))
    write_file(out / "run.sh", source.runner(script, result.subject))
    (out / "run.sh").chmod(0o755)
    print(*map(printable, result.output.strip().splitlines()), "", sep="\n")
    calls = f"{sum(not step.inert for step in script.steps)} of {result.recorded_calls} steps"
    print(f"{out / 'repro.c'} has {len(program.splitlines())} lines, from {calls}.")
    print(f"{out / 'run.sh'}{' SENDER_NIC PEER_NIC' if script.needs_nics else ''} fails as above.")
    if result.sound_release:
        print(f"It passes on Linux {result.sound_release}.")
    else:
        print("It has not been seen to pass: give --sound a kernel without the fault.")
    return 0


def _sound_kernel(spec: str | None, faulty: KernelRequest) -> Kernel | None:
    if spec is not None:
        return resolve(KernelRequest(spec, arch=faulty.arch), progress)
    return resolve(base_request(faulty), progress) if faulty.patches else None
