"""Different ways to send on one socket, where they meet in one packet."""

import socket

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from zcbed.testing import MSG_ZEROCOPY, PLAIN, Completion, abi, ids, on
from zcbed.testing.interfaces import OPERATIONS, corked, sendfile, vmsplice

WAYS = ("plain", "zerocopy", "sendfile", "vmsplice", *OPERATIONS)


def send_by(way, flow, size, uring=None):
    """Send `size` new bytes in one of the WAYS, and return their buffer."""
    if way in ("sendfile", "vmsplice"):
        return (sendfile if way == "sendfile" else vmsplice)(flow, size)
    buffer = flow.buffer(size)
    if way in OPERATIONS:
        assert uring.results(uring.send(flow, buffer, way)) == [size]
    else:
        flow.send(buffer, MSG_ZEROCOPY if way == "zerocopy" else PLAIN)
    return buffer


def send_and_rewrite(ways, flow, uring=None):
    """Cork one small send in each way, overwrite them all, and return what TCP owes the peer."""
    with corked(flow):
        buffers = [send_by(way, flow, 100, uring) for way in ways]
    expected = b""
    for way, buffer in zip(ways, buffers, strict=True):
        old, new = buffer.data, buffer.rewrite()
        expected += old if way == "plain" else new
    return expected


@on("virtio", protocol="tcp", family="ipv4")
@pytest.mark.parametrize("other", ["plain", "zerocopy"])
def test_spliced_pages_share_a_packet_with_other_sends(flow, other):
    """Around spliced pages each send keeps its own sharing, its id and its memory accounting."""
    with flow.path.held():
        expected = send_and_rewrite([other, "sendfile", other], flow)
        expected += send_and_rewrite(["vmsplice", other, "vmsplice"], flow)
        assert flow.completed_so_far() == []
    assert flow.received() == expected
    assert ids(flow.completions()) == ([0, 1, 2] if other == "zerocopy" else [])


@on("virtio", protocol="tcp", family="ipv4")
@pytest.mark.parametrize("other", ["plain", "zerocopy", "vmsplice", "send", "fixed"])
def test_uring_shares_a_packet_with_other_sends(flow, uring, other):
    """Before and after an io_uring send, each send keeps its own sharing and its notification."""
    packets = [[other, operation] for operation in OPERATIONS]
    if other != "zerocopy":  # See test_msg_zerocopy_cannot_extend_an_uring_packet.
        packets += [[operation, other, operation] for operation in OPERATIONS]
    for ways in packets:
        earlier = list(uring.ledger.notified)
        with flow.path.held():
            expected = send_and_rewrite(ways, flow, uring)
            assert (uring.notified_so_far(), flow.read_completions()) == (earlier, [])
        assert flow.received() == expected
        uring.finish()
        flow.completions()


