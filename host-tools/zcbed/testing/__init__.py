"""What a test file imports. Together with the fixtures, this is the public Python interface."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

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
from zcbed.net.nfqueue import NetfilterQueue
from zcbed.net.path import NetworkPath
from zcbed.net.topology import FAMILIES, PROTOCOLS, Family, Protocol
from zcbed.repro.testing import play_and_expect
from zcbed.zerocopy import abi
from zcbed.zerocopy.abi import MSG_ZEROCOPY, PLAIN
from zcbed.zerocopy.flood import flood
from zcbed.zerocopy.ledger import Completion, ids
from zcbed.zerocopy.scripted import MSS
from zcbed.zerocopy.trial import Trial
from zcbed.zerocopy.wrap import long_unread_range, skip_to_id

if TYPE_CHECKING:
    from zcbed.explore.search import Outcome

__all__ = [
    "MSG_ZEROCOPY",
    "MSS",
    "PLAIN",
    "Completion",
    "ControlMessage",
    "Device",
    "Epoll",
    "GuestError",
    "Injection",
    "Lane",
    "NetfilterQueue",
    "Out",
    "Pointer",
    "Socket",
    "Struct",
    "Tap",
    "Tcpdump",
    "Walk",
    "abi",
    "explore",
    "flood",
    "ids",
    "inet_address",
    "long_unread_range",
    "on",
    "parse_control",
    "play_and_expect",
    "skip_to_id",
]


def explore(
    path: NetworkPath, protocol: Protocol, family: Family, *, seed: int, walks: int
) -> "Outcome":
    """Take so many seeded random walks, as `zcbed explore` does."""
    from zcbed.explore.search import search  # Hypothesis is slow to import.

    new_trial = functools.partial(Trial, path.guest, path)
    return search(new_trial, protocol, family, seed=seed, walks=walks, shrink=False)


def on(
    *topologies: str,
    protocol: str | Sequence[str] = PROTOCOLS,
    family: str | Sequence[str] = FAMILIES,
) -> pytest.MarkDecorator:
    """Limit a test to these topologies (with none: all), protocols and families."""
    return pytest.mark.on(*topologies, protocol=protocol, family=family)
