"""All that one test makes in a guest, and the audit that follows every test."""

import contextlib
import errno
import socket
from collections.abc import Callable
from typing import Protocol as Interface
from typing import Self, TypeVar

from zcbed.errors import KernelFailure, ZcbedError
from zcbed.guest.guest import LOCKED_MEMORY_LIMIT, Guest
from zcbed.guest.namespace import Namespace
from zcbed.guest.process import Process, Worker
from zcbed.guest.sockets import inet_address
from zcbed.net.path import Path
from zcbed.net.topology import Family, Protocol
from zcbed.zerocopy.abi import MSG_ZEROCOPY, SO_ZEROCOPY
from zcbed.zerocopy.flow import Flow, check_unpoisoned
from zcbed.zerocopy.memory import Memory


class Audited(Interface):
    def audit(self) -> None:
        """Fail if the kernel still owes something."""

    def dispose(self) -> None:
        """Free what the guest holds, whatever state the test left it in."""


AuditedT = TypeVar("AuditedT", bound=Audited)
ResourceT = TypeVar("ResourceT")


class Trial:
    def __init__(self, guest: Guest, path: Path | None = None) -> None:
        self.guest = guest
        self._path = path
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
    def path(self) -> Path:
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

    def finish(self, *, audit: bool) -> None:
        """Undo everything. With `audit`, check that the kernel has done the same."""
        if self._finished:
            return
        self._finished = True
        try:
            with self._deferred:
                for subject in self._audited if audit else ():
                    subject.audit()
            if self._path:
                self._path.remove_holds()
            if audit:
                self._audit_path()
        except BaseException:
            audit = False
            raise
        finally:
            self.memory.release(audit=audit)
        if audit and self._audited:
            self.guest.patience.until(self._nothing_pinned, "locked memory stays charged")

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

    def _nothing_pinned(self) -> bool:
        """The count cannot be read, but only at zero does it leave room for the smallest send."""
        guest, results = self.guest, []
        with guest.initial_namespace.socket() as sock:
            address = inet_address("127.0.0.1", 9)
            sock.queue_option(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
            sock.queue_bind(address)
            for pages in (0, 2):
                guest.limit_locked_memory(pages * guest.page_size)
                arguments = (sock.fd, b".", 1, MSG_ZEROCOPY, address, len(address))
                results.append(guest.agent.submit("sendto", *arguments))
            guest.limit_locked_memory(LOCKED_MEMORY_LIMIT)
        guest.agent.sync()
        without_room, with_room = (result.status() for result in results)
        if without_room != -errno.ENOBUFS:
            raise KernelFailure("a zerocopy send is not refused under a locked-memory limit of 0")
        return with_room == 1