@on("virtio", "loopback", protocol="tcp", family="ipv6")
@settings(
    max_examples=5,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(ways=st.lists(st.sampled_from(WAYS), min_size=4, max_size=10))
def test_any_mix_of_sends_arrives_and_completes(flow, uring, ways):
    """Whatever sends share a packet, the peer sees a later write in exactly the unplain ones."""
    first_uring = next((at for at, way in enumerate(ways) if way in OPERATIONS), len(ways))
    ways = [way for at, way in enumerate(ways) if way != "zerocopy" or at < first_uring]
    # Splicing straight onto registered pages is left to the test above: 6.1 leaks them.
    for at in reversed(range(1, len(ways))):
        if ways[at - 1] == "fixed" and ways[at] in ("sendfile", "vmsplice"):
            ways.insert(at, "send")
    with flow.path.held():
        expected = send_and_rewrite(ways, flow, uring)
    assert flow.received() == expected
    uring.finish()
    flow.completions()


@on("virtio")
def test_msg_zerocopy_cannot_extend_an_uring_packet(flow, uring):
    """MSG_ZEROCOPY onto an unsent io_uring packet gives ENOBUFS, and uses no id."""
    if flow.protocol == "udp":
        flow.socket.queue_option(socket.IPPROTO_UDP, abi.UDP_SEGMENT, 1000)
    with corked(flow):
        request = uring.send(flow, 100)
        assert flow.try_send(100) == "ENOBUFS"
    uring.finish(request)
    flow.send(100)
    assert flow.completions() == [Completion(0, 0, copied=False)]


@on("virtio", protocol="udp")
@pytest.mark.parametrize("first", ["zerocopy", "send"])
def test_uring_cannot_extend_another_zerocopy_datagram(flow, uring, first):
    """A datagram has one owner: a second gives EINVAL, which discards it and notifies the first."""
    flow.socket.queue_option(socket.IPPROTO_UDP, abi.UDP_SEGMENT, 1000)
    with corked(flow):
        send_by(first, flow, 100, uring)
        assert uring.results(uring.send(flow, 100)) == ["EINVAL"]
        uring.finish()
        flow.completions()
    assert flow.received_so_far() == b""


@on("virtio", protocol="udp")
@pytest.mark.parametrize("appended", ["plain", "vmsplice"])
def test_uring_opens_a_segmented_datagram_for_other_sends(flow, uring, appended):
    """With UDP_SEGMENT the send that opens a corked datagram shares its pages until that leaves."""
    flow.socket.queue_option(socket.IPPROTO_UDP, abi.UDP_SEGMENT, 1000)
    for count, operation in enumerate(OPERATIONS):
        with corked(flow):
            first = send_by(operation, flow, 1500, uring)
            second = send_by(appended, flow, 1000)
            assert len(uring.notified_so_far()) == count
            first.rewrite()
        assert flow.received() == first.data + second.data
        assert not uring.finish()[-1].copied


@on("virtio", protocol="udp")
def test_uring_copies_into_a_corked_datagram(flow, uring):
    """Without UDP_SEGMENT corked sends are copied, and notified before the datagram leaves."""
    with corked(flow):
        for operation in OPERATIONS:
            assert uring.finish(uring.send(flow, 100, operation))[0].copied
            flow.send(100, PLAIN)
    assert flow.received() == b"".join(flow.sent)
    assert len(flow.arrived) == 1


@on("virtio", protocol="udp")
def test_uring_copies_a_datagram_that_needs_fragments(flow, uring):
    """A datagram that fills the MTU is zerocopy, and one byte more is copied."""
    most = 1500 - (28 if flow.family == "ipv4" else 48)
    for operation in OPERATIONS:
        assert not uring.finish(uring.send(flow, most, operation))[0].copied
        assert uring.finish(uring.send(flow, most + 1, operation))[0].copied
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_fault_leaves_a_shared_packet_as_it_was(flow, uring):
    """A send that faults half way into another's packet adds nothing to it, and hastens nothing."""
    for operation in ("send", "sendmsg"):
        with corked(flow):
            first = uring.send(flow, 100, "fixed")
            faulting = uring.send(
                flow, flow.buffer(100, flow.guest.page_size - 100).overrun(1), operation
            )
            assert faulting.result == "EFAULT"
            assert first not in uring.notified_so_far()
            new = first.buffers[0].rewrite()
        assert flow.received() + flow.received_so_far() == new


@on("virtio")
def test_plain_bytes_after_registered_ones_are_freed(flow, uring, guest):
    """A packet that starts with registered pages frees the kernel's pages that follow them."""
    rounds, registered, plain = 64, flow.buffer(1), flow.buffer(48_000)
    if flow.protocol == "udp":
        flow.socket.queue_option(socket.IPPROTO_UDP, abi.UDP_SEGMENT, 1000)
    before = guest.pages_accounted_for()
    with flow.path.held() as hold:
        for _ in range(rounds):
            uring.prepare(flow.socket, registered, "fixed", socket.MSG_MORE)
            last = uring.prepare_plain(flow.socket, plain, socket.MSG_EOR)
        assert uring.results(last) == [len(plain)]
        flow.disconnect()
        hold.drop()
    uring.finish()
    half = rounds * len(plain) // guest.page_size // 2
    guest.patience.until(
        lambda: before - guest.pages_accounted_for() < half, "the copied bytes are never freed"
    )
