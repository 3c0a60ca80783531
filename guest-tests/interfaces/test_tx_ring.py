"""PACKET_TX_RING, where a slot's return to TP_STATUS_AVAILABLE is the completion."""

import errno
import socket
import struct

import pytest

from zcbed.testing import Device, Lane, Tap, on
from zcbed.testing.interfaces import TxRing


@pytest.fixture
def tx_ring(trial, path):
    return TxRing(trial)


def captured(capture, sent):
    """The next frame in a packet socket that has the Ethernet header of `sent`."""
    while not (frame := capture.next_message().data).startswith(sent[:14]):
        pass
    return frame


@on("virtio")
def test_tx_ring_slot_is_shared_until_it_is_available(path, tx_ring):
    """A held frame keeps its slot, and a write to that slot reaches the wire."""
    with path.held():
        tx_ring.send(0)
        assert tx_ring.status_so_far(0) == "sending"
        new = tx_ring.write(0)
    assert tx_ring.on_wire(1) == [new]
    tx_ring.wait_until_available(0)


@on("virtio")
def test_tx_ring_slots_can_be_reused(tx_ring):
    """A slot that is refilled as soon as it is available has already left."""
    frames = []
    for count in range(3 * TxRing.SLOTS):
        tx_ring.wait_until_available(count % TxRing.SLOTS)
        frames.append(tx_ring.send(count % TxRing.SLOTS))
    assert tx_ring.on_wire(len(frames)) == frames


@on("virtio")
def test_tx_ring_gives_back_each_slot_with_its_own_frame(path, tx_ring):
    """A later slot comes back before a held one, and a dropped frame gives its slot back."""
    with path.held() as hold:
        tx_ring.send(0)
        passed = tx_ring.send(1, Lane.BYPASS)
        tx_ring.wait_until_available(1)
        assert tx_ring.status_so_far(0) == "sending"
        hold.drop()
    tx_ring.wait_until_available(0)
    assert tx_ring.on_wire(1) == [passed]


@on("virtio")
def test_tx_ring_blocking_send_waits_for_its_frames(path, tx_ring):
    """A blocking send returns once all its slots are available."""
    with path.held():
        frames = [tx_ring.request(slot) for slot in range(2)]
        flush = path.guest.agent.start("sendto", *tx_ring.flush_arguments(0))
        assert flush.blocks()
    assert flush.finish() == sum(map(len, frames))
    assert tx_ring.statuses() == ["available"] * TxRing.SLOTS


@on("virtio")
def test_tx_ring_marks_an_oversized_frame(tx_ring):
    """A frame beyond the MTU is marked and not sent, and its slot can be used again."""
    tx_ring.request(0, 1501)
    assert tx_ring.queue_flush().status() == -errno.EMSGSIZE
    assert tx_ring.statuses()[0] == "wrong format"
    assert [tx_ring.send(0)] == tx_ring.on_wire(1)


@on("virtio")
def test_tx_ring_frame_outlives_the_socket(path, tx_ring):
    """A frame in flight keeps its ring from removal, and survives munmap and close."""
    with path.held():
        frame = tx_ring.send(0)
        assert tx_ring.try_removal() == "EBUSY"
        tx_ring.close()
    assert tx_ring.on_wire(1) == [frame]


@on("virtio", "veth", "loopback")
def test_tx_ring_write_to_an_available_slot_reaches_no_reader(guest, path, tx_ring):
    """Once a slot is available, no local capture of its frame still points into it."""
    far_end = Device(path.peer, path.device.name)
    with Tap(guest, path.device) as tap, Tap(guest, far_end, TxRing.ETHERTYPE) as far:
        frame = tx_ring.send(0)
        tx_ring.wait_until_available(0)
        tx_ring.write(0)
        seen = [captured(capture, frame) for capture in (tap, far)]
    assert seen == [frame] * 2, "a write to an available slot reached a reader"


