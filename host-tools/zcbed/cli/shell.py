"""Open a shell, or run a command, in a guest that sees the host's files read-only."""

import argparse
import os
import shlex
import sys
import tempfile
from pathlib import Path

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
from zcbed.machine.virtme import export_read_only
from zcbed.net.lab import Lab
from zcbed.net.path import NetworkPath
from zcbed.net.topology import Topology, load_topology
from zcbed.options import SuiteOptions, declare_machine_options
from zcbed.report.coverage import describe_coverage, measure
from zcbed.report.text import printable
from zcbed.tools import search_path

_HOST_TAG, _HOST = "zcbed.host", "/host"
_MS_RDONLY, _MS_BIND, _MS_REC = 0x1, 0x1000, 0x4000
_INHERITED = ("HOME", "LANG", "LD_LIBRARY_PATH", "TERM")
_DEBUGGER_SECONDS = 2 * 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    declare_machine_options(parser.add_argument)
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
    kernel = resolve(options.kernel, progress)
    if kernel.architecture.cross_prefix:
        raise ZcbedError(f"a shell runs the host's programs, which {kernel.arch} cannot")
    with tempfile.TemporaryDirectory(prefix="zcbed-") as scratch:
        # Not a TCP port, through which every user of this host could read our files.
        stub = Path(scratch, "gdb") if args.gdb else None
        qemu = export_read_only(Path("/"), _HOST_TAG)
        if stub:
            chardev = f"socket,id=gdb,path={str(stub).replace(',', ',,')},server=on,wait=off"
            qemu += ["-chardev", chardev, "-gdb", "chardev:gdb"]
        append = ("nokaslr", *options.append) if args.gdb else options.append
        spec = MachineSpec(args.accel, append, qemu_arguments=tuple(qemu))
        with Lab(kernel, spec, [topology]) as lab:
            try:
                return _session(lab, topology, command, stub)
            except KernelBug as bug:
                raise KernelFailure(_decoded(lab, bug)) from bug


def _session(lab: Lab, topology: Topology, command: list[str], stub: Path | None) -> int:
    guest = lab.guest()
    try:
        path = lab.path(topology)
        path.sender.enter()
        _mount_host(guest, cached=bool(command))
        for note in lab.notes:
            progress(printable(note))
        if not command:
            _introduce(path)
        if stub:
            _offer_debugger(guest, stub, wait=bool(command))
        status = Attached(guest, _in_host_root(command or ["bash", "--norc"])).wait()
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


def _mount_host(guest: Guest, *, cached: bool) -> None:
    """Uncached, programs start slowly, but one that is rebuilt on the host is seen at once."""
    agent = guest.agent
    if cached:
        guest.mount_host(_HOST_TAG, _HOST)
    else:
        options = "trans=virtio,version=9p2000.L,access=any,msize=524288"
        agent.post("mount", _HOST_TAG, _HOST, "9p", _MS_RDONLY, options)
    for directory in ("/run/tmp", "/run/guest"):
        agent.submit("mkdirat", AT_FDCWD, directory, 0o1777)
    agent.post("mount", "/mnt", "/run/guest", None, _MS_BIND, None)
    for directory in ("/dev", "/proc", "/run"):
        agent.post("mount", directory, _HOST + directory, None, _MS_BIND | _MS_REC, None)
    # A new sysfs, to show the devices of the sender's namespace.
    agent.post("mount", "sysfs", f"{_HOST}/sys", "sysfs", 0, None)
    for kind, directory in (("debugfs", "debug"), ("tracefs", "tracing")):
        agent.submit("mount", kind, f"{_HOST}/sys/kernel/{directory}", kind, 0, None)
    agent.sync()


def _in_host_root(command: list[str]) -> list[str]:
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    environment |= {
        "PATH": search_path(),
        "TMPDIR": "/run/tmp",
        "MODPROBE_OPTIONS": "--dirname /run/guest",
        "PS1": r"guest:\w# ",
    }
    variables = [f"{name}={value}" for name, value in environment.items()]
    enter = ["/bin/sh", "-c", 'cd "$1" && shift && exec "$@"', "zcbed", os.getcwd()]
    return ["env", "-i", *variables, "/usr/bin/chroot", _HOST, *enter, *command]


def _introduce(path: NetworkPath) -> None:
    own, peer = path.sender_station, path.peer_station
    progress(f"you are {own.ipv4} and {own.ipv6} on {path.device.name} of {path.topology.name}")
    if path.peer is not path.sender:
        progress(f"the peer is {peer.ipv4} and {peer.ipv6}, under `ip netns exec peer`")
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
