"""Find the bytes of one send among the frames that crossed the wire."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from zcbed.audit.conditions import PROBE_PORTS
from zcbed.audit.events import Observation, Send
from zcbed.net.addresses import SENDER
from zcbed.net.wire import Frame, load_scapy, payload_of

_SEQUENCE_SPACE = 1 << 32
_HEADERS = 160
_SYN = 0x2


class _Piece(NamedTuple):
    port: int
    offset: int
    data: bytes


def bytes_on_wire(frames: Sequence[Frame], seen: Observation, send: Send, span: range) -> bytes:
    """Those at `span` in the send's buffer. Empty if they cannot be told from others."""
    # Parsing is slow, so leave out what cannot be of this flow.
    mark = send.port.to_bytes(2) if send.protocol == "TCP" and send.port else b""
    pieces: Iterable[_Piece] = _pieces(f.data for f in frames if mark in f.data[:_HEADERS])
    pieces = (piece for piece in pieces if send.port in (0, piece.port))
    start = send.stream_end - send.taken
    if send.stream_end < 0:
        # Its place follows from the sends before it, if no other bytes were on the wire.
        sizes = {
            id(each): each.taken if isinstance(each, Send) else each.size
            for each in seen.departures
            if each.socket == send.socket
        }
        pieces = list(pieces)
        end = max((piece.offset + len(piece.data) for piece in pieces), default=0)
        if end != sum(sizes.values()) or len({piece.port for piece in pieces}) != 1:
            return b""
        start = sum(sizes[key] for key in itertools.takewhile(id(send).__ne__, sizes))
    found = b""
    for piece in pieces:
        at = start + span.start + len(found) - piece.offset
        if at >= 0:
            found += piece.data[at : at + len(span) - len(found)]
        if len(found) == len(span):
            break
    return found


def _pieces(frames: Iterable[bytes]) -> Iterator[_Piece]:
    """The sender's payloads. A UDP socket's datagrams count as one stream."""
    ether = load_scapy()
    first_sequence: dict[int, int] = {}
    sizes: dict[int, int] = {}
    port = None
    for packet in map(ether, frames):
        layers = list(packet.iterpayloads())
        networks = [layer for layer in layers if layer.name in ("IP", "IPv6")]
        if not networks or networks[-1].src not in (SENDER.ipv4, SENDER.ipv6):
            continue
        inner = list(networks[-1].iterpayloads())
        carrier = next(filter(_carries_data, inner), None)
        if carrier is None:
            continue
        port = carrier.sport if carrier.name in ("TCP", "UDP") else port
        data = payload_of(carrier)
        if carrier.name == "TCP":
            if carrier.flags & _SYN:
                first_sequence[carrier.sport] = carrier.seq + 1
            if data and carrier.sport in first_sequence:
                offset = carrier.seq + bool(carrier.flags & _SYN) - first_sequence[carrier.sport]
                yield _Piece(carrier.sport, offset % _SEQUENCE_SPACE, data)
        elif port is not None and port not in PROBE_PORTS:
            yield _Piece(port, sizes.get(port, 0), data)
            sizes[port] = sizes.get(port, 0) + len(data)


def _carries_data(layer: Any) -> bool:
    if layer.name == "IP":
        return bool(layer.frag)
    return layer.name in ("TCP", "UDP") or ("Fragment" in layer.name and bool(layer.offset))