@on("veth", "loopback")
def test_tx_ring_slot_is_not_available_while_a_receiver_shares_it(guest, path, tx_ring):
    """A frame that waits unread in a local socket was either copied, or still has its slot."""
    with Tap(guest, Device(path.peer, path.device.name), TxRing.ETHERTYPE) as receiver:
        frame = tx_ring.send(0)
        if tx_ring.status_so_far(0) == "available":
            tx_ring.write(0)
        seen = captured(receiver, frame)
    assert seen == frame, "a write to an available slot reached a reader"


@on("virtio")
@pytest.mark.parametrize(
    ("version", "blocks"), [(1, 2), pytest.param(2, 2, marks=pytest.mark.slow), (3, 4)]
)
def test_tx_ring_wraps_up_to_a_held_slot(trial, path, version, blocks):
    """One send goes across the ring's blocks and its end, and stops at a slot that is still out."""
    tx_ring = TxRing(trial, version, blocks)
    frames = [tx_ring.send(slot) for slot in range(2)]
    for slot in range(2):
        tx_ring.wait_until_available(slot)
    with path.held():
        tx_ring.send(2)
        frames += [tx_ring.request(slot) for slot in (3, 0, 1)]
        assert tx_ring.queue_flush(Lane.BYPASS).result() == sum(map(len, frames[2:]))
        for slot in (3, 0, 1):
            tx_ring.wait_until_available(slot)
        assert tx_ring.status_so_far(2) == "sending"
        frames.append(tx_ring.write(2))
    assert tx_ring.on_wire(len(frames)) == frames


@on("virtio")
def test_tx_ring_skips_a_bad_frame_on_request(trial, path):
    """With PACKET_LOSS a bad frame's slot is available at once, and its neighbours' are not."""
    tx_ring = TxRing(trial, lossy=True)
    with path.held():
        # The one is refused before it has a packet, and the other after.
        frames = [tx_ring.request(slot, size) for slot, size in enumerate((1000, 2000, 1501, 1000))]
        assert tx_ring.queue_flush().result() == 2 * len(frames[0])
        assert tx_ring.statuses() == ["sending", "available", "available", "sending"]
    assert tx_ring.on_wire(2) == [frames[0], frames[3]]


@on("virtio")
def test_tx_ring_keeps_what_its_send_buffer_cannot_take(path, tx_ring):
    """Slots beyond the send buffer stay requested, and each later send takes up where one ended."""
    tx_ring.socket.set_option(socket.SOL_SOCKET, socket.SO_SNDBUF, 0)
    with path.held():
        frames = [tx_ring.request(slot, 1500) for slot in range(TxRing.SLOTS)]
        taken = tx_ring.queue_flush().result() // len(frames[0])
        assert tx_ring.queue_flush().outcome() == "EAGAIN"
        assert tx_ring.statuses() == ["sending"] * taken + ["requested"] * (TxRing.SLOTS - taken)
    path.guest.agent.start("sendto", *tx_ring.flush_arguments(0)).finish()
    assert tx_ring.on_wire(len(frames)) == frames


@on("virtio")
def test_tx_ring_requests_a_refused_frame_again(path, tx_ring):
    """A frame that a full qdisc refuses is still to be sent, and the one before it is still out."""
    with path.held() as hold:
        frames = [tx_ring.send(0), tx_ring.request(1)]
        with hold.full():
            assert tx_ring.queue_flush().outcome() == "ENOBUFS"
        assert tx_ring.statuses()[:2] == ["sending", "requested"]
    path.guest.agent.start("sendto", *tx_ring.flush_arguments(0)).finish()
    assert tx_ring.on_wire(2) == frames


@on("virtio")
def test_tx_ring_send_that_times_out_leaves_its_slot_out(path, tx_ring):
    """When a blocking send gives up waiting, its slot still comes back only with its frame."""
    tx_ring.socket.set_option(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("qq", 0, 1))
    with path.held():
        frame = tx_ring.request(0)
        flush = path.guest.agent.submit("sendto", *tx_ring.flush_arguments(0))
        assert (flush.outcome(), tx_ring.status_so_far(0)) == ("ETIMEDOUT", "sending")
    assert tx_ring.on_wire(1) == [frame]
