"""A TCP connection whose peer is the test, which speaks through scapy on the wire."""

import errno
import select
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from zcbed.errors import KernelFailure, MissingFeature, ZcbedError
from zcbed.guest.arguments import Struct
from zcbed.guest.checks import Checks
from zcbed.guest.sockets import inet_address
from zcbed.net.addresses import ADDRESS_FAMILIES, HASTY_PEER, SCRIPTED_PEER, SENDER
from zcbed.net.path import NetworkPath
from zcbed.net.sock_diag import destroy_socket
from zcbed.net.topology import Family
from zcbed.net.wire import load_scapy, payload_of
from zcbed.zerocopy.abi import SIOCOUTQ, SIOCOUTQNSD, SO_SNDBUFFORCE
from zcbed.zerocopy.ledger import Completion, describe_ids, ids
from zcbed.zerocopy.memory import Memory
from zcbed.zerocopy.sender import Sender

MSS = 1000
OPEN_WINDOW = 1 << 22
_WINDOW_SCALE = 7
_PEER_PORT, _PEER_SEQUENCE = 80, 1000
_SOCKET_BUFFER = 512 << 20
_COMPARED_SIZE = 50_000
_FIONBIO, _TCP_CLOSE = 0x5421, 7


class Segment(NamedTuple):
    offset: int
    data: bytes


