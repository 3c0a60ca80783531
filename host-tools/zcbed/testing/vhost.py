"""What a test of vhost-net imports. See docs/vhost.md."""

import pytest

from zcbed.vhost import links, routes
from zcbed.vhost.backends import UNLIMITED, TapMode, open_macvtap
from zcbed.vhost.device import Ioctl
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
from zcbed.vhost.host import ZEROCOPY_ON

__all__ = [
    "ETHERTYPE",
    "GOODCOPY_LEN",
    "TCP_HEADERS",
    "UNLIMITED",
    "Flaw",
    "Frame",
    "Header",
    "Ioctl",
    "TapMode",
    "fragments",
    "links",
    "on_and_off",
    "only",
    "open_macvtap",
    "routes",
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
