"""Zerocopy sends through io_uring."""

import errno
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from zcbed.errors import KernelFailure
from zcbed.guest.arguments import timespec
from zcbed.guest.checks import Checks
from zcbed.guest.guest import Guest
from zcbed.guest.process import Worker
from zcbed.guest.sockets import ControlMessage, Socket
from zcbed.interfaces.uring_ledger import Request, UringLedger
from zcbed.interfaces.uring_queues import Queues, Sqe
from zcbed.interfaces.uring_sends import (
    FIXED_BUF,
    OPERATIONS,
    REPORT_USAGE,
    Operation,
    require_operation,
    require_zerocopy_sends,
    send_sqe,
)
from zcbed.interfaces.vsock import VsockFlow
from zcbed.zerocopy.memlock import acting_as, locked_pages
from zcbed.zerocopy.memory import Buffer
from zcbed.zerocopy.sender import Payload, Sender
from zcbed.zerocopy.trial import Trial

_KEPT = "a closed ring is never freed"
_ASYNC_CANCEL, _LINK_TIMEOUT, _SEND = 14, 15, 26

# The kernel frees a ring some jiffies after its close, and then interrupts the owner's system
# call. Waiting for that would double the time of a test, so a ring in good order is used again.
_idle: weakref.WeakKeyDictionary[Guest, tuple[Queues, int, int]] = weakref.WeakKeyDictionary()


