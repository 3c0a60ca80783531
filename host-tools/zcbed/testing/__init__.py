"""What a test file imports. Together with the fixtures, this is the public Python interface."""

from collections.abc import Sequence

import pytest

from zcbed.explore.walk import Walk
from zcbed.guest.arguments import Out, Pointer, Struct
from zcbed.guest.epoll import Epoll
from zcbed.guest.injection import Injection
from zcbed.guest.process import GuestError
from zcbed.guest.sockets import ControlMessage, Socket, inet_address, parse_control
from zcbed.net.capture import Tap, Tcpdump
from zcbed.net.device import Device
from zcbed.net.hold import Lane
from zcbed.net.topology import FAMILIES, PROTOCOLS
from zcbed.zerocopy import abi
from zcbed.zerocopy.abi import MSG_ZEROCOPY, PLAIN
from zcbed.zerocopy.flood import flood
from zcbed.zerocopy.ledger import Completion, ids

__all__ = [
    "MSG_ZEROCOPY",
    "PLAIN",
    "Completion",
    "ControlMessage",
    "Device",
    "Epoll",
    "GuestError",
    "Injection",
    "Lane",
    "Out",
    "Pointer",
    "Socket",
    "Struct",
    "Tap",
    "Tcpdump",
    "Walk",
    "abi",
    "flood",
    "ids",
    "inet_address",
    "on",
    "parse_control",
]


def on(
    *topologies: str,
    protocol: str | Sequence[str] = PROTOCOLS,
    family: str | Sequence[str] = FAMILIES,
) -> pytest.MarkDecorator:
    """Limit a test to these topologies (with none: all), protocols and families."""
    return pytest.mark.on(*topologies, protocol=protocol, family=family)
