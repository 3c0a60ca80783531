"""Judge a program's own use of zerocopy, under each condition that a kernel may give it."""

import argparse
import contextlib
import shlex
from pathlib import Path

from zcbed.audit.auditor import Auditor, audit_machine
from zcbed.audit.conditions import CONDITIONS
from zcbed.audit.program import DEFAULT_SECONDS, Program
from zcbed.cli.options import progress
from zcbed.errors import ZcbedError
from zcbed.guest.debugfs import gcov_counters
from zcbed.kernel.gcov import add_hits
from zcbed.kernel.resolve import resolve
from zcbed.machine.virtme import qemu_version
from zcbed.net.lab import Lab, checked_machine
from zcbed.net.topology import FAMILIES, Topology, load_topology
from zcbed.options import SuiteOptions, declare_machine_options
from zcbed.report.directory import claimed
from zcbed.report.journal import Journal
from zcbed.report.known_faults import KnownFaults
from zcbed.report.text import failures, printable, summary

_MOST_SECONDS = 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    declare_machine_options(add)
    add("--out", type=Path, metavar="DIR", help="write results, logs and captures here")
    add("--peer", metavar="COMMAND", help="run this at the far end, in place of the sink")
    add("--family", choices=FAMILIES, default="ipv4", type=str.lower, help="of {address}")
    add(
        "--timeout",
        type=_seconds,
        default=DEFAULT_SECONDS,
        metavar="SECONDS",
        help="how long the program may take when nothing delays it (default: %(default)s)",
    )
    add(
        "command",
        nargs=argparse.REMAINDER,
        metavar="-- PROGRAM ARG...",
        help="in the arguments, {address} and {port} name a TCP and UDP sink",
    )


def execute(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ZcbedError("name a program, as in: zcbed audit -- ./sender {address} {port}")
    if len(args.topology) > 1:
        raise ZcbedError("an audit has one --topology")
    if args.peer is not None and not args.peer.strip():
        raise ZcbedError("--peer needs a command")
    program = Program(tuple(command), args.peer, args.family, args.timeout)
    program.file()  # Its lack need not wait for a kernel's build.
    topology = load_topology(args.topology[0] if args.topology else "virtio")
    options = SuiteOptions.parsed(args)
    with claimed(options.out) if options.out else contextlib.nullcontext():
        kernel = resolve(options.kernel, progress)
        program.check_runs_on(kernel.architecture)
        journal = Journal(options, kernel, KnownFaults(()))
        spec = audit_machine(checked_machine(options))
        with Lab(kernel, spec, [topology], options.out) as lab:
            lab.check_bootable()
            journal.open(qemu_version(kernel))
            try:
                _audit(lab, topology, program, options, journal)
            except KeyboardInterrupt:
                progress("interrupted")
            except ZcbedError as problem:
                journal.notes[str(problem)] = None
                raise
            finally:
                journal.files |= dict.fromkeys(log.name for log in lab.console_logs)
                run = journal.store()
    print("", *journal.coverage, *failures(run), *summary(run), sep="\n")
    return run.verdict().exit_status


def _audit(
    lab: Lab, topology: Topology, program: Program, options: SuiteOptions, journal: Journal
) -> None:
    auditor = Auditor(lab, topology, options.out)
    journal.selected = [auditor.test_id(program, condition) for condition in CONDITIONS]
    for entry in auditor.audit(program):
        if entry.result.findings:
            entry.result.repeat = _repeat(program, topology, options)
        if lab.kernel.coverage and lab.current_guest:
            add_hits(entry.hits, lab.kernel.coverage, gcov_counters(lab.current_guest))
        journal.enter(entry)
        print(entry.result.id, entry.result.outcome.upper(), flush=True)


def _repeat(program: Program, topology: Topology, options: SuiteOptions) -> str:
    words = ["zcbed", "audit", *options.machine_arguments()]
    for name, value, default in (
        ("topology", topology.source, "virtio"),
        ("peer", program.peer, None),
        ("family", program.family, "ipv4"),
        ("timeout", program.seconds, DEFAULT_SECONDS),
    ):
        words += [f"--{name}={value}"] if value != default else []
    return printable(shlex.join([*words, "--", *program.argv]))


def _seconds(text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 20 and 1 <= int(text) <= _MOST_SECONDS):
        raise argparse.ArgumentTypeError(f"'{text[:20]}' is not from 1 to {_MOST_SECONDS} seconds")
    return int(text)
