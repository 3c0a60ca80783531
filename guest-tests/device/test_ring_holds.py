"""Buffers that sit in the NIC's TX ring, past the qdisc."""

import pytest

from zcbed.testing import Completion, flood, ids, on

INTEL = ("e1000", "e1000e", "igb")
RINGS = (
    *("virtio", "virtio-packed", "virtio-plain-ring"),
    *("virtio-multiqueue", "virtio-small-ring", "virtio-no-napi-tx"),
    *INTEL,
)
UIO_MAXIOV = 1024  # sendmmsg() takes no more, and some builds of QEMU have rings as large.


@on(*RINGS)
@pytest.mark.parametrize("segments", ["one", "many"])
def test_device_reads_the_pages_until_it_returns_them(flow, segments):
    """Nothing completes while the device has the buffers, and a rewrite reaches the wire."""
    head, count = flow.copied_head(), 3
    if (flow.path.topology.name, flow.protocol, segments) == ("e1000e", "tcp", "many"):
        # The driver pulls 4 bytes up to the headers, for an erratum of TSO. TCP small queues
        # would keep a third packet from it until after the rewrite.
        head, count = 4, 2
    buffers = [flow.shaped_buffer(segments, count=2, offset=3500) for _ in range(count)]
    with flow.device_held():
        flow.send_each(buffers)
        assert flow.completed_so_far() == []
        expected = b"".join(buffer.data[:head] + buffer.rewrite()[head:] for buffer in buffers)
    completions = flow.completions()
    assert flow.path.in_order(ids(completions)) == list(range(count))
    assert not any(completion.copied for completion in completions)
    assert flow.received() == b".." + expected
    assert flow.on_wire() == b".." + expected


@on(*RINGS, protocol="udp", family="ipv4")
def test_full_ring_loses_nothing(flow, trial):
    """With more sends than the ring has room for, each leaves once, in order, and completes."""
    count = flow.path.nic_device.tx_ring_size() + 20
    trial.limit_option_memory(4 << 20)
    pool = flow.buffer(300 * count)
    messages = [pool[start : start + 300] for start in range(0, len(pool), 300)]
    # The default qdisc may drop what has waited for long.
    flow.path.held().release()
    with flow.device_held():
        for first in range(0, count, UIO_MAXIOV):
            flow.send_batch(messages[first : first + UIO_MAXIOV])
        assert flow.completed_so_far() == []
    assert flow.path.in_order(ids(flow.completions())) == list(range(count))
    assert flow.received() == b".." + pool.data


@on("virtio-plain-ring", "virtio-small-ring", *INTEL, protocol="udp", family="ipv4")
@pytest.mark.parametrize("share", [0.3, 0.7, 1], ids=["few", "many", "most"])
def test_full_ring_keeps_room_for_the_largest_packet(flow, trial, share):
    """However many descriptors its packets take, the queue stops before one fails to fit."""
    fragments = int(share * flow.guest.max_skb_frags)
    pieces = flow.memory.scattered(fragments, 1000 // fragments)
    count = max(80, flow.path.nic_device.tx_ring_size() // fragments)
    trial.limit_option_memory(4 << 20)
    flow.path.held().release()
    with flow.device_held():
        flow.send_each([pieces] * count)
        assert flow.completed_so_far() == []
    assert flow.path.in_order(ids(flow.completions())) == list(range(count))
    assert flow.received() == b"".join(flow.sent)


@on(*RINGS, protocol="udp", family="ipv6")
def test_packet_with_every_fragment_fits(flow):
    """A packet with MAX_SKB_FRAGS fragments goes into the ring uncopied."""
    flow.shaped_buffer("many")
    buffers = flow.memory.scattered(flow.guest.max_skb_frags, 200)
    with flow.device_held():
        flow.send(buffers)
        assert flow.completed_so_far() == []
        new = buffers[-1].rewrite()
    assert flow.completions() == [Completion(0, 0, copied=False)]
    assert flow.received().endswith(new)


@pytest.mark.slow
@on(*RINGS, protocol="udp", family="ipv4")
def test_packets_across_the_end_of_the_ring_are_held_like_any(flow):
    """Lap after lap, wherever its descriptors lie, a packet completes only once it has left."""
    # With 1 to 5 fragments, and in a prime number, they meet the end at ever different places.
    packets = [flow.memory.scattered(1 + number % 5, 200) for number in range(37)]
    head = flow.copied_head()
    for first in range(0, 2 * flow.path.nic_device.tx_ring_size(), len(packets)):
        with flow.device_held():
            flow.send_each(packets)
            assert flow.completed_so_far() == []
            expected = b""
            for pieces, old in zip(packets, flow.sent[-len(packets) :], strict=True):
                expected += old[:head] + b"".join(piece.rewrite() for piece in pieces)[head:]
        completed = flow.path.in_order(ids(flow.completions()))
        assert completed == list(range(first, first + len(packets)))
        assert flow.received() == b".." + expected


@pytest.mark.slow
@on("virtio", "virtio-packed", *INTEL, protocol="udp", family="ipv4")
def test_busy_ring_wraps_without_loss(flow):
    """Buffers that are reused at once stay intact through every wrap of a ring's counters."""
    # Only a split ring counts beyond its size, to 16 bits.
    is_split = flow.path.topology.name == "virtio"
    count = 66_000 if is_split else 8 * flow.path.nic_device.tx_ring_size()
    assert sorted(ids(flood(flow, count, size=256))) == list(range(count))
