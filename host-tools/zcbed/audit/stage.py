"""Programs of the host in a guest, and a receiver for what they send."""

import contextlib
import os
import re
import shlex
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.guest.command import Command
from zcbed.guest.guest import Guest
from zcbed.guest.namespace import Namespace
from zcbed.guest.process import AT_FDCWD
from zcbed.machine.root import guest_program
from zcbed.machine.virtme import export_read_only
from zcbed.net.path import NetworkPath
from zcbed.net.topology import Family
from zcbed.report.text import printable
from zcbed.tools import search_path

HOST = "/host"
PORT = 7009
_HOST_TAG, _WATCHER = "zcbed.host", "/run/zcbed-watcher"
_MS_BIND, _MS_REC = 0x1000, 0x4000
_INHERITED = ("HOME", "LANG", "LD_LIBRARY_PATH", "TERM")
_LISTENING = re.compile(r"(?m)^ *\d+: (\S+) 0+:0000 0[A7] ")
_OUTPUT_SHOWN = 2000
_START_SECONDS = 120


def export_host() -> list[str]:
    """QEMU's arguments."""
    return export_read_only(Path("/"), _HOST_TAG)


def mount_host(path: NetworkPath, *, cached: bool = True) -> None:
    """Uncached, programs start slowly, but one that is rebuilt on the host is seen at once."""
    guest = path.guest
    watcher = guest_program(guest.kernel.architecture, "watcher").resolve()
    agent = path.sender.enter()
    guest.mount_host(_HOST_TAG, HOST, cached=cached)
    agent.post("symlinkat", os.fsencode(f"{HOST}{watcher}\0"), AT_FDCWD, _WATCHER)
    for directory in ("/run/tmp", "/run/guest"):
        agent.submit("mkdirat", AT_FDCWD, directory, 0o1777)
    agent.post("mount", "/mnt", "/run/guest", None, _MS_BIND, None)
    for directory in ("/dev", "/proc", "/run"):
        agent.post("mount", directory, HOST + directory, None, _MS_BIND | _MS_REC, None)
    # A new sysfs, to show the devices of the sender's namespace.
    agent.post("mount", "sysfs", f"{HOST}/sys", "sysfs", 0, None)
    for kind, directory in (("debugfs", "debug"), ("tracefs", "tracing")):
        agent.submit("mount", kind, f"{HOST}/sys/kernel/{directory}", kind, 0, None)
    agent.sync()


def environment(path: NetworkPath, family: Family = "ipv4") -> dict[str, str]:
    return {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
        "PATH": search_path(),
        "TMPDIR": "/run/tmp",
        "MODPROBE_OPTIONS": "--dirname /run/guest",
        "ZCBED_ADDRESS": path.peer_station.address(family),
        "ZCBED_PORT": str(PORT),
    }


def in_host_root(
    argv: Sequence[str], variables: Mapping[str, str], watch: Mapping[str, object] | None = None
) -> list[str]:
    """A command for the guest. `watch` has the options of the watcher, if it is to watch."""
    options = {"root": HOST, "directory": os.getcwd(), **(watch or {})}
    mode = "watch" if watch else "run"
    return ["env", "-i", *_assigned(variables), _WATCHER, mode, *_assigned(options), "--", *argv]


def filled_in(word: str, path: NetworkPath, family: Family) -> str:
    return word.replace("{address}", path.peer_station.address(family)).replace("{port}", str(PORT))


def as_text(output: bytes) -> str:
    return printable(output[-_OUTPUT_SHOWN:].decode(errors="backslashreplace").strip())


@contextlib.contextmanager
def receiver(
    path: NetworkPath, command: str | None = None, family: Family = "ipv4"
) -> Iterator[Command]:
    """The sink, or the user's command line, listening in the peer's namespace."""
    guest, argv = path.guest, [_WATCHER, "sink", f"port={PORT}"]
    if command is not None:
        line = filled_in(command, path, family)
        words = ["/bin/sh", "-c", line]
        if guest.kernel.architecture.cross_prefix:  # The host's shell would not run.
            words = _split(line)
        argv = in_host_root(words, environment(path, family))
    listeners, attempts = _listeners(path.peer), _connection_attempts(path.peer)
    started = path.peer.start("setsid", *argv)

    def listens() -> bool:
        return bool(_listeners(path.peer) - listeners)

    def settled() -> bool:
        return listens() or _ended(guest, started) or _connection_attempts(path.peer) > attempts

    try:
        if not guest.patience.reached(settled, lambda: _START_SECONDS):
            raise ZcbedError(f"the receiver neither listened nor connected in {_START_SECONDS} s")
        if _ended(guest, started) and not listens():
            started.wait(check=False)
            problem = f"the receiver exited with {started.status} before it listened"
            raise ZcbedError(f"{problem}:\n{as_text(started.stdout + started.stderr)}".strip(":\n"))
        yield started
    finally:
        if not guest.agent.channel.lost:
            guest.agent.submit("kill", -started.pid, signal.SIGKILL).status()
            started.stop(signal.SIGKILL)


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        raise ZcbedError(f"--peer cannot be split into words: {error}") from None


def _assigned(values: Mapping[str, object]) -> list[str]:
    return [f"{name}={value}" for name, value in values.items()]


def _listeners(namespace: Namespace) -> set[tuple[str, str]]:
    agent = namespace.enter()
    tables = [f"/proc/self/net/{name}" for name in ("tcp", "udp", "tcp6", "udp6")]
    present = (t for t in tables if agent.submit("faccessat", AT_FDCWD, t, os.F_OK).status() == 0)
    return {(t, address) for t in present for address in _LISTENING.findall(agent.read_file(t))}


def _connection_attempts(namespace: Namespace) -> int:
    names, values = re.findall(r"(?m)^Tcp: .*", namespace.enter().read_file("/proc/self/net/snmp"))
    return int(values.split()[names.split().index("ActiveOpens")])


def _ended(guest: Guest, command: Command) -> bool:
    return guest.read(f"/proc/{command.pid}/stat").rpartition(") ")[2].startswith("Z")
