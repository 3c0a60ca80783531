"""The guest's cgroups: where a sock_ops program attaches, and what limits a socket's memory."""

import contextlib
from collections.abc import Iterator

from zcbed.guest.guest import Guest
from zcbed.guest.process import AT_FDCWD
from zcbed.zerocopy.trial import Trial

_ROOT = "/tmp/cgroup"
_AT_REMOVEDIR = 0x200


def cgroup_root(guest: Guest) -> str:
    if not guest.exists(_ROOT):
        guest.agent.post("mkdirat", AT_FDCWD, _ROOT, 0o755)
        guest.agent.post("mount", "cgroup2", _ROOT, "cgroup2", 0, None)
    return _ROOT


class MemoryCgroup:
    """It holds sockets but no process, so that its limit cannot kill the agent."""

    def __init__(self, trial: Trial) -> None:
        self._guest = guest = trial.guest
        guest.require("MEMCG")
        self._path = f"{cgroup_root(guest)}/sockets"
        guest.write(f"{_ROOT}/cgroup.subtree_control", "+memory")
        guest.agent.call("mkdirat", AT_FDCWD, self._path, 0o755)
        trial.defer(guest.agent.call, "unlinkat", AT_FDCWD, self._path, _AT_REMOVEDIR)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """The sockets that the agent makes meanwhile belong to the cgroup for good."""
        self._guest.write(f"{self._path}/cgroup.procs", "0")
        try:
            yield
        finally:
            self._guest.write(f"{_ROOT}/cgroup.procs", "0")

    def usage(self) -> int:
        # Going below the usage returns what the CPU has charged in advance.
        for high in ("0", "max"):
            self._guest.write(f"{self._path}/memory.high", high)
        return int(self._guest.read(f"{self._path}/memory.current"))

    def leave_room_for(self, size: int) -> None:
        self._guest.write(f"{self._path}/memory.max", str(self.usage() + size))
