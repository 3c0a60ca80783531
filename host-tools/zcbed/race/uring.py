"""What two CPUs can do to the zerocopy sends of one io_uring."""

import errno
import socket

from zcbed.interfaces import uring, uring_sends
from zcbed.interfaces.uring_ledger import Request, UringLedger
from zcbed.interfaces.uring_queues import Queues, waiting_arguments
from zcbed.race.connection import SIZE, Connection, Payload
from zcbed.race.operation import Operation, Step
from zcbed.race.stage import Stage
from zcbed.zerocopy.memlock import locked_pages


class SharedRing:
    """An io_uring that can serve all turns of a test, charged to the same user as its sockets."""

    def __init__(
        self, stage: Stage, operation: uring_sends.Operation = "send", *, deferred: bool = False
    ) -> None:
        """A ring that is `deferred` may be entered only by the operation that is not held."""
        guest = stage.guest
        uring_sends.require_zerocopy_sends(guest)
        self.stage = stage
        self.operation = operation
        self.queues = Queues(guest.agent, uring.Ring.DEFER_TASKRUN if deferred else 0)
        self.closed = False
        self._locked_without = stage.locked_at_rest
        stage.trial.defer(self._dispose)
        if operation == "fixed":
            pool = stage.endpoints[0].pool
            self.queues.set_buffer(0, pool.address, len(pool))
        stage.locked_at_rest = locked_pages(guest)

    def close(self) -> Operation:
        """The next turn needs a new ring."""
        self.closed = True
        return Operation("close_ring", Step("close", self.queues.unmap()))

    def await_end(self) -> None:
        self.stage.locked_at_rest = self._locked_without
        patience = self.stage.guest.patience
        if not self.queues.gone(patience.seconds):
            raise patience.expired("a closed ring is never freed")

    def _dispose(self) -> None:
        if not self.closed:
            # A thread that has entered a ring keeps it busy for a while when it is closed.
            self.stage.cpus.dispose()
            self.queues.close()
            self.await_end()


class RacedRing(Connection):
    """Sends through a shared ring, on a new connection. Set up completions before sends."""

    def __init__(self, ring: SharedRing, *, owner_cpu: int = 0) -> None:
        """The thread on `owner_cpu` submits what is sent before the race, and so completes it."""
        super().__init__(ring.stage)
        self._ring = ring
        self._queues = ring.queues
        self._owner_cpu = owner_cpu
        self._ledger = UringLedger()
        self._payloads: dict[Request, Payload] = {}

    def send_now(self, size: int = SIZE, flags: int = 0) -> None:
        step = self._submission(size, flags)
        if self._owner_cpu:
            self.stage.cpus.run(Operation("submit", step), Operation("nothing"))
        else:
            step.post(self.agent)

    def send(self, flags: int = 0) -> Operation:
        return Operation("submit", self._submission(SIZE, flags))

    def wait(self) -> Operation:
        """Sleep until every send so far has its result and its notification."""
        ring, _ = self._queues.publish()
        wait = waiting_arguments(2 * len(self._payloads), self._sleep_seconds)
        return self._sleeper("wait", Step("io_uring_enter", ring, 0, *wait))

    def _submission(self, size: int, flags: int) -> Step:
        payload, operation = self._payload(len(self._payloads), size), self._ring.operation
        buffer = self.pool[payload.address - self.pool.address :][:size]
        request = self._ledger.issue(operation, [buffer], reports=True)
        self._payloads[request] = payload
        sqe = uring_sends.send_sqe(self._queues, self.socket, [buffer], operation)
        flags |= socket.MSG_DONTWAIT
        self._queues.push(sqe._replace(msg_flags=flags, user_data=request.user_data))
        return Step("io_uring_enter", *self._queues.publish(), 0, 0, None, 0)

    def _audit(self) -> None:
        if self._ring.closed:
            self._plugs.release_all()
            self.due.update({payload.byte: payload.size for payload in self._payloads.values()})
            self._judge_peer(self._queue_receive(len(self._payloads)))
            self._ring.await_end()
            return
        self._reap(0)  # What completed too early is overwritten while it is parked.
        self._plugs.release_all()
        if self._stream and not self.socket.closed:
            self.socket.queue_option(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Uncorks.
        self._judge_sleepers()
        ledger = self._ledger

        def owed() -> list[Request]:
            return [request for request in ledger.unfinished() if not request.written_off]

        with self.check:
            self.stage.guest.patience.until(
                lambda: not (owed() and self._reap(0.05) and owed()),
                lambda: f"{owed()[0]} has no {'notification' if owed()[0].more else 'result'}",
            )
        for request, payload in self._payloads.items():
            if request.result == payload.size:
                self.due[payload.byte] += payload.size
            elif request.result is not None and not self.lossy:
                self.check.breach(f"{request} of {payload.size} bytes gave {request.result}")
            if request.notified and not request.copied and not self.lossy:
                self.check.breach(f"{request} was copied, but reported as zerocopy")
        self._judge_peer(self._queue_receive(len(self._payloads)))

    def _reap(self, seconds: float) -> bool:
        entered = self._queues.queue_enter(bool(seconds), seconds)
        for cqe in self._queues.take_completions():
            with self.check:
                self._ledger.read(cqe)
        if entered.status() != -errno.ETIME:
            entered.result()
        return True
