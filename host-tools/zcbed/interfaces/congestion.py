"""A socket that makes its sends wait."""

import contextlib
import socket
from collections.abc import Iterator

from zcbed.errors import KernelFailure
from zcbed.zerocopy.flow import Flow

_MOST_SENDS = 32


@contextlib.contextmanager
def little_room(flow: Flow) -> Iterator[None]:
    """Hold the packets, behind the smallest send buffer: TCP takes one packet and no more."""
    flow.socket.queue_option(socket.SOL_SOCKET, socket.SO_SNDBUF, 0)
    with flow.path.held():
        yield


@contextlib.contextmanager
def no_room(flow: Flow) -> Iterator[None]:
    """As `little_room`, and plain sends use that up first."""
    with little_room(flow):
        # Without MSG_EOR, TCP could still append to its last packet.
        outcomes = (flow.try_send(1400, socket.MSG_EOR) for _ in range(_MOST_SENDS))
        if "EAGAIN" not in outcomes:
            raise KernelFailure("the smallest send buffer does not fill up")
        yield
