"""sendfile and vmsplice, which share pages as MSG_ZEROCOPY does but promise less."""

import functools

import pytest

from zcbed.interfaces.splice import SPLICE_F_GIFT, sendfile, vmsplice
from zcbed.testing import ids, on

each_way = pytest.mark.parametrize(
    "splice",
    [sendfile, vmsplice, functools.partial(vmsplice, flags=SPLICE_F_GIFT)],
    ids=["sendfile", "vmsplice", "vmsplice-gift"],
)


@on("virtio", "virtio-no-csum", protocol="tcp", family="ipv4")
@each_way
def test_write_after_a_splice_reaches_the_wire(flow, splice):
    """Spliced pages stay shared, with or without SPLICE_F_GIFT, and the checksum stays right."""
    with flow.path.held():
        new = splice(flow, 1000).rewrite()
    assert flow.received() == new


@on("virtio", family="ipv6")
@each_way
def test_splice_is_never_notified(flow, splice):
    """Even with SO_ZEROCOPY a splice gives no notification, and uses no id."""
    buffer = splice(flow, 1000)
    assert flow.received() == buffer.data
    flow.wait_until_idle()
    assert flow.completed_so_far() == []
    flow.send(1000)
    assert ids(flow.completions()) == [0]


@on("loopback", protocol="tcp", family="ipv4")
@each_way
def test_an_empty_send_queue_does_not_free_spliced_pages(flow, splice):
    """After the ACK a local receiver still sees writes to spliced pages, unlike MSG_ZEROCOPY's."""
    spliced = splice(flow, 1000)
    flow.wait_until_idle()
    flagged = flow.buffer(1000)
    flow.send(flagged)
    flow.wait_until_idle()
    old = flagged.data
    flagged.rewrite()
    assert spliced.rewrite() + old == flow.received()
