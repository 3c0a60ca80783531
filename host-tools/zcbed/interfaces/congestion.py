"""A socket that makes its sends wait."""

import contextlib
import socket
from collections.abc import Iterator

from zcbed.errors import KernelFailure
from zcbed.zerocopy.flow import Flow

_MOST_SENDS = 32


@contextlib.contextmanager
def corked(flow: Flow) -> Iterator[None]:
    flow.cork(True)
    try:
        yield
    finally:
        flow.cork(False)


@contextlib.contextmanager
def congested(flow: Flow, *, full: bool) -> Iterator[None]:
    """Hold the packets behind the smallest send buffer. With `full`, plain sends use that up."""
    flow.socket.queue_option(socket.SOL_SOCKET, socket.SO_SNDBUF, 0)
    with flow.path.held():
        # Without MSG_EOR, TCP could still append to its last packet.
        outcomes = (flow.try_send(1400, socket.MSG_EOR) for _ in range(_MOST_SENDS))
        if full and "EAGAIN" not in outcomes:
            raise KernelFailure("the smallest send buffer does not fill up")
        yield