class ScriptedFlow(Sender):
    """Nothing is acknowledged until the test says so. Offsets count from the first data byte."""

    def __init__(
        self,
        path: NetworkPath,
        memory: Memory,
        family: Family,
        *,
        window: int = OPEN_WINDOW,
        mss: int = MSS,
        hasty: bool = False,
    ) -> None:
        """Unless `hasty`, no retransmission timer fires within a test."""
        if family not in path.families:
            raise MissingFeature("the kernel lacks CONFIG_IPV6")
        if path.wire is None or not path.readable_on_wire:
            raise ZcbedError(f"no peer can be scripted on the wire of {path.topology.name}")
        load_scapy()  # Now, while no timer runs.
        self.path = path
        self.family = family
        self.port = path.new_port()
        self.acknowledged = 0
        self._wire = path.wire
        self._window = window
        self._peer = (HASTY_PEER if hasty else SCRIPTED_PEER).address(family)
        self._own_sequence = _PEER_SEQUENCE + 1

        domain = ADDRESS_FAMILIES[family]
        super().__init__(path.guest, memory, path.sender.socket(domain, socket.SOCK_STREAM), domain)
        self.socket.queue_option(socket.SOL_SOCKET, SO_SNDBUFFORCE, _SOCKET_BUFFER)
        self.socket.queue_option(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The default varies between kernels, and some pace by the clock.
        self.socket.queue_option(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        self.socket.queue_bind(inet_address(SENDER.address(family), self.port))
        self._marker = path.sender.socket(domain)
        self._marker.queue_bind(inet_address(SENDER.address(family), self.port))
        self._connect(mss)

    def send_apart(self, sizes: Sequence[int]) -> None:
        """Make zerocopy sends that each have a packet and a tracker of their own."""
        for size in sizes:
            self.send(size)
            # A send that finds the one before it unsent shares its packet, and completes with it.
            self.guest.patience.until(
                lambda: not self._queue_size(SIOCOUTQNSD), "TCP does not send it all"
            )

    def segments(self) -> list[Segment]:
        """Every data segment that has left so far, retransmissions included."""
        self.path.barrier()
        return self._segments()

    def retransmission(self, offset: int) -> bytes:
        """Wait for a second segment that covers `offset`, and return its data from there."""

        def copies() -> list[bytes]:
            segments = self._segments()
            return [data[offset - at :] for at, data in segments if at <= offset < at + len(data)]

        self._wire.wait(lambda: len(copies()) > 1, f"byte {offset} was not retransmitted")
        return copies()[-1]

    def transmitted(self) -> int:
        """How many bytes TCP has handed down, whether or not they got past a hold."""
        return sum(map(len, self.sent)) - self._queue_size(SIOCOUTQNSD)

    def is_open(self) -> bool:
        return self.socket.option_bytes(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != _TCP_CLOSE

    def unacknowledged(self) -> int:
        return self._queue_size(SIOCOUTQ)

    def acknowledge(
        self, offset: int, *, sack: Sequence[tuple[int, int]] = (), window: int | None = None
    ) -> None:
        """Acknowledge the bytes before `offset`, and return once the kernel has heard it."""
        self._window = self._window if window is None else window
        if offset > self.acknowledged:
            data_end = min(offset, sum(map(len, self.sent)))  # The FIN is no data.
            self.guest.patience.until(
                lambda: self.transmitted() >= data_end, f"TCP does not send up to byte {offset}"
            )
        self.acknowledged = offset
        edges = tuple((self._start + edge) % 2**32 for block in sack for edge in block)
        self.guest.timeline.append(f"ACK {offset}{f', SACK {list(sack)}' if sack else ''}")
        self._tell("A", [("SAck", edges)] if sack else [])

    def acknowledge_up_to(self, offset: int) -> None:
        """Open the window, and acknowledge round after round until `offset`."""
        self.acknowledge(self.acknowledged, window=OPEN_WINDOW)
        while self.acknowledged < offset:
            self.guest.patience.until(
                lambda: self.transmitted() > self.acknowledged, "TCP sends no more"
            )
            self.acknowledge(min(self.transmitted(), offset))

    def acknowledge_each(self, steps: Sequence[tuple[int, int]]) -> None:
        """Send many ACKs, each an offset and a window, without waiting between them."""
        self.socket.process.sync()
        for offset, window in steps:
            self.acknowledged, self._window = offset, window
            self._inject(self._header("A", self._own_sequence, window >> _WINDOW_SCALE, []))
        self._tell("A")

    def finish(self) -> None:
        """Send the peer's FIN."""
        self.guest.timeline.append("FIN from the peer")
        self._tell("FA")
        self._own_sequence += 1

    def reset(self) -> None:
        self.guest.timeline.append("RST from the peer")
        self._tell("RA")

    def report_too_big(self, mtu: int) -> None:
        """Have a router say that the first unacknowledged segment exceeds `mtu`."""
        from scapy.layers.inet import ICMP, IP, TCP
        from scapy.layers.inet6 import ICMPv6PacketTooBig, IPv6

        ipv4, source = self.family == "ipv4", SENDER.address(self.family)
        error = ICMP(type=3, code=4, nexthopmtu=mtu) if ipv4 else ICMPv6PacketTooBig(mtu=mtu)
        sequence = (self._start + self.acknowledged) % 2**32
        quoted = (IP if ipv4 else IPv6)(src=source, dst=self._peer)
        self.guest.timeline.append(f"ICMP: the path's MTU is {mtu}")
        self._deliver(error / quoted / TCP(sport=self.port, dport=_PEER_PORT, seq=sequence))

    def destroy(self) -> None:
        """Abort the connection from outside, as `ss --kill` does."""
        destroy_socket(self.guest, self.path.sender, self.socket)

    def completed_so_far(self) -> list[Completion]:
        self.path.barrier()
        return self.read_completions()

    def expect_completed(self, *due: int) -> None:
        """Check that these ids complete now, if they have not yet, and that no other does."""
        found = (self.completions(*due) if due else []) + self.completed_so_far()
        if early := set(ids(found)) - set(due):
            raise KernelFailure(f"ids completed while TCP still needs them: {describe_ids(early)}")

    def audit(self, check: Checks) -> None:
        """Also check that whatever left, however often, is what was sent."""
        if not self.socket.closed and self.is_open() and self.unacknowledged():
            self.disconnect()
        super().audit(check)
        stream = b"".join(self.sent)
        if not self.memory.rewritten and len(stream) <= _COMPARED_SIZE:
            for offset, data in self._segments():
                if data != stream[offset : offset + len(data)]:
                    check.breach(f"the segment at byte {offset} is not what was sent")
                    break

    def dispose(self) -> None:
        if not self.socket.closed:
            self.socket.reset_on_close()
        self.socket.close()
        self._marker.close()

    def _connect(self, mss: int) -> None:
        process, address = self.socket.process, inet_address(self._peer, _PEER_PORT)
        process.post("ioctl", self.socket.fd, _FIONBIO, struct.pack("i", 1))
        connecting = process.submit("connect", self.socket.fd, address, len(address))
        if connecting.status() != -errno.EINPROGRESS:
            connecting.result()
        process.post("ioctl", self.socket.fd, _FIONBIO, struct.pack("i", 0))
        self._wire.wait(lambda: any(self._wire.segments("tcp", self.port)), "no SYN was sent")
        self._start: int = next(self._wire.segments("tcp", self.port)).seq + 1
        options = [("MSS", mss), ("SAckOK", b""), ("WScale", _WINDOW_SCALE)]
        self._inject(self._header("SA", _PEER_SEQUENCE, min(self._window, 0xFFFF), options))
        if self.socket.poll(select.POLLOUT, self.guest.patience.seconds) != select.POLLOUT:
            raise self.guest.patience.expired("the handshake did not complete")
        if self._window > 0xFFFF:
            self._tell("A")

    def _header(self, flags: str, sequence: int, window: int, options: Sequence[Any]) -> Any:
        from scapy.layers.inet import TCP

        header = TCP(sport=_PEER_PORT, dport=self.port, flags=flags, window=window, options=options)
        header.seq, header.ack = sequence, (self._start + self.acknowledged) % 2**32
        return header

    def _tell(self, flags: str, options: Sequence[Any] = ()) -> None:
        window = self._window >> _WINDOW_SCALE
        self._deliver(self._header(flags, self._own_sequence, window, options))

    def _deliver(self, transport: Any) -> None:
        """A datagram follows the packet through the same queue, to show when it is in."""
        from scapy.layers.inet import UDP

        self.socket.process.sync()
        self._inject(transport)
        self._inject(UDP(sport=_PEER_PORT, dport=self.port) / b".")
        self._marker.next_message()

    def _inject(self, transport: Any) -> None:
        from scapy.layers.inet import IP
        from scapy.layers.inet6 import IPv6

        network = IP if self.family == "ipv4" else IPv6
        source, target = self._peer, SENDER.address(self.family)
        link = load_scapy()(src=SCRIPTED_PEER.mac, dst=SENDER.mac)
        self._wire.inject(bytes(link / network(src=source, dst=target) / transport))

    def _segments(self) -> list[Segment]:
        return [
            Segment((segment.seq - self._start) % 2**32, data)
            for segment in self._wire.segments("tcp", self.port)
            if (data := payload_of(segment))
        ]

    def _queue_size(self, request: int) -> int:
        size = Struct("i", 0)
        self.socket.ioctl(request, size)
        return int(size.values[0])
