"""Every way to send, on one socket and into one packet."""

import contextlib
import socket
from collections.abc import Iterator

from zcbed.errors import KernelFailure
from zcbed.interfaces.splice import sendfile, vmsplice
from zcbed.interfaces.uring import OPERATIONS, Ring
from zcbed.zerocopy.abi import MSG_ZEROCOPY, PLAIN, UDP_CORK
from zcbed.zerocopy.flow import Flow
from zcbed.zerocopy.memory import Buffer

WAYS = ("plain", "zerocopy", "sendfile", "vmsplice", *OPERATIONS)


@contextlib.contextmanager
def corked(flow: Flow) -> Iterator[None]:
    tcp = flow.protocol == "tcp"
    option = (socket.IPPROTO_TCP, socket.TCP_CORK) if tcp else (socket.IPPROTO_UDP, UDP_CORK)
    flow.socket.queue_option(*option, 1)
    yield
    flow.socket.queue_option(*option, 0)


def send_by(way: str, flow: Flow, size: int, ring: Ring | None = None) -> Buffer:
    """Send `size` new bytes in one of the WAYS, and return their buffer."""
    if way in ("sendfile", "vmsplice"):
        return (sendfile if way == "sendfile" else vmsplice)(flow, size)
    buffer = flow.buffer(size)
    if way in OPERATIONS:
        assert ring, f"{way} needs a ring"
        request = ring.send(flow, buffer, way)
        if ring.results(request) != [size]:
            raise KernelFailure(f"{request} of {size} bytes gave {request.result}")
    else:
        flow.send(buffer, {"plain": PLAIN, "zerocopy": MSG_ZEROCOPY}[way])
    return buffer


def send_and_rewrite(ways: list[str], flow: Flow, ring: Ring | None = None) -> bytes:
    """Cork one small send in each way, overwrite them all, and return what TCP owes the peer."""
    with corked(flow):
        buffers = [send_by(way, flow, 100, ring) for way in ways]
    expected = b""
    for way, buffer in zip(ways, buffers, strict=True):
        old = buffer.data
        buffer.write(flow.memory.generate(len(buffer)))
        expected += old if way == "plain" else buffer.data
    return expected
