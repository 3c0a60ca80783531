"""The operations of an exploration, and what must be true after any sequence of them."""

import contextlib
import itertools
import socket
import struct

from zcbed.errors import KernelFailure
from zcbed.guest.sockets import ControlMessage
from zcbed.net.capture import Tap
from zcbed.net.hold import Hold
from zcbed.net.topology import Family, Protocol
from zcbed.zerocopy.abi import MSG_ZEROCOPY, PLAIN, UDP_SEGMENT
from zcbed.zerocopy.flow import SEGMENT_SIZE
from zcbed.zerocopy.ledger import describe_ids, ids
from zcbed.zerocopy.memory import Buffer
from zcbed.zerocopy.trial import Trial

_CORKED_DATAGRAM_LIMIT = 30_000


class Walk:
    """Each operation is valid at any time, so that any part of a sequence can be cut."""

    def __init__(self, trial: Trial, protocol: Protocol, family: Family) -> None:
        self._trial = trial
        self._cell = protocol, family
        self._hold: Hold | None = None
        self._held: set[int] = set()
        self._corked_bytes = 0
        self._capture = trial.keep(contextlib.ExitStack())
        self._open()

    def send(self, size: int, offset: int = 0, pieces: int = 1, flagged: bool = True) -> None:
        flow, control = self._flow, []
        segmented = flow.protocol == "udp" and not self._corked and size > SEGMENT_SIZE
        if segmented and flow.expected("many").result != "refused":
            cut = struct.pack("H", SEGMENT_SIZE)
            control = [ControlMessage(socket.IPPROTO_UDP, UDP_SEGMENT, cut)]
        elif flow.protocol == "udp":
            size = min(size, 3 * SEGMENT_SIZE)
        if self._corked and self._corked_bytes + size > _CORKED_DATAGRAM_LIMIT:
            self.cork(False)
        buffer, id_ = flow.buffer(size, offset), flow.ledger.next_id
        edges = [size * piece // pieces for piece in range(pieces + 1)]
        parts = [buffer[start:end] for start, end in itertools.pairwise(edges)]
        flow.send(parts, MSG_ZEROCOPY if flagged else PLAIN, control=control)
        self._corked_bytes += size if self._corked else 0
        self._contents.append([buffer.data])
        if id_ in flow.ledger.pending:
            self._shared[id_] = buffer, self._contents[-1]
            if self._hold and not flow.expected().completes_early and not flow.expected().copied:
                self._held.add(id_)

    def send_unreadable(self) -> None:
        """Make a send that faults on its first byte."""
        buffer = self._flow.buffer(100)
        buffer.protect(0)
        if (outcome := self._flow.try_send(buffer)) != "EFAULT":
            raise KernelFailure(f"a send from unreadable memory gave {outcome}, not EFAULT")
        if self._flow.protocol == "udp" and self._corked:
            self._lose_packets()

    def hold(self) -> None:
        if not self._hold:
            self._flow.path.barrier()
            self._hold = self._flow.path.held()

    def release(self) -> None:
        if self._hold:
            self._hold.release()
        self._hold, self._held = None, set()

    def drop(self) -> None:
        """Drop what is held."""
        if self._hold:
            self._hold.drop()
            self._lose_packets()
        self.release()

    def rewrite(self) -> None:
        """Overwrite the buffer of the newest pending send."""
        if pending := self._flow.ledger.pending:
            buffer, contents = self._shared[max(pending)]
            self._flow.path.barrier()
            contents.append(buffer.rewrite())
            # A copy may follow a checksum of the old bytes.
            self._lossy |= not self._hold

    def cork(self, on: bool) -> None:
        self._flow.cork(on)
        self._corked, self._corked_bytes = on, self._corked_bytes if on else 0

    def opt_in(self, on: bool) -> None:
        self._flow.opt_in(on)

    def capture(self, on: bool) -> None:
        """Open or close a packet socket that nobody reads."""
        self._capture.close()
        if on:
            self._capture.enter_context(Tap(self._flow.guest, self._flow.path.device))

    def read(self) -> None:
        """Empty the error queue. The ledger poisons each buffer that is reported."""
        if early := self._held & set(ids(self._flow.completed_so_far())):
            raise KernelFailure(f"ids completed during a hold: {describe_ids(early)}")

    def close(self) -> None:
        """Abort the socket with whatever it has in flight, and go on with a new one."""
        self._flow.socket.reset_on_close()
        self._flow.close()
        self.release()
        self._open()

    def finish(self) -> None:
        """Let all go, and compare what arrived. The trial's audit checks the rest."""
        flow = self._flow
        self.read()
        self.cork(False)
        self.release()
        if self._lossy:
            flow.disconnect()  # TCP would send lost data again only after its timeout.
        else:
            self._compare(flow.received())
        flow.completions()

    def _open(self) -> None:
        self._flow = self._trial.flow(*self._cell)
        self._contents: list[list[bytes]] = []
        """For each send, all that its buffer held while the kernel was free to read it."""
        self._shared: dict[int, tuple[Buffer, list[bytes]]] = {}
        self._held = set()
        self._corked, self._corked_bytes, self._lossy = False, 0, False

    def _lose_packets(self) -> None:
        self._lossy, self._held = True, set()

    def _compare(self, received: bytes) -> None:
        for number, contents in enumerate(self._contents):
            got, received = received[: len(contents[0])], received[len(contents[0]) :]
            columns = zip(got, *contents, strict=True)
            if got not in contents and any(byte not in allowed for byte, *allowed in columns):
                raise KernelFailure(f"send {number} arrived with bytes that its buffer never held")
        if received:
            raise KernelFailure(f"{len(received)} bytes more arrived than were sent")
