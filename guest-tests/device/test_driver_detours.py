"""Packets that a driver does not just hand to its device: it pads them, or it drops them."""

import pytest

from zcbed.testing import Completion, ids, on

INTEL = ("e1000", "e1000e", "igb")


@on(*INTEL, protocol="udp", family="ipv4")
def test_padding_is_no_part_of_the_senders_page(flow):
    """A short frame is padded with zeros, and reported as copied just if that took a copy."""
    page = flow.buffer(b"x" * 100)
    for id_, size in enumerate((1, 17, 18)):
        flow.send(page[:size])
        copied = flow.copied_head() < size < flow.path.least_shared
        assert flow.completions() == [Completion(id_, id_, copied)]
    assert flow.received() == flow.on_wire() == b"x" * 36
    padding = (
        bytes(packet["Padding"]) for packet in flow.path.wire.packets() if "Padding" in packet
    )
    assert not any(b"".join(padding))


def grow_ring(path):
    def link_is_back():
        read, device = path.guest.read, path.nic_device.sysfs
        return read(f"{device}/carrier") + read(f"{device}/operstate") == "1\nup\n"

    path.spoiled = True
    path.resize_ring(4096)
    path.guest.patience.until(link_is_back, "the link stays down after the ring has grown")


# Every fragment takes one of so many bounce buffers.
@pytest.mark.slow
@pytest.mark.boot("swiotlb=2048,force")
@on(*INTEL, protocol="udp", family="ipv4")
def test_packet_that_cannot_be_mapped_completes(flow, trial):
    """A packet whose DMA mapping fails halfway is dropped and completes, and harms no other."""
    flow.guest.require("SWIOTLB")
    grow_ring(flow.path)
    trial.limit_option_memory(4 << 20)
    fragments = flow.guest.max_skb_frags
    pieces, count = flow.memory.scattered(fragments, 1400 // fragments), 2048 // (fragments - 1)
    flow.path.held().release()
    with flow.device_held():
        flow.send_each([pieces] * count)
        dropped = sorted(ids(flow.completed_so_far()))
        kept = count - len(dropped)
        assert 0 < kept < count
        assert dropped == list(range(kept, count))
    assert sorted(ids(flow.completions())) == list(range(kept))
    flow.send(1000)
    assert flow.completions() == [Completion(count, count, copied=False)]
    assert flow.received_so_far() == b"".join(flow.sent[: 2 + kept] + flow.sent[-1:])
