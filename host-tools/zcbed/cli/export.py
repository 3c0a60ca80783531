"""Turn a failing test into repro.c and run.sh, which need nothing of zcbed."""

import argparse
import dataclasses
import itertools
import os
from pathlib import Path

from zcbed.cli.options import progress
from zcbed.engine.plan import Plan
from zcbed.errors import ZcbedError
from zcbed.export.exporter import export
from zcbed.export.program import program
from zcbed.export.runner import runner
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.spec import parse_spec
from zcbed.options import SuiteOptions, declare_machine_options
from zcbed.report.directory import make_directory, write_file
from zcbed.report.text import printable

_LINES_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("test", nargs="?", metavar="TEST", help="an id or a file; of several, the first that fails")
    declare_machine_options(add)
    add("-k", dest="keyword", metavar="EXPR", help="select tests, as pytest does")
    add("--out", type=Path, required=True, metavar="DIR", help="where the two files go")
    add(
        "--sound",
        metavar="SPEC",
        help="a kernel without the fault, on which it must pass (default: the base of --patch)",
    )


def execute(args: argparse.Namespace) -> int:
    if not (args.test or args.keyword):
        raise ZcbedError("name a test, or select one with -k")
    if os.path.lexists(out := args.out.expanduser()):
        make_directory(out)  # It says what is wrong with it, before a guest is booted.
    options = dataclasses.replace(SuiteOptions.parsed(args), out=None, slow=True)
    sound = None if args.sound is None else KernelRequest(args.sound, arch=options.kernel.arch)
    if sound:
        parse_spec(sound)
    tests = (args.test,) if args.test else ()
    result = export(Plan(options, args.keyword, tests, jobs=1), sound, progress)

    script = result.script
    make_directory(out)
    source = _write(out / "repro.c", text := program(script, result.subject))
    script_file = _write(out / "run.sh", runner(script, result.subject))
    script_file.chmod(0o755)
    print(*map(printable, result.output.strip().splitlines()[:_LINES_SHOWN]), "", sep="\n")
    steps = f"{sum(not step.inert for step in script.steps)} of the test's {result.recorded_calls}"
    print(f"{source} has {len(text.splitlines())} lines, and makes {steps} calls.")
    print(f"{script_file}{' SENDER_NIC PEER_NIC' if script.needs_nics else ''} fails as above.")
    if result.sound_release:
        print(f"It passes on Linux {result.sound_release}.")
    else:
        print("It has not been seen to pass: give --sound a kernel without the fault.")
    return 0


def _write(file: Path, text: str) -> Path:
    """The user may have edited an earlier export."""
    if file.is_file() and file.read_bytes() != text.encode():
        backups = (Path(f"{file}.~{number}~") for number in itertools.count(1))
        file.rename(backup := next(name for name in backups if not os.path.lexists(name)))
        progress(f"the earlier {file.name} is now {backup}")
    write_file(file, text)
    return file
