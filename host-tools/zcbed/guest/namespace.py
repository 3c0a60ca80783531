"""Network namespaces in the guest."""

import itertools
import os
import shlex
import socket
from collections.abc import Iterable

from zcbed.guest.command import Command
from zcbed.guest.process import AT_FDCWD, Call, Process
from zcbed.guest.sockets import Socket

_CLONE_NEWNET = 0x40000000
_MS_BIND, _MNT_DETACH = 0x1000, 0x2
_BATCH_TOOLS = ("ip", "tc", "bridge")


class Namespace:
    """The agent moves into a namespace whenever it is asked to do something there."""

    def __init__(self, agent: Process, name: str | None = None) -> None:
        """Make a namespace that `ip` knows by `name`; or, with none, adopt the agent's own."""
        self.agent = agent
        self.name = name
        self._mounts: list[str] = []
        if name is not None:
            agent.post("unshare", _CLONE_NEWNET)
            agent.write_file(f"/run/netns/{name}", "")
            agent.post("mount", "/proc/self/ns/net", f"/run/netns/{name}", None, _MS_BIND, None)
            self._mounts.append(f"/run/netns/{name}")
        agent.namespace = self
        self._handle: Call = agent.open("/proc/self/ns/net")

    def enter(self, process: Process | None = None) -> Process:
        process = process or self.agent
        if process.namespace is not self:
            process.post("setns", self._handle, _CLONE_NEWNET)
            process.namespace = self
        return process

    def socket(
        self,
        family: int = socket.AF_INET,
        kind: int = socket.SOCK_DGRAM,
        protocol: int = 0,
        process: Process | None = None,
    ) -> Socket:
        process = self.enter(process)
        return Socket(process, process.post("socket", family, kind | os.O_CLOEXEC, protocol))

    def start(self, *argv: str, stdin: str = "") -> Command:
        return Command(self.enter(), argv, stdin)

    def run(self, *argv: str, stdin: str = "") -> str:
        """Run a program and return its output, or raise CommandFailed."""
        return self.start(*argv, stdin=stdin).wait()

    def configure(self, lines: Iterable[str]) -> None:
        """Run command lines, without a shell. Consecutive iproute2 lines share one process."""
        for tool, group in itertools.groupby(lines, key=lambda line: line.split()[0]):
            if tool in _BATCH_TOOLS:
                batch = "".join(line.split(maxsplit=1)[1] + "\n" for line in group)
                self.run(tool, "-batch", "-", stdin=batch)
            else:
                for line in group:
                    self.run(*shlex.split(line))

    def sysctl(self, name: str) -> str:
        return self.enter().read_file(_sysctl_path(name)).strip()

    def set_sysctl(self, name: str, value: object) -> None:
        self.enter().write_file(_sysctl_path(name), str(value))

    def sysfs(self) -> str:
        """Return a directory whose `class/net` shows this namespace's devices."""
        directory = f"/run/netns/.{self.name}.sys"
        if directory not in self._mounts:
            self.agent.submit("mkdirat", AT_FDCWD, directory, 0o755).status()
            self.enter().post("mount", "sysfs", directory, "sysfs", 0, None)
            self._mounts.append(directory)
        return directory

    def sockets_in_use(self) -> int:
        """Count the sockets that are not freed yet, closed ones included."""
        return int(self._socket_statistics()[2])

    def tcp_memory(self) -> int:
        """The pages charged to TCP in the whole guest, give or take each CPU's batch."""
        words = self._socket_statistics()
        return int(words[words.index("mem") + 1])

    def _socket_statistics(self) -> list[str]:
        return self.enter().read_file("/proc/self/net/sockstat").split()

    def close(self) -> None:
        for mount in self._mounts:
            self.agent.post("umount2", mount, _MNT_DETACH)
        self.agent.post("close", self._handle)


def _sysctl_path(name: str) -> str:
    return "/proc/sys/" + name.replace(".", "/")
