"""Open a shell, or run a command, in a guest that sees the host's files read-only."""

import argparse
import shlex
import sys
import tempfile
from pathlib import Path

from zcbed.audit.stage import environment, export_host, in_host_root, mount_host, receiver
from zcbed.cli.options import progress
from zcbed.errors import KernelFailure, ZcbedError
from zcbed.guest.attached import Attached
from zcbed.guest.boot import MachineSpec
from zcbed.guest.channel import GuestLost
from zcbed.guest.debugfs import gcov_counters
from zcbed.guest.guest import Guest, KernelBug
from zcbed.guest.process import AT_FDCWD
from zcbed.kernel.decode import decode_splat
from zcbed.kernel.gcov import LineHits, add_hits
from zcbed.kernel.resolve import resolve
from zcbed.net.hold import ROOM
from zcbed.net.lab import Lab
from zcbed.net.path import NetworkPath
from zcbed.net.topology import Topology, load_topology
from zcbed.net.wire import write_pcap
from zcbed.options import SuiteOptions, declare_machine_options
from zcbed.report.coverage import describe_coverage, measure
from zcbed.report.directory import make_directory
from zcbed.report.text import printable

_CAPTURE = "wire.pcap"
_COMMANDS = "/run/zcbed-commands"
_DEBUGGER_SECONDS = 2 * 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    declare_machine_options(parser.add_argument)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help=f"write the wire's {_CAPTURE} and the console here"
    )
    parser.add_argument(
        "--gdb", action="store_true", help="let gdb attach; a COMMAND waits for its `continue`"
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="(default: a shell)"
    )


def execute(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if len(args.topology) > 1:
        raise ZcbedError("a shell has one --topology")
    topology = load_topology(args.topology[0] if args.topology else "virtio")
    options = SuiteOptions.parsed(args)
    if options.out and not topology.file.nic:
        raise ZcbedError(f"--out captures the wire, and {topology.name} has none")
    if options.out:
        make_directory(options.out)
    kernel = resolve(options.kernel, progress)
    if kernel.architecture.cross_prefix:
        raise ZcbedError(f"a shell runs the host's programs, which {kernel.arch} cannot")
    with tempfile.TemporaryDirectory(prefix="zcbed-") as scratch:
        # Not a TCP port, through which every user of this host could read our files.
        stub = Path(scratch, "gdb") if args.gdb else None
        qemu = export_host()
        if stub:
            chardev = f"socket,id=gdb,path={str(stub).replace(',', ',,')},server=on,wait=off"
            qemu += ["-chardev", chardev, "-gdb", "chardev:gdb"]
        append = ("nokaslr", *options.append) if args.gdb else options.append
        spec = MachineSpec(args.accel, append, qemu_arguments=tuple(qemu))
        with Lab(kernel, spec, [topology], options.out) as lab:
            try:
                return _session(lab, topology, command, stub)
            except KernelBug as bug:
                raise KernelFailure(_decoded(lab, bug)) from bug
            finally:
                if options.out and lab.wire:
                    write_pcap(options.out / _CAPTURE, lab.wire.frames())


def _session(lab: Lab, topology: Topology, command: list[str], stub: Path | None) -> int:
    guest = lab.guest()
    try:
        path = lab.path(topology)
        mount_host(path, cached=bool(command))
        _install_commands(path)
        for note in lab.notes:
            progress(printable(note))
        if not command:
            _introduce(path)
        with receiver(path):
            if path.wire:
                path.wire.clear()
            variables = environment(path) | {"PS1": r"guest:\w# "}
            variables["PATH"] += f":{_COMMANDS}"
            path.sender.enter().sync()
            if stub:
                _offer_debugger(guest, stub, wait=bool(command))
            status = Attached(guest, in_host_root(command or ["bash", "--norc"], variables)).wait()
    except GuestLost:
        guest.check_health()
        raise
    try:
        guest.check_health()
    except KernelBug as bug:
        if guest.agent.channel.lost:
            raise
        progress(_decoded(lab, bug))
    _report_coverage(guest)
    return status


def _install_commands(path: NetworkPath) -> None:
    """The device keeps its own qdisc until the first hold."""
    plug = f"dev {path.device.name} root plug"
    scripts = {
        "zcbed-hold": f"tc qdisc replace {plug} limit {ROOM} && tc qdisc change {plug} block",
        "zcbed-release": f"tc qdisc replace {plug} limit {ROOM} &&"
        f" tc qdisc change {plug} release_indefinite",
    }
    agent = path.guest.agent
    agent.post("mkdirat", AT_FDCWD, _COMMANDS, 0o755)
    for name, script in scripts.items():
        agent.write_file(f"{_COMMANDS}/{name}", f"#!/bin/sh\n{script}\n")
        agent.post("fchmodat", AT_FDCWD, f"{_COMMANDS}/{name}", 0o755)


def _introduce(path: NetworkPath) -> None:
    own, peer = path.sender_station, path.peer_station
    progress(f"you are {own.ipv4} and {own.ipv6} on {path.device.name} of {path.topology.name}")
    if path.peer is not path.sender:
        progress(f"the peer is {peer.ipv4} and {peer.ipv6}, under `ip netns exec peer`")
    progress("a TCP and UDP sink is at $ZCBED_ADDRESS and $ZCBED_PORT")
    progress("`zcbed-hold` keeps back what you send, until `zcbed-release`")
    progress("the host's files are read-only; write to $TMPDIR")


def _offer_debugger(guest: Guest, stub: Path, *, wait: bool) -> None:
    guest.patience.hang_seconds = _DEBUGGER_SECONDS  # A breakpoint is no hang.
    kernel = guest.kernel
    if wait:
        guest.qemu.command("stop")
    if kernel.vmlinux is None:
        progress("this kernel has no vmlinux, so gdb has no symbols")
    elif "DEBUG_INFO" not in (kernel.config or {}):
        progress("this kernel has symbols only; --profile debug adds source lines")
    symbols = [str(kernel.vmlinux)] if kernel.vmlinux else []
    attach = shlex.join(["gdb", *symbols, "-ex", f"target remote {stub}"])
    progress(f"{'the guest waits for' if wait else 'to attach'}: {attach}")


def _report_coverage(guest: Guest) -> None:
    if sources := guest.kernel.coverage:
        hits: LineHits = {}
        add_hits(hits, sources, gcov_counters(guest))
        coverage = measure(sources, hits, guest.kernel.changed_lines)
        print(*describe_coverage(coverage, brief=True), sep="\n", file=sys.stderr)


def _decoded(lab: Lab, bug: KernelBug) -> str:
    return printable(f"{bug.what}:\n{decode_splat(lab.kernel, bug.log)}")
