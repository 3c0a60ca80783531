"""All that one test makes in a guest, and the audit that follows every test."""

import contextlib
import errno
import socket
from collections.abc import Callable
from typing import Any, Self, TypeVar
from typing import Protocol as Interface

from zcbed.errors import ZcbedError
from zcbed.guest.checks import Checks
from zcbed.guest.guest import LOCKED_MEMORY_LIMIT, Guest
from zcbed.guest.namespace import Namespace
from zcbed.guest.process import Process, Worker
from zcbed.guest.sockets import inet_address
from zcbed.net.path import NetworkPath
from zcbed.net.topology import Family, Protocol
from zcbed.zerocopy.abi import MSG_ZEROCOPY, SO_ZEROCOPY
from zcbed.zerocopy.flow import Flow, check_unpoisoned
from zcbed.zerocopy.huge import huge_pages
from zcbed.zerocopy.memory import Buffer, Memory
from zcbed.zerocopy.scripted import ScriptedFlow

_SMALLEST_CHARGE = 2


class Audited(Interface):
    def audit(self, check: Checks) -> None:
        """Fail if the kernel still owes something."""

    def dispose(self) -> None:
        """Free what the guest holds, whatever state the test left it in."""


AuditedT = TypeVar("AuditedT", bound=Audited)
ResourceT = TypeVar("ResourceT")


class Trial:
    def __init__(self, guest: Guest, path: NetworkPath | None = None) -> None:
        self.guest = guest
        self._path = path
        self.check = Checks()
        self.memory = Memory(guest)
        self._audited: list[Audited] = []
        self._deferred = contextlib.ExitStack()
        self._finished = False
        guest.timeline.clear()
        guest.charge_to_new_user()
        guest.limit_locked_memory(LOCKED_MEMORY_LIMIT)
        self._sockets_before = path.sender.sockets_in_use() if path else 0
        if path and path.wire:
            path.wire.clear()

    @property
    def path(self) -> NetworkPath:
        if self._path is None:
            raise ZcbedError("this test has no path: it must ask for the `path` or `flow` fixture")
        return self._path

    def flow(
        self,
        protocol: Protocol,
        family: Family,
        *,
        opt_in: bool = True,
        connect: bool = True,
        process: Process | None = None,
    ) -> Flow:
        options = {"opt_in": opt_in, "connect": connect}
        return self.audited(
            Flow(self.path, self.memory, protocol, family, process=process, **options)
        )

    def scripted(self, family: Family, **options: Any) -> ScriptedFlow:
        """A TCP connection to a peer that the test plays, with the options of `ScriptedFlow`."""
        return self.audited(ScriptedFlow(self.path, self.memory, family, **options))

    def huge_pages(self, count: int) -> Buffer:
        """Map so many huge pages, untouched."""
        return self.keep(huge_pages(self.guest, self.memory, count))

    def worker(self) -> Worker:
        """Fork the agent. The worker keeps a copy of every socket that is open now."""
        return self.keep(self.guest.agent.fork())

    def audited(self, subject: AuditedT) -> AuditedT:
        """Have something audited after the test, and then disposed of."""
        self._audited.append(subject)
        self._deferred.callback(subject.dispose)
        return subject

    def keep(self, resource: contextlib.AbstractContextManager[ResourceT]) -> ResourceT:
        """Enter a context until the test and the audit of its flows are over."""
        return self._deferred.enter_context(resource)

    def defer(self, undo: Callable[..., object], *arguments: object) -> None:
        self._deferred.callback(undo, *arguments)

    def set_sysctl(self, namespace: Namespace, name: str, value: object) -> None:
        """Change a sysctl for this test."""
        self.defer(namespace.set_sysctl, name, namespace.sysctl(name))
        namespace.set_sysctl(name, value)

    def limit_option_memory(self, size: int) -> None:
        """Set net.core.optmem_max, which belongs to each namespace only from 6.8 on."""
        self.path.sender.enter()
        own = self.guest.exists("/proc/sys/net/core/optmem_max")
        shared = self.guest.initial_namespace
        self.set_sysctl(self.path.sender if own else shared, "net.core.optmem_max", size)

    def expect_locked(self, pages: int) -> None:
        """Check how many pages are charged to the agent's user, which no file shows."""
        just_enough = pages + _SMALLEST_CHARGE
        self.guest.patience.until(
            lambda: self._sends_under(just_enough - 1, just_enough) == [-errno.ENOBUFS, 1],
            lambda: f"{self._locked_pages()} pages of locked memory are charged, not {pages}",
        )

    def finish(self, *, audit: bool) -> None:
        """Undo everything. With `audit`, check that the kernel has done the same."""
        if self._finished:
            return
        self._finished = True
        try:
            with self._deferred:
                for subject in self._audited if audit else ():
                    subject.audit(self.check)
            if self._path:
                self._path.remove_holds(settle=audit)
            if audit:
                self._audit_path()
        except BaseException:
            audit = False
            raise
        finally:
            self.memory.release(audit=audit)
        if audit and self._audited:
            self.expect_locked(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.finish(audit=error_type is None)

    def _audit_path(self) -> None:
        path = self._path
        if path is None:
            return
        self.guest.patience.until(
            lambda: path.sender.sockets_in_use() <= self._sockets_before,
            "a closed socket is never freed",
        )
        for frame in path.wire.frames() if path.wire else ():
            check_unpoisoned(self.memory, frame.data, "the wire")

    def _locked_pages(self) -> int:
        """Search for the lowest limit that leaves room for a send."""
        low, high = (
            -_SMALLEST_CHARGE,
            LOCKED_MEMORY_LIMIT // self.guest.page_size - _SMALLEST_CHARGE,
        )
        while low < high:
            middle = (low + high) // 2
            fits = self._sends_under(middle + _SMALLEST_CHARGE) == [1]
            low, high = (low, middle) if fits else (middle + 1, high)
        return low

    def _sends_under(self, *limits: int) -> list[int]:
        """Try a one-byte send under each locked-memory limit, in pages. Each completes at once."""
        guest, results = self.guest, []
        with guest.initial_namespace.socket() as sock:
            address = inet_address("127.0.0.1", 9)
            sock.queue_option(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
            sock.queue_bind(address)
            for pages in limits:
                guest.limit_locked_memory(pages * guest.page_size)
                arguments = (sock.fd, b".", 1, MSG_ZEROCOPY, address, len(address))
                results.append(guest.agent.submit("sendto", *arguments))
            guest.limit_locked_memory(LOCKED_MEMORY_LIMIT)
        guest.agent.sync()
        return [result.status() for result in results]
