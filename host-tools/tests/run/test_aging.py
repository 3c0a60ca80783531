"""The host finds a socket's words by their values, and other memory may hold the same."""

from pathlib import Path

import pytest
from commands import outcomes, zcbed

LOOKALIKES = """
from zcbed.testing import long_unread_range, on, skip_to_id

FIRST = 2**32 + 12345


@on("virtio", protocol="udp", family="ipv4")
def test_neighbours_with_one_id(new_flow):
    # So many that some lie side by side in their slab.
    flows = [new_flow() for _ in range(16)]
    for flow in flows:
        skip_to_id(flow, FIRST)
        flow.send(100)
        flow.wait_until_idle()
    for flow in flows:
        with long_unread_range(flow, 2**32 - 1):
            flow.send(100)
            flow.wait_until_idle()
    for flow in flows:
        assert [each[:2] for each in flow.completions()] == [(FIRST,) * 2, (FIRST + 1,) * 2]
"""


@pytest.mark.slow
def test_a_neighbours_notification_is_not_taken_for_the_sockets_own():
    Path("test_mine.py").write_text(LOOKALIKES)
    zcbed("run", "--out", "out", "test_mine.py")
    assert list(outcomes("out").values()) == ["pass"]
