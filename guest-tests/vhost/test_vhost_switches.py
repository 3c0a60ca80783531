"""Frames that Open vSwitch or the bridge's netfilter queue forward, or show to user space."""

import pytest

from zcbed.testing import NetfilterQueue
from zcbed.testing.vhost import (
    GOODCOPY_LEN,
    TCP_HEADERS,
    Frame,
    fragments,
    only,
    routes,
    tcp_offload,
    zerocopy_on,
)

pytestmark = zerocopy_on
slow = pytest.mark.slow
each_backend = pytest.mark.parametrize("backend_kind", ["tap", pytest.param("macvtap", marks=slow)])


@pytest.fixture
def switch(vhost):
    return vhost.network.switch


def new_queue(vhost, *, content, gso=True):
    return NetfilterQueue(vhost.guest, vhost.network.namespace, gso=gso, content=content)


@each_backend
def test_switch_stays_shared(vhost, ring, switch):
    """Open vSwitch passes the guest's pages on."""
    switch.act("output")
    with vhost.hold():
        sent = ring.send(Frame(9000, routes.SWITCH, cuts=fragments(3, 700)))
        ring.rewrite()
        assert ring.outstanding() == sent
    assert vhost.copied_bytes() == [GOODCOPY_LEN]


@slow
def test_frame_that_the_switch_drops_is_no_error(vhost, ring, switch):
    """A frame whose flow has no action is returned once, as if sent."""
    switch.act()
    ring.send(Frame(to=routes.SWITCH, lost=True))
    assert ring.outstanding() == []
    assert not vhost.backs_off(ring)


@each_backend
@pytest.mark.parametrize("action", ["miss", pytest.param("upcall", marks=slow)])
def test_upcall_copies(vhost, ring, switch, action):
    """An unread upcall is a copy, so an idle daemon cannot stall the ring."""
    switch.act(action)
    with switch.listen() as upcalls:
        [sent] = ring.send(Frame(9000, routes.SWITCH, cuts=fragments(3, 700), lost=True))
        assert ring.outstanding() == []
        assert upcalls.read() == sent.data
    assert vhost.backs_off(ring)


@slow
def test_upcall_of_an_offloaded_frame_copies(vhost, ring, switch):
    """The segments that the daemon gets of a TSO frame are copies."""
    switch.act("miss")
    with switch.listen() as upcalls:
        [sent] = ring.send(
            Frame(TCP_HEADERS + 3000, routes.SWITCH, tcp_offload(1000), "tcp4", lost=True)
        )
        assert ring.outstanding() == []
        assert b"".join(upcalls.read()[TCP_HEADERS:] for _ in range(3)) == sent.data[TCP_HEADERS:]
    assert vhost.backs_off(ring)


@slow
@pytest.mark.parametrize("action", ["miss", "upcall"])
def test_frame_that_goes_on_after_a_failed_upcall_is_a_copy(vhost, ring, switch, action):
    """An upcall that nobody takes returns the descriptor only with the frame copied."""
    switch.act(action, "output")
    with vhost.hold() as hold:
        ring.send(Frame(9000, routes.SWITCH))
        vhost.await_held(hold, 1)
        assert ring.outstanding() == []
    assert vhost.copied_bytes() == [9000]


@slow
def test_frame_too_long_for_an_upcall_is_returned(vhost, ring, switch):
    """A frame that fits no netlink attribute is dropped, and returned once."""
    switch.act("miss")
    with switch.listen() as upcalls:
        _, short = ring.send(*(Frame(size, routes.SWITCH, lost=True) for size in (65533, 1400)))
        assert ring.outstanding() == []
        assert upcalls.read() == short.data


@each_backend
def test_queue_that_shows_a_frame_copies(vhost, ring):
    """A frame whose content goes to a netfilter queue is a copy, there and after the verdict."""
    with new_queue(vhost, content=True) as queue:
        [sent] = ring.send(Frame(9000, routes.QUEUE, cuts=fragments(3, 700)))
        assert ring.outstanding() == []
        number, content = queue.read()
        assert content == sent.data[14:]
        queue.decide(number, accept=True)
    assert vhost.copied_bytes() == [9000]
    assert vhost.backs_off(ring)


@slow
@pytest.mark.parametrize("end", ["accept", "drop", "close"])
def test_queue_that_only_names_a_frame_shares(vhost, ring, end):
    """A frame whose content no message needs keeps its descriptor until the verdict."""
    with new_queue(vhost, content=False) as queue:
        sent = ring.send(Frame(to=routes.QUEUE, lost=end != "accept"))
        ring.rewrite()
        assert ring.outstanding() == sent
        if end != "close":
            queue.decide(queue.read()[0], accept=end == "accept")
    ring.drain()
    assert vhost.copied_bytes() == ([GOODCOPY_LEN] if end == "accept" else [])


@slow
@only("tap")
def test_frame_for_a_queue_without_a_reader_is_returned(vhost, ring):
    """A frame for a queue that nobody has bound is dropped, and returned as if sent."""
    ring.send(Frame(to=routes.QUEUE, lost=True))
    assert ring.outstanding() == []
    assert not vhost.backs_off(ring)
