"""What a test file imports. Together with the fixtures, this is the public Python interface."""

from collections.abc import Sequence

import pytest

from zcbed.explore.walk import Walk
from zcbed.guest.process import GuestError
from zcbed.net.capture import Tcpdump
from zcbed.net.hold import Lane
from zcbed.net.topology import FAMILIES, PROTOCOLS
from zcbed.zerocopy.abi import MSG_ZEROCOPY, PLAIN
from zcbed.zerocopy.flood import flood
from zcbed.zerocopy.ledger import Completion, ids

__all__ = [
    "MSG_ZEROCOPY",
    "PLAIN",
    "Completion",
    "GuestError",
    "Lane",
    "Tcpdump",
    "Walk",
    "flood",
    "ids",
    "on",
]


def on(
    *topologies: str,
    protocol: str | Sequence[str] = PROTOCOLS,
    family: str | Sequence[str] = FAMILIES,
) -> pytest.MarkDecorator:
    """Limit a test to these topologies (with none: all), protocols and families."""
    return pytest.mark.on(*topologies, protocol=protocol, family=family)
