"""Ids where 32 bits end, and where they turn negative in the kernel's atomic_t.

The ledger counts on past 2**32, and takes the kernel's ids modulo that.
"""

import socket

import pytest

from zcbed.testing import MSG_ZEROCOPY, Completion, ids, long_unread_range, on, skip_to_id

pytestmark = on("virtio", family="ipv4")

WRAP = 2**32
edges = pytest.mark.parametrize(
    "edge", [pytest.param(WRAP, id="wrap"), pytest.param(2**31, id="sign", marks=pytest.mark.slow)]
)


def send_together(flow, count):
    """Make sends that share a tracker, and leave its notification unread."""
    flow.cork(True)
    flow.send_each([100] * count)
    flow.cork(False)
    flow.wait_until_idle()


def ranges(flow):
    return [completion[:2] for completion in flow.completions()]


@pytest.mark.slow
@on("virtio")
@edges
def test_ids_go_on_after_the_wrap(flow, edge):
    """The id after 2**32 - 1 is 0, and each is reported like any other."""
    skip_to_id(flow, edge - 2)
    for id_ in range(edge - 2, edge + 2):
        flow.send(1000)
        assert flow.completions() == [Completion(id_, id_, copied=False)]
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="udp", family="ipv4")
@edges
@pytest.mark.parametrize(
    "counts", [(2, 1, 2), (1, 3, 1), pytest.param((3, 2), marks=pytest.mark.slow)], ids=str
)
def test_ranges_merge_across_the_wrap(flow, edge, counts):
    """A range that ends at the wrap or crosses it merges with the ones around it."""
    skip_to_id(flow, edge - 2)
    for count in counts:
        send_together(flow, count)
    assert ranges(flow) == [(edge - 2, edge + 2)]


@on("virtio", protocol="udp", family="ipv4")
@edges
def test_unordered_ids_stay_apart_at_the_wrap(flow, edge):
    """The last id does not continue id 0."""
    skip_to_id(flow, edge - 1)
    flow.queue_unmerged(4)
    assert ranges(flow) == [(edge + step, edge + step) for step in (0, -1, 2, 1)]


@edges
def test_tracker_spans_the_wrap(flow, edge):
    """Sends into one packet share a tracker across the wrap, and complete together."""
    skip_to_id(flow, edge - 2)
    flow.send(100, MSG_ZEROCOPY | socket.MSG_MORE)
    one = flow.socket.memory().optmem
    flow.send_each([100] * 3, MSG_ZEROCOPY | socket.MSG_MORE)
    assert flow.socket.memory().optmem == one
    with flow.path.held():
        flow.send(100)
        assert flow.completed_so_far() == []
    assert ranges(flow) == [(edge - 2, edge + 2)]
    assert flow.received() == b"".join(flow.sent)


@edges
def test_failed_send_gives_its_id_back_over_the_wrap(flow, edge):
    """A send that fails, alone or in a packet, steps the counter back from 0 and to 0."""
    skip_to_id(flow, edge - 1)
    unreadable = flow.buffer(100)
    unreadable.protect(0)
    for _ in range(2):
        assert flow.try_send(unreadable) == "EFAULT"
        flow.send(100, MSG_ZEROCOPY | socket.MSG_MORE)
        assert flow.try_send(unreadable) == "EFAULT"
        flow.cork(False)
        flow.wait_until_idle()
    flow.send(100)
    assert ids(flow.completions()) == [edge - 1, edge, edge + 1]


@on("virtio", protocol="udp", family="ipv4")
@pytest.mark.parametrize(
    ("unread", "more"),
    [
        (WRAP - 3, 2),
        (WRAP - 3, 3),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in ((2**16, 1), (2**31, 1), (WRAP - 2, 1), (WRAP - 1, 1), (WRAP - 1, 3))
        ),
    ],
)
def test_range_never_covers_every_id(flow, unread, more):
    """An unread range grows to 2**32 - 1 ids and no further, or its length would read as 0."""
    first = WRAP + 0x5A5A_5A5A
    skip_to_id(flow, first)
    send_together(flow, 1)
    with long_unread_range(flow, unread):
        send_together(flow, more)
    apart = [(first, first), (first + 1, first + more)]
    assert ranges(flow) == ([(first, first + more)] if unread + more < WRAP else apart)
