"""What two CPUs can do to a MSG_ZEROCOPY socket, and the ledger that judges any order of it."""

import select
import socket
import struct
from collections.abc import Callable
from typing import NamedTuple

from zcbed.guest.arguments import Out, Struct
from zcbed.guest.epoll import Epoll
from zcbed.guest.guest import LOCKED_MEMORY_LIMIT
from zcbed.guest.process import outcome_of
from zcbed.guest.sockets import ControlMessage, MemoryInfo, message_header
from zcbed.race.connection import SIZE, Connection, Payload
from zcbed.race.operation import Operation, Step
from zcbed.race.stage import SLOTS, Stage
from zcbed.zerocopy import abi
from zcbed.zerocopy.flood import NOTIFICATION
from zcbed.zerocopy.ledger import ERROR_CHANNELS, ExtendedError, Ledger, describe_ids
from zcbed.zerocopy.memlock import pages_charged_for
from zcbed.zerocopy.memory import POISON

_SO_EE_ORIGIN_TIMESTAMPING = 4
_ROOM = 32


class _Send(NamedTuple):
    status: Callable[[], int]
    payload: Payload
    zerocopy: bool
    outcomes: tuple[str, ...]


class _Read(NamedTuple):
    status: Callable[[], int]
    records: Out


class RacedSocket(Connection):
    """On a path that copies on delivery. Sends that race get their ids in any order."""

    def __init__(self, stage: Stage, *, beside: Connection | None = None) -> None:
        super().__init__(stage, beside=beside)
        self.socket.queue_option(socket.SOL_SOCKET, abi.SO_ZEROCOPY, 1)
        self._sends: list[_Send] = []
        self._reads: list[_Read] = []
        self._early_sends = 0
        """Those before the race. Each has the buffer of its id, which a reader overwrites."""
        self._timestamps = 0
        self._epolls: list[Epoll] = []
        self._room_for: int | None = None

    def send_now(self, size: int = SIZE, flags: int = 0) -> None:
        payload = self._payload(self._early_sends, size)
        self._early_sends += 1
        (step := self._sendto(payload, flags)).post(self.agent)
        self._sends.append(_Send(step.status, payload, True, ("ok",)))

    def send(self, flags: int = 0) -> Operation:
        return Operation("append" if flags & socket.MSG_MORE else "send", self._racing_send(flags))

    def corked_send(self) -> Operation:
        """Two sends that make one packet."""
        return Operation("corked_send", *map(self._racing_send, (socket.MSG_MORE, 0)))

    def scattered_send(self) -> Operation:
        """A send of more pieces than a packet has fragments."""
        piece, count = self._late_payload(), self.stage.guest.max_skb_frags + 1
        header = message_header([(piece.address, piece.size)] * count)
        step = Step("sendmsg", self.socket.fd, header, abi.MSG_ZEROCOPY | socket.MSG_DONTWAIT)
        whole = piece._replace(size=count * piece.size)
        self._sends.append(_Send(step.status, whole, True, ("ok",)))
        return Operation("scattered_send", step)

    def failed_send(self) -> Operation:
        unmapped = Payload(self.pool.address + len(self.pool), SIZE, 0)
        step = self._sendto(unmapped)
        self._sends.append(_Send(step.status, unmapped, True, ("EFAULT",)))
        return Operation("failed_send", step)

    def timestamp(self) -> Operation:
        """A plain send that puts another kind of entry into the error queue."""
        reporting = abi.SOF_TIMESTAMPING_OPT_TSONLY  # So the entry has no other control message.
        self.socket.queue_option(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, reporting)
        wish = struct.pack("I", abi.SOF_TIMESTAMPING_TX_SCHED)
        control = [ControlMessage(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, wish)]
        payload = self._late_payload()
        header = message_header([(payload.address, payload.size)], None, control)
        step = Step("sendmsg", self.socket.fd, header, socket.MSG_DONTWAIT)
        self._sends.append(_Send(step.status, payload, False, ("ok",)))
        self._timestamps += 1
        return Operation("timestamp", step)

    def timestamp_now(self) -> None:
        [step] = self.timestamp().steps
        step.post(self.agent)

    def read(self) -> Operation:
        """Empty the error queue, and overwrite each buffer that it reports free."""
        return Operation("read", self._reader())

    def poll(self, events: int) -> Operation:
        """Sleep in poll() and read one entry, until so many ids and timestamps are in."""
        return self._sleeper("poll", self._reader(events))

    def epoll(self, events: int) -> Operation:
        """The same with an edge-triggered epoll."""
        self._epolls.append(Epoll(self.socket, select.EPOLLET))
        return self._sleeper("epoll", self._reader(events, int(self._epolls[-1].fd)))

    def purge(self) -> Operation:
        """Turn IP_RECVERR off, which discards errors but not notifications."""
        level, name = ERROR_CHANNELS[self.stage.domain]
        return Operation("purge", Step("setsockopt", self.socket.fd, level, name, bytes(4), 4))

    def flood(self, count: int) -> Operation:
        """Send one buffer again and again, and read notifications in between."""
        payload, steps = self._late_payload(), []
        for number in range(count):
            steps.append(self._sendto(payload))
            self._sends.append(_Send(steps[-1].status, payload, True, ("ok",)))
            if number % 4 == 3:
                steps.append(self._reader())
        return Operation("flood", *steps)

    def leave_room_for(self, sends: int) -> None:
        """Limit locked memory to so many sends. Call this first, and park them."""
        guest = self.stage.guest
        guest.limit_locked_memory(sends * pages_charged_for(guest, SIZE) * guest.page_size)
        self._room_for = sends

    def _late_payload(self) -> Payload:
        late = len({send.payload for send in self._sends}) - self._early_sends
        return self._payload(SLOTS - 1 - late, SIZE)

    def _sendto(self, payload: Payload, flags: int = 0) -> Step:
        flags |= abi.MSG_ZEROCOPY | socket.MSG_DONTWAIT
        return Step("sendto", self.socket.fd, payload.address, payload.size, flags, None, 0)

    def _racing_send(self, flags: int) -> Step:
        payload = self._late_payload()
        step = self._sendto(payload, flags)
        self._sends.append(_Send(step.status, payload, True, ("ok",)))
        return step

    def _reader(self, awaited: int = 0, epoll: int = -1) -> Step:
        reader = Struct(
            "PIIiiIIII",
            *(self.pool.address, self.stage.guest.page_size, self._early_sends),
            *(int(self.socket.fd), epoll, awaited, int(self._sleep_seconds * 1000) + 1),
            *(_ROOM, POISON),
        )
        records = Out(_ROOM * NOTIFICATION.size)
        step = Step("read_errors", reader, records)
        self._reads.append(_Read(step.status, records))
        return step

    def _queue_idleness(self) -> Callable[[], MemoryInfo]:
        """Empty the error queue. The result says what the socket is then charged with."""
        self._reader().post(self.agent)
        return self.socket.queue_memory()

    def _audit(self) -> None:
        usable = not self.socket.closed
        if self._room_for:
            self.stage.guest.limit_locked_memory(LOCKED_MEMORY_LIMIT)
        if usable:
            # What completed too early is overwritten while it is parked.
            self._reader().post(self.agent)
        self._plugs.release_all()
        racing = len(self._sends)
        if usable and not self.lossy:
            self._racing_send(0).post(self.agent)  # Its id shows where the counter was left.
        memory = self._queue_idleness() if usable else None
        all_there = self._queue_receive(len(self._sends))
        while self._epolls:
            self._epolls.pop().close()

        ids = self._judge_sends(racing)
        self._judge_sleepers()
        self._judge_peer(all_there)
        if memory:
            self._judge_memory(memory())
            self._judge_entries(ids)

    def _judge_sends(self, racing: int) -> int:
        """Return how many ids were used."""
        excused = {"ENOBUFS"} if self._room_for else set()
        if self.lossy:
            excused |= {"EBADF", "EPIPE", "ECONNRESET"}
        ids = 0
        for send in self._sends:
            status = send.status()
            outcome = outcome_of(status)
            if outcome not in (*send.outcomes, *excused):
                self.check.breach(f"a send gave {outcome}, not {' or '.join(send.outcomes)}")
            elif 0 <= status != send.payload.size:
                self.check.breach(f"a send took {status} of {send.payload.size} bytes")
            if status > 0:
                self.due[send.payload.byte] += status
                ids += send.zerocopy
        fitted = sum(send.status() > 0 for send in self._sends[:racing])
        if self._room_for and fitted != self._room_for:
            self.check.breach(f"{fitted} sends fitted under a limit for {self._room_for}")
        return ids

    def _judge_memory(self, memory: MemoryInfo) -> None:
        latest = [memory]

        def charges() -> str:
            names = ("optmem", "wmem_alloc", "wmem_queued", "rmem_alloc")
            charged = [(name, getattr(latest[-1], name)) for name in names]
            return ", ".join(f"{name} {size}" for name, size in charged if size)

        def idle() -> bool:
            latest.append(self._queue_idleness()())
            return not charges()

        with self.check:
            if charges():
                self.stage.guest.patience.until(
                    idle, lambda: f"an idle socket stays charged with {charges()}"
                )
            latest[-1].check_reserve()

    def _judge_entries(self, ids: int) -> None:
        """Once no option memory is charged, no notification is still to come."""
        ledger, timestamps, uncopied = Ledger(self.stage.domain), 0, list[int]()
        for _ in range(ids):
            ledger.issue()
        for status, records in self._reads:
            size = status() * NOTIFICATION.size
            for entry in map(ControlMessage._make, NOTIFICATION.iter_unpack(records.data[:size])):
                if ExtendedError.of(entry).origin == _SO_EE_ORIGIN_TIMESTAMPING:
                    timestamps += 1
                    continue
                with self.check:
                    if not (completion := ledger.complete(entry)).copied and not self.lossy:
                        uncopied.append(completion.first)
        if timestamps != self._timestamps:
            self.check.breach(f"{timestamps} timestamps were queued, not {self._timestamps}")
        if lost := ledger.owed():
            self.check.breach(f"no notification for ids {describe_ids(lost)}")
        if uncopied:
            self.check.breach(f"id {describe_ids(uncopied)} was copied, but reported as zerocopy")
