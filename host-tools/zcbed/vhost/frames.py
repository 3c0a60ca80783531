"""What a test posts to a ring."""

import enum
import struct
from dataclasses import dataclass
from typing import Literal

from zcbed.net.wire import load_scapy
from zcbed.vhost.routes import BEYOND, LOCAL_ADDRESSES, SENDER_ADDRESSES, WIRE, Route
from zcbed.zerocopy.memory import pattern

ETHERTYPE = 0x88B5
"""Reserved for experiments, so that nothing in the kernel looks into such a frame."""
ETHERNET_HEADER, TCP_HEADERS = 14, 54
UDP_PORT = 9000
GOODCOPY_LEN = 128
"""How much tun and tap copy of a frame whose `hdr_len` is 0."""

_NEEDS_CSUM, _GSO_TCPV4 = 1, 1
_SOURCE_PREFIX = b"\x02\x5a"


@dataclass(frozen=True)
class Header:
    """struct virtio_net_hdr."""

    hdr_len: int = 0
    checksum: tuple[int, int] | None = None
    """`csum_start` and `csum_offset`, if the device is to fill in a checksum."""
    gso_type: int = 0
    gso_size: int = 0

    def pack(self, size: int) -> bytes:
        flags, position = (_NEEDS_CSUM, self.checksum) if self.checksum else (0, (0, 0))
        fields = (flags, self.gso_type, self.hdr_len, self.gso_size, *position)
        return struct.pack("<BB4H", *fields).ljust(size, b"\0")


def tcp_offload(mss: int = 0) -> Header:
    """The header that a Linux guest gives a TCP packet: with `mss`, one for TSO."""
    return Header(TCP_HEADERS, (34, 16), _GSO_TCPV4 if mss else 0, mss)


class Flaw(enum.Enum):
    """A mistake in a frame's descriptors."""

    UNMAPPED = "a descriptor points at memory that the owner has unmapped"
    OUTSIDE = "a descriptor points outside the memory table"
    WRITABLE = "a descriptor is for the device to write"
    EMPTY = "the chain has no bytes"
    LOOP = "the chain never ends"
    STRAY_LINK = "the chain leaves the descriptor table"


@dataclass(frozen=True)
class Frame:
    size: int = 1400
    """Without the virtio header."""
    to: Route = WIRE
    header: Header = Header()
    protocol: Literal["raw", "udp4", "udp6", "tcp4", "routed"] = "raw"
    sequence: int = 0
    """For TCP."""
    cuts: tuple[int, ...] = ()
    """Where in the frame further descriptors begin. A cut at 0 sets the virtio header apart."""
    indirect: bool = False
    aligned_at: int | None = None
    """The byte of the frame that is the first of a page."""
    flaw: Flaw | None = None
    lost: bool = False
    """Whether the kernel has to drop it."""

    @property
    def stops_ring(self) -> bool:
        """Whether vhost has to report an error rather than return the descriptor."""
        return self.flaw not in (None, Flaw.UNMAPPED)

    def content(self, serial: int) -> bytes:
        """The Ethernet frame. Its source address names it, except in TCP, which GRO must match."""
        number = 0 if self.protocol == "tcp4" else serial
        addresses = self.to.mac + _SOURCE_PREFIX + number.to_bytes(4, "big")
        if self.protocol == "raw":
            start = addresses + ETHERTYPE.to_bytes(2, "big")
            return (start + pattern(self.size, serial))[: self.size]
        return addresses + self._ip_packet(serial)

    def _ip_packet(self, serial: int) -> bytes:
        load_scapy()
        from scapy.layers.inet import IP, TCP, UDP
        from scapy.layers.inet6 import IPv6

        version = 6 if self.protocol == "udp6" else 4
        target = BEYOND if self.protocol == "routed" else LOCAL_ADDRESSES[version]
        ends = {"src": SENDER_ADDRESSES[version], "dst": target}
        headers = IPv6(**ends) if version == 6 else IP(**ends, flags="DF")
        ports = {"sport": UDP_PORT, "dport": UDP_PORT}
        if self.protocol == "tcp4":
            headers /= TCP(**ports, seq=self.sequence, flags="A")
        else:
            headers /= UDP(**ports)
        payload = pattern(self.size - ETHERNET_HEADER - len(headers), serial)
        return (b"\x86\xdd" if version == 6 else b"\x08\x00") + bytes(headers / payload)


def fragments(count: int, each: int = 100, start: int = GOODCOPY_LEN) -> tuple[int, ...]:
    """The cuts that leave `count` descriptors after the first `start` bytes."""
    return tuple(range(start, start + count * each, each))


def serial_of(frame: bytes) -> int | None:
    return int.from_bytes(frame[8:12], "big") if frame[6:8] == _SOURCE_PREFIX else None
