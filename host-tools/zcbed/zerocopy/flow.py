"""A connected pair of sockets across a path."""

import contextlib
import select
import socket
from collections.abc import Iterator

from zcbed.errors import KernelFailure, MissingFeature, ZcbedError
from zcbed.guest.checks import Checks
from zcbed.guest.process import GuestError, Process
from zcbed.guest.sockets import inet_address
from zcbed.net.addresses import ADDRESS_FAMILIES
from zcbed.net.hold import Lane
from zcbed.net.path import NetworkPath
from zcbed.net.topology import Expectation, Family, Protocol, Segments
from zcbed.net.wire import payload_of
from zcbed.zerocopy.abi import PLAIN, SO_RCVBUFFORCE, SO_SNDBUFFORCE, UDP_SEGMENT
from zcbed.zerocopy.ledger import Completion
from zcbed.zerocopy.memory import POISON, Buffer, Memory
from zcbed.zerocopy.sender import Sender

SEGMENT_SIZE = 1000
"""A payload that fits into one frame on every path."""

_SOCKET_BUFFER = 8 << 20
_READ_SIZE = 1 << 20


class Flow(Sender):
    """Sends from the path's sender to its peer. The peer has room for all that a test sends."""

    def __init__(
        self,
        path: NetworkPath,
        memory: Memory,
        protocol: Protocol,
        family: Family,
        *,
        opt_in: bool = True,
        connect: bool = True,
        process: Process | None = None,
    ) -> None:
        if family not in path.families:
            raise MissingFeature("the kernel lacks CONFIG_IPV6")
        self.path = path
        self.protocol = protocol
        self.family = family
        self.port = path.new_port()
        self.peer_port = path.new_port()
        self.own_address = inet_address(path.sender_station.address(family), self.port)
        self.peer_address = inet_address(path.peer_station.address(family), self.peer_port)
        self.arrived: list[bytes] = []
        """What the peer has read so far: for UDP, one entry for each datagram."""
        self._reported = 0

        domain = ADDRESS_FAMILIES[family]
        kind = socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM
        self.listener = self.receiver = path.peer.socket(domain, kind)
        self.receiver.queue_option(socket.SOL_SOCKET, SO_RCVBUFFORCE, _SOCKET_BUFFER)
        self.receiver.queue_bind(self.peer_address)
        if protocol == "tcp":
            self.listener.queue_deadline()
            self.listener.queue_listen()
        if process:
            path.guest.agent.sync()

        sock = path.sender.socket(domain, kind, process=process)
        super().__init__(path.guest, memory, sock, domain, opt_in)
        sock.queue_option(socket.SOL_SOCKET, SO_SNDBUFFORCE, _SOCKET_BUFFER)
        sock.queue_bind(self.own_address)
        if protocol == "tcp":
            sock.queue_option(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.queue_deadline()
        if connect:
            self.connect()
        sock.process.sync()

    def connect(self) -> None:
        self.socket.queue_connect(self.peer_address).result()
        if self.protocol == "tcp":
            self.accept()

    def accept(self) -> None:
        if self.receiver is not self.listener:
            self.receiver.close()
        self.receiver = self.listener.queue_accept()
        # On loopback the ACKs leave through the sender's device, and must pass its holds.
        self.receiver.queue_option(socket.SOL_SOCKET, socket.SO_PRIORITY, Lane.BYPASS)
        self.receiver.queue_option(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def expected(self, segments: Segments = "one") -> Expectation:
        """What the topology says about such a send."""
        kernel = self.guest.kernel
        return self.path.topology.expectation(kernel, self.protocol, self.family, segments)

    def segment_size(self) -> int:
        if self.protocol == "tcp":
            return self.socket.option(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
        return SEGMENT_SIZE

    def copied_head(self) -> int:
        """How many bytes at the start of a zerocopy send are copied all the same."""
        if self.protocol == "tcp" or self.guest.kernel.version >= (6, 0):
            return 0
        # Before 6.0 the append copied the first MAX_HEADER bytes, headers included.
        has = self.guest.has
        link = 128 if has("HYPERV_NET") or (has("WLAN") and has("MAC80211_MESH")) else None
        link = link or (96 if has("WLAN") or has("AX25") else 32)
        tunnels = any(map(has, ("NET_IPIP", "NET_IPGRE", "IPV6_SIT", "IPV6_TUNNEL")))
        return link + (48 if tunnels else 0) - (28 if self.family == "ipv4" else 48)

    def shaped_buffer(self, segments: Segments, count: int = 8, offset: int = 0) -> Buffer:
        """A buffer that leaves as one segment, or as one GSO packet of `count` full ones."""
        if self.protocol == "udp":
            size = SEGMENT_SIZE if segments == "many" else 0
            self.socket.queue_option(socket.IPPROTO_UDP, UDP_SEGMENT, size)
        return self.buffer(
            SEGMENT_SIZE if segments == "one" else count * self.segment_size(), offset
        )

    def use_lane(self, lane: Lane) -> None:
        """Choose which hold, if any, the packets meet that leave from now on."""
        self.socket.set_option(socket.SOL_SOCKET, socket.SO_PRIORITY, lane)

    def queue_unmerged(self, count: int) -> None:
        """Leave `count` notifications unread, by swapping datagrams in pairs: 1, 0, 3, 2..."""
        for _ in range(count // 2):
            with self.path.held():
                for lane in (Lane.FIRST, Lane.BYPASS):
                    self.use_lane(lane)
                    self.send(SEGMENT_SIZE)
            self.wait_until_idle()

    @contextlib.contextmanager
    def device_held(self) -> Iterator[None]:
        """Keep what is sent in the NIC's ring. This sends two plain bytes of its own first."""
        device = self.path.nic_device
        for queue in range(self.path.nic.model.queues if self.path.nic else 0):
            limit = f"{device.sysfs}/queues/tx-{queue}/byte_queue_limits/limit_min"
            if self.guest.exists(limit):
                self.guest.write(limit, "max")
        # The new limit takes effect at the queue's next completion.
        self.send(b".", PLAIN)
        self.wait_until_idle()
        with self.path.device_stalled():
            # QEMU copies the frame that it fails to write, and touches none behind it.
            self.send(b".", PLAIN)
            yield

    def settle(self) -> None:
        """Wait until the notifications of all sends are queued, and read none."""
        self.wait_until_idle()
        self.path.barrier()

    def completed_so_far(self) -> list[Completion]:
        """Return the unread notifications, once all that is not held has had its effect."""
        self.path.barrier()
        return self.read_completions()

    def received(self, size: int | None = None) -> bytes:
        """Return the peer's next `size` bytes, by default all that were sent and not returned."""
        end = sum(map(len, self.sent)) if size is None else self._reported + size

        def missing() -> int:
            return end - sum(map(len, self.arrived))

        def complete() -> bool:
            self._read_arrivals(0.05 if missing() > 0 else 0)
            return missing() <= 0

        self.guest.patience.until(complete, lambda: f"{missing()} bytes did not reach the peer")
        return self._report(None if size is None else end)

    def received_so_far(self) -> bytes:
        """Return what the peer has got and was not returned, once nothing unheld is under way."""
        self.path.barrier()
        self._read_arrivals(0)
        return self._report(None)

    def on_wire(self) -> bytes:
        """All of the flow's payload as scapy reads it on the wire; for TCP, as first sent."""
        if self.path.wire is None or self.path.topology.file.encrypted:
            raise ZcbedError(f"no payload can be read on the wire of {self.path.topology.name}")
        wire, size = self.path.wire, sum(map(len, self.sent))

        def payload() -> bytes:
            stream, start = b"", 0
            for segment in wire.segments(self.protocol, self.port):
                if self.protocol == "udp":
                    stream += payload_of(segment)
                elif segment.flags.S:
                    start = segment.seq + 1
                elif (offset := (segment.seq - start) % 2**32) <= len(stream):
                    stream += payload_of(segment)[len(stream) - offset :]
            return stream

        wire.wait(lambda: len(payload()) >= size, "sent data did not reach the wire")
        return payload()

    def audit(self, check: Checks) -> None:
        """Also check that nothing written after a completion got out."""
        usable = not self.socket.closed and getattr(self.socket.process, "alive", True)
        if check.failures and usable:
            with contextlib.suppress(GuestError):
                self.cork(False)  # The test may have ended before it could.
        super().audit(check)
        if not self.receiver.closed and (self.protocol, self.receiver) != ("tcp", self.listener):
            with check, contextlib.suppress(GuestError):  # The test may have reset the connection.
                self._read_arrivals(0)

    def dispose(self) -> None:
        for sock in (self.socket, self.receiver, self.listener):
            if getattr(sock.process, "alive", True):
                sock.close()

    def _nudge(self) -> None:
        self.path.nudge()

    def _report(self, end: int | None) -> bytes:
        data = b"".join(self.arrived)[self._reported : end]
        self._reported += len(data)
        self.guest.timeline.append(f"the peer has {len(data)} more bytes")
        return data

    def _read_arrivals(self, seconds: float) -> None:
        if seconds:
            self.receiver.queue_wait(select.POLLIN, seconds)
        count = 2
        while True:
            reads = [self.receiver.queue_receive(_READ_SIZE) for _ in range(count)]
            messages = [read.get() for read in reads]
            data = [m.data for m in messages if m and (m.data or self.protocol == "udp")]
            self.arrived += data
            check_unpoisoned(self.memory, b"\0".join(data), "the peer")
            if messages[-1] is None or (self.protocol == "tcp" and not messages[-1].data):
                return
            count = 16


def check_unpoisoned(memory: Memory, data: bytes, where: str) -> None:
    if memory.poison_is_unique and bytes([POISON]) * 8 in data:
        raise KernelFailure(f"bytes written after their completion reached {where}")
