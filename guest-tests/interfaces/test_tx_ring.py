"""PACKET_TX_RING, where a slot's return to TP_STATUS_AVAILABLE is the completion."""

import errno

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