class Ring:
    """A ring of the agent or of a worker, charged to a user of its own."""

    IO_LINK, ASYNC, CQE_SKIP_SUCCESS = 0x4, 0x10, 0x40
    POLL_FIRST, FIXED_BUF = 0x1, FIXED_BUF
    DEFER_TASKRUN = 1 << 12 | 1 << 13
    """With SINGLE_ISSUER, which it needs."""

    def __init__(
        self,
        trial: Trial,
        worker: Worker | None = None,
        setup_flags: int = 0,
        *,
        compat: bool = False,
    ) -> None:
        """Only a worker's ring takes `setup_flags`, or with `compat` is that of a 32-bit task."""
        self._trial = trial
        self._guest = guest = trial.guest
        require_zerocopy_sends(guest)
        self._worker = worker
        # From 6.14 the queues themselves count as the user's locked memory.
        if worker:
            self.queues = Queues(worker, setup_flags, compat=compat)
            self._uid, self._own = worker.call("getuid"), 0
        elif guest in _idle:
            self.queues, self._uid, self._own = _idle.pop(guest)
        else:
            self._uid = guest.new_uid()
            with acting_as(guest, self._uid):
                self.queues = Queues(guest.agent)
            self._own = locked_pages(guest, self._uid)
        self.ledger = UringLedger()
        self._senders: dict[Request, tuple[Sender, bytes]] = {}
        self._registered: list[Buffer] = []
        self._closed = self._in_order = False
        trial.audited(self)

    def prepare(
        self,
        target: Sender | Socket,
        payload: Payload,
        operation: Operation = "send",
        msg_flags: int = 0,
        *,
        address: bytes | None = None,
        control: Sequence[ControlMessage] = (),
        **fields: int,
    ) -> Request:
        """Queue a send without submitting it. `fields` overrule those of the SQE."""
        require_operation(self._guest, operation)
        buffers = self._buffers(payload)
        sock = target.socket if isinstance(target, Sender) else target
        sqe = send_sqe(self.queues, sock, buffers, operation, address, control)
        form = sqe.ioprio & ~REPORT_USAGE
        sqe = sqe._replace(**{"msg_flags": msg_flags, **fields})
        sqe = sqe._replace(ioprio=sqe.ioprio | form)
        if form & FIXED_BUF and "buf_index" not in fields:
            sqe = sqe._replace(buf_index=self._index_of(buffers[0]))
        request = self.ledger.issue(operation, buffers, bool(sqe.ioprio & REPORT_USAGE), sqe.addr3)
        if isinstance(target, Sender):
            self._senders[request] = target, b"".join(buffer.data for buffer in buffers)
        return self._push(request, sqe)

    def send(self, *arguments: Any, **options: Any) -> Request:
        """`prepare` and submit a send. Unless it has to wait, its result is in on return."""
        request = self.prepare(*arguments, **options)
        self.submit()
        return request

    def send_in_each_way(self, target: Sender | Socket, size: int, **fields: Any) -> list[Request]:
        """Submit one send of new bytes for each of the OPERATIONS."""
        requests = [self.prepare(target, size, operation, **fields) for operation in OPERATIONS]
        self.submit()
        return requests

    def prepare_plain(self, sock: Socket, buffer: Buffer, msg_flags: int = 0) -> Request:
        """Queue a send that copies."""
        sqe = Sqe(_SEND, fd=int(sock.fd), addr=buffer.address, len=len(buffer), msg_flags=msg_flags)
        return self._push(self.ledger.issue("plain"), sqe)

    def prepare_other(self, opcode: int = 0, **fields: int) -> Request:
        """Queue a request that is no send, by default a NOP."""
        return self._push(self.ledger.issue(f"opcode {opcode}"), Sqe(opcode, **fields))

    def cancel(self, request: Request) -> None:
        sqe = Sqe(_ASYNC_CANCEL, addr=request.user_data)
        cancellation = self._push(self.ledger.issue("cancel"), sqe)
        # What blocks in io-wq is only signalled, and its cancellation does not count as a success.
        if self.results(cancellation, request)[0] and request.result != "EINTR":
            raise KernelFailure(f"cancelling {request} failed with {cancellation.result}")

    def timeout(self, seconds: float) -> Request:
        """Queue a limit to the wait of the previous request, which must have IO_LINK."""
        sqe = Sqe(_LINK_TIMEOUT, addr=self.queues.place(timespec(seconds)), len=1)
        return self._push(self.ledger.issue("timeout"), sqe)

    def register(self, buffer: Buffer, tag: Request | None = None) -> int:
        """Register a buffer, and return its index. `tag` gets a result when it is released."""
        index = len(self._registered)
        self._registered.append(buffer)
        self.queues.set_buffer(index, buffer.address, len(buffer), tag.user_data if tag else 0)
        return index

    def submit(self, seconds: float = 0) -> None:
        """Submit what is prepared, wait up to `seconds` for a CQE, and judge all that are in."""
        if not self._worker:
            # An io-wq thread would keep the namespace in which it started alive.
            self._guest.initial_namespace.enter()
        entered = self.queues.queue_enter(bool(seconds), seconds)
        for cqe in self.queues.take_completions():
            with self._trial.check:
                self._enter(self.ledger.read(cqe))
        if entered.status() != -errno.ETIME:
            entered.result()

    def results(self, *requests: Request) -> list[int | str | None]:
        """Wait for the first CQE of each request."""
        self._wait(requests, lambda request: request.result is not None)
        return [request.result for request in requests]

    def finish(self, *requests: Request) -> list[Request]:
        """Wait for every CQE of the requests, by default of all, and return them."""
        awaited = list(requests or self.ledger.requests.values())
        self._wait(awaited, lambda request: request.finished)
        return awaited

    def sleep_for(self, count: int) -> Callable[[], bool]:
        """Put the worker to sleep until `count` CQEs are in. The result waits for it to wake."""
        assert self._worker, "the agent must stay awake"
        patience, state = self._guest.patience, f"/proc/{self._worker.pid}/syscall"
        sleep = self.queues.queue_enter(count, patience.hang_seconds / 2)
        number = str(self._worker.channel.call_numbers["io_uring_enter"])
        patience.until(
            lambda: self._guest.read(state).split()[0] == number, "io_uring_enter does not wait"
        )
        return lambda: self._guest.agent.channel.arrived(sleep.tag, patience.seconds)

    def notified_so_far(self) -> list[Request]:
        """All notified requests, in order, once all that is not held has had its effect."""
        self._trial.path.barrier()
        self.submit()
        return list(self.ledger.notified)

    def locked_pages(self, guess: int = 0) -> int:
        """What sends and registered buffers hold of the user's limit. This lifts the limit."""
        return locked_pages(self._guest, self._uid, self._own + guess) - self._own

    def allow_locked_pages(self, pages: int) -> None:
        size = (self._own + pages) * self._guest.page_size
        self._guest.limit_locked_memory(size, self._worker)

    def close(self) -> None:
        """Close the ring. What it was still owed is nobody's to read."""
        self._closed, self._own = True, 0
        self.queues.close()
        self._guest.timeline.append("close the ring")

    def audit(self, check: Checks) -> None:
        """Check that every CQE comes, and that the user ends up charged with nothing."""
        patience = self._guest.patience
        if self._worker and not self._worker.alive:
            return
        if not self._closed:
            self._collect_all(check)
        elif not (self._lost() or self.queues.gone(patience.allowance(_KEPT))):
            self._trial.undone = False
            raise patience.expired(_KEPT)
        if lost := self._lost():
            # The kernel cannot free such a ring, and warns of that during some later test.
            self._trial.undone = False
            self._trial.memory.lost_sends += [request.buffers for request in lost]
        elif not self._worker:
            patience.until(
                lambda: not self.locked_pages(),
                lambda: f"the ring's user stays charged with {self.locked_pages()} pages",
            )
            self._in_order = not (self._closed or check.failures)

    def dispose(self) -> None:
        if self._worker or self.queues.process.channel.lost:
            return
        if self._in_order and self._guest not in _idle:
            _idle[self._guest] = self.queues, self._uid, self._own
        elif not self._closed:
            self.close()
            self.queues.gone(0 if self._lost() else self._guest.patience.seconds)

    def _collect_all(self, check: Checks) -> None:
        for request in self.ledger.unfinished():
            if isinstance(target := self._senders.get(request, (None,))[0], VsockFlow):
                target.receiver.close()  # It keeps what it has not read.
            elif not request.buffers:  # Before 6.13 a tag comes only when its slot is emptied.
                for index in range(len(self._registered)):
                    self.queues.set_buffer(index, 0, 0)
        with check:
            self.finish()
        if self.queues.has_buffers and not self._lost():
            self.queues.unregister_buffers().finish()
        self.submit()

    def _lost(self) -> list[Request]:
        return [request for request in self.ledger.unfinished() if request.written_off]

    def _push(self, request: Request, sqe: Sqe) -> Request:
        self.queues.push(sqe._replace(user_data=request.user_data))
        size = f" {sum(map(len, request.buffers))} bytes" if request.buffers else ""
        self._guest.timeline.append(f"submit {request}{size}")
        return request

    def _enter(self, request: Request) -> None:
        if request.notified:
            event = "notified, copied" if request.copied else "notified"
        else:
            event = f"{request.result}, F_MORE" if request.more else f"{request.result}"
            if request in self._senders and isinstance(request.result, int):
                sender, data = self._senders[request]
                sender.sent.append(data[: request.result])
        self._guest.timeline.append(f"{request}: {event}")

    def _wait(self, requests: Sequence[Request], done: Callable[[Request], bool]) -> None:
        def owed() -> list[Request]:
            return [request for request in requests if not (done(request) or request.written_off)]

        def all_in() -> bool:
            if owed():
                # A short wait, so that a missing wake-up fails its own test and no other.
                self.submit(0.05)
            return not owed()

        def failure() -> str:
            first = owed()[0]
            return f"no {'result' if first.result is None else 'notification'} for {first}"

        try:
            self._guest.patience.until(all_in, failure)
        finally:
            for request in owed():
                request.written_off = True

    def _buffers(self, payload: Payload) -> Sequence[Buffer]:
        if isinstance(payload, bytes | int):
            return [self._trial.memory.buffer(payload, process=self._worker)]
        buffers = [payload] if isinstance(payload, Buffer) else payload
        for buffer in buffers:
            buffer.restore()
        return buffers

    def _index_of(self, buffer: Buffer) -> int:
        for index, registered in enumerate(self._registered):
            if registered.overlaps(buffer):
                return index
        return self.register(buffer)
