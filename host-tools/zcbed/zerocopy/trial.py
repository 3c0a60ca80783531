"""All that one test makes in a guest, and the audit that follows every test."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any, Self, TypeVar
from typing import Protocol as Interface

from zcbed.errors import ZcbedError
from zcbed.guest.checks import Checks
from zcbed.guest.guest import LOCKED_MEMORY_LIMIT, Guest
from zcbed.guest.namespace import Namespace
from zcbed.guest.process import Worker
from zcbed.guest.sockets import Socket
from zcbed.net.path import NetworkPath
from zcbed.net.topology import Family, Protocol
from zcbed.zerocopy.flow import Flow, check_unpoisoned
from zcbed.zerocopy.huge import huge_pages
from zcbed.zerocopy.memlock import locked_pages, pages_charged_for
from zcbed.zerocopy.memory import Buffer, Memory
from zcbed.zerocopy.scripted import ScriptedFlow
from zcbed.zerocopy.sender import Sender


class Audited(Interface):
    def audit(self, check: Checks) -> None:
        """Record each thing that the kernel still owes. The test may have been cut short."""

    def dispose(self) -> None:
        """Free what the guest holds, whatever state the test left it in."""


AuditedT = TypeVar("AuditedT", bound=Audited)
ResourceT = TypeVar("ResourceT")


class Trial:
    def __init__(
        self, guest: Guest, path: NetworkPath | None = None, check: Checks | None = None
    ) -> None:
        self.guest = guest
        self._path = path
        self.check = check or Checks()
        self.undone = True
        """False if something could not be undone, which leaves the guest unfit for more tests."""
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

    def flow(self, protocol: Protocol, family: Family, **options: Any) -> Flow:
        """With the options of `Flow`."""
        return self.audited(Flow(self.path, self.memory, protocol, family, **options))

    def scripted(self, family: Family, **options: Any) -> ScriptedFlow:
        """A TCP connection to a peer that the test plays, with the options of `ScriptedFlow`."""
        return self.audited(ScriptedFlow(self.path, self.memory, family, **options))

    def sender(self, sock: Socket, *, opt_in: bool = True) -> Sender:
        """Take over a socket that the test has made, and give it a ledger."""
        domain = sock.option(socket.SOL_SOCKET, socket.SO_DOMAIN)
        return self.audited(Sender(self.guest, self.memory, sock, domain, opt_in))

    def huge_pages(self, count: int) -> Buffer:
        """Map so many huge pages, untouched."""
        return self.keep(huge_pages(self.guest, self.memory, count))

    def worker(self) -> Worker:
        """Fork the agent. The worker keeps a copy of every socket that is open now."""
        return self.keep(self.guest.agent.fork())

    def audited(self, subject: AuditedT) -> AuditedT:
        """Have something audited after the test, and then disposed of."""
        self._audited.append(subject)
        self.defer(subject.dispose)
        return subject

    def keep(self, resource: contextlib.AbstractContextManager[ResourceT]) -> ResourceT:
        """Enter a context until the test and the audit of its flows are over."""
        entered = resource.__enter__()
        self.defer(resource.__exit__, None, None, None)
        return entered

    def defer(self, undo: Callable[..., object], *arguments: object) -> None:
        self._deferred.callback(self._undo, undo, *arguments)

    def set_sysctl(self, namespace: Namespace, name: str, value: object) -> None:
        """Change a sysctl for this test."""
        self.defer(namespace.set_sysctl, name, namespace.sysctl(name))
        namespace.set_sysctl(name, value)

    def set_mtu(self, size: int) -> None:
        """Change the MTU of the sender's device for this test."""
        mtu = f"{self.path.device.sysfs}/mtu"
        self.defer(self.guest.write, mtu, self.guest.read(mtu))
        self.guest.write(mtu, str(size))

    def limit_option_memory(self, size: int) -> None:
        """Set net.core.optmem_max, which belongs to each namespace only from 6.8 on."""
        self.path.sender.enter()
        own = self.guest.exists("/proc/sys/net/core/optmem_max")
        shared = self.guest.initial_namespace
        self.set_sysctl(self.path.sender if own else shared, "net.core.optmem_max", size)

    def expect_locked(self, pages: int, *, or_up_to: int = 0) -> None:
        """Check how many pages are charged to the agent's user, which no file shows."""
        found = [pages]

        def as_expected() -> bool:
            found.append(locked_pages(self.guest, guess=found[-1]))
            return pages <= found[-1] <= max(pages, or_up_to)

        self.guest.patience.until(
            as_expected, lambda: f"{found[-1]} pages of locked memory are charged, not {pages}"
        )

    def finish(self, *, audit: bool = True) -> None:
        """Undo everything. With `audit`, record wherever the kernel has not done the same."""
        if self._finished:
            return
        self._finished = self.guest.patience.auditing = True
        check, path = self.check, self._path
        try:
            with self._deferred:
                if path:
                    self._undo(path.release_holds)
                for subject in self._audited if audit else ():
                    with check:
                        subject.audit(check)
            if path:
                self._undo(lambda: path.remove_holds(settle=audit))
            if path and audit:
                self._audit_path(path)
            with check:
                self.memory.release(check if audit else None)
            if audit and self._audited:
                sizes = (sum(map(len, send)) for send in self.memory.lost_sends)
                with check:
                    self.expect_locked(
                        0, or_up_to=sum(pages_charged_for(self.guest, size) for size in sizes)
                    )
        finally:
            self.guest.patience.auditing = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            self.finish(audit=error_type is None)
        finally:
            self.guest.patience.end_test(failed=bool(error_type or self.check.failures))
        if error_type is None:
            self.check.raise_first()

    def _undo(self, undo: Callable[..., object], *arguments: object) -> None:
        undone, self.undone = self.undone, False
        with self.check:
            undo(*arguments)
            self.undone = undone

    def _audit_path(self, path: NetworkPath) -> None:
        most = self._sockets_before + len(self.memory.lost_sends)
        with self.check:
            self.guest.patience.until(
                lambda: path.sender.sockets_in_use() <= most, "a closed socket is never freed"
            )
        with self.check:
            for frame in path.wire.frames() if path.wire else ():
                check_unpoisoned(self.memory, frame.data, "the wire")
