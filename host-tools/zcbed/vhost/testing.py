"""What a vhost test imports."""

import pytest

from zcbed.vhost import links
from zcbed.vhost.backends import UNLIMITED, TapMode
from zcbed.vhost.bench import ZEROCOPY_ON
from zcbed.vhost.frames import (
    ETHERTYPE,
    GOODCOPY_LEN,
    TCP_HEADERS,
    Flaw,
    Frame,
    Header,
    fragments,
    tcp_offload,
)

__all__ = [
    "ETHERTYPE",
    "GOODCOPY_LEN",
    "TCP_HEADERS",
    "UNLIMITED",
    "Flaw",
    "Frame",
    "Header",
    "TapMode",
    "fragments",
    "links",
    "on_and_off",
    "only",
    "tcp_offload",
    "zerocopy_on",
]

zerocopy_on = pytest.mark.boot(ZEROCOPY_ON)
on_and_off = pytest.mark.parametrize(
    "zerocopy", [pytest.param(True, id="on", marks=zerocopy_on), pytest.param(False, id="off")]
)


def only(backend: str) -> pytest.MarkDecorator:
    """Limit a test to `tap` or to `macvtap`."""
    return pytest.mark.parametrize("backend_kind", [backend])
