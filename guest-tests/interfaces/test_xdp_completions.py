"""When AF_XDP gives a descriptor back. The ledger checks that each comes exactly once."""

import random
import select
import socket

import pytest

from zcbed.testing import abi, ids, on
from zcbed.testing.interfaces import XdpSocket

COPY = ("virtio", "veth-bridged")
"""The bridge leaves a frame charged to its socket, so the NIC behind it is a veth's hold."""
ZEROCOPY = "xdp-zerocopy.toml"
CHUNK = XdpSocket.CHUNK_SIZE
FORMS = pytest.mark.parametrize("pieces", [1, 3], ids=["whole", "multi-buffer"])


def addresses(packets):
    return [address for packet in packets for address in packet.addresses]


def check_all_leave(xsk, packets):
    assert xsk.completions() == addresses(packets)
    assert xsk.on_wire(len(packets)) == [packet.data for packet in packets]


@on(*COPY, ZEROCOPY)
def test_xdp_descriptor_waits_for_the_device(trial, path):
    """Nothing completes while the device has the frames. In zerocopy mode a rewrite is sent."""
    xsk = XdpSocket(trial)
    with xsk.device_held():
        packets = [xsk.send(size, offset=100) for size in (60, 1000, 1514)]
        assert xsk.completed_so_far() == []
        for packet in packets if xsk.zerocopy else ():
            packet.rewrite()
    check_all_leave(xsk, packets)


@on(*COPY, "virtio-no-sg")
def test_xdp_every_piece_waits_for_the_device(trial, path):
    """No descriptor of a multi-buffer frame, up to the longest, completes before the frame left."""
    xsk, most = XdpSocket(trial, multi_buffer=True), trial.guest.max_skb_frags
    # A veth has room for one more piece, in the packet's head.
    counts = (2, most, most + 1) if path.router else (2, most)
    with xsk.device_held():
        packets = [xsk.send(*[30] * count, offset=CHUNK - 30) for count in counts]
        assert xsk.completed_so_far() == []
    check_all_leave(xsk, packets)


@on("virtio-no-napi-tx", "virtio-no-sg", "virtio-packed")
def test_xdp_write_after_the_completion_is_never_sent(trial, path):
    """A descriptor comes back while the device has its frame only if the frame was copied."""
    xsk = XdpSocket(trial)
    with xsk.device_held():
        packet = xsk.send(1000)
        xsk.completed_so_far()  # The ledger overwrites what is given back.
    [frame] = xsk.on_wire(1)
    assert frame == packet.data, "the device read a frame after its completion"


@on("veth-bridged")
def test_xdp_completion_names_the_frame_that_was_freed(trial, path, check):
    """A frame that is dropped gives back its own address, and not that of a held one before it."""
    xsk = XdpSocket(trial)
    with xsk.device_held():
        held = xsk.send(1000)
        beyond_the_mtu = xsk.packet(2000)
        xsk.post(beyond_the_mtu)
        xsk.kick()
        check.equal(xsk.completed_so_far(), beyond_the_mtu.addresses, "the wrong frame completes")
    xsk.completions()
    assert xsk.on_wire(1) == [held.data]


@on(*COPY, ZEROCOPY)
@pytest.mark.parametrize("unaligned", [False, True], ids=["aligned", "unaligned"])
def test_xdp_completion_repeats_the_address(trial, path, unaligned):
    """A frame may lie anywhere up to the UMEM's end, and its address returns as it was posted."""
    xsk = XdpSocket(trial, unaligned=unaligned)
    packets = [xsk.packet(100, offset=offset) for offset in (0, 1, 2, CHUNK - 100)]
    packets.append(xsk.packet(100, at=len(xsk.umem) - 100))
    if unaligned:
        packets.append(xsk.packet(100, at=8 * CHUNK + 300).change(address=8 * CHUNK | 300 << 48))
        packets.append(xsk.packet(1000, at=11 * CHUNK - 500))
    if unaligned and not xsk.zerocopy:  # A device would need the two pages to be neighbours.
        packets.append(xsk.packet(1000, at=len(xsk.umem) // 2 - 500))
    xsk.post(*packets)
    assert len(xsk.completions()) == len(packets)
    assert xsk.on_wire(len(packets)) == [packet.data for packet in packets]


@pytest.mark.slow
@on(*COPY, ZEROCOPY)
@FORMS
def test_xdp_rings_wrap(trial, path, pieces):
    """Over many turns of both rings, a chunk that is refilled at its completion has left."""
    xsk = XdpSocket(trial, multi_buffer=pieces > 1, entries=8, completions=16)
    packets, choice = [], random.Random(pieces)
    for _ in range(24):
        batch, room = [], choice.randint(pieces, 8)
        while room >= (count := choice.randint(1, pieces)):
            sizes = [choice.randint(60, 500) for _ in range(count)]
            batch.append(xsk.packet(*sizes, offset=2 * choice.randrange(500)))
            room -= count
        xsk.post(*batch)
        assert xsk.completions() == addresses(batch)
        packets += batch
    assert xsk.on_wire(len(packets)) == [packet.data for packet in packets]


@on("virtio", ZEROCOPY)
@FORMS
def test_xdp_full_completion_ring_stops_the_sending(trial, path, pieces):
    """No frame leaves without room for its completions, and each leaves once there is."""
    xsk = XdpSocket(trial, multi_buffer=pieces > 1, completions=4)
    packets = [xsk.packet(*[100] * pieces) for _ in range(10)]
    xsk.post(*packets)
    for _ in range(3):
        xsk.kick()
        path.barrier()
    assert xsk.on_wire(4 // pieces) == [packet.data for packet in packets[: 4 // pieces]]
    check_all_leave(xsk, packets)


def overfill_the_device(trial, path, check, pieces):
    count = path.nic_device.tx_ring_size() + 20
    xsk = XdpSocket(trial, multi_buffer=pieces > 1, entries=1 << (count * pieces).bit_length())
    xsk.socket.queue_option(socket.SOL_SOCKET, abi.SO_SNDBUFFORCE, 64 << 20)
    packets = [xsk.packet(*[60] * pieces) for _ in range(count)]
    with xsk.device_held():
        xsk.post(*packets)
        for _ in range(count * pieces // 16):  # The least that any kernel takes in one call.
            xsk.kick()
        assert xsk.untaken()
        check.equal(len(xsk.completed_so_far()), 0, "descriptors complete while the device is full")
    xsk.completions()
    path.barrier()
    check.equal(count - len(xsk.on_wire(0)), 0, "completed frames never left")
    if not check.failures:
        assert xsk.on_wire(count) == [packet.data for packet in packets]


@on("virtio", ZEROCOPY)
def test_xdp_full_device_loses_nothing(trial, path, check):
    """With more frames than the NIC's ring has room for, each waits, leaves and completes once."""
    overfill_the_device(trial, path, check, pieces=1)


@pytest.mark.slow
@on("virtio-plain-ring", "xdp-zerocopy-plain-ring.toml")
@FORMS
def test_xdp_full_plain_ring_loses_nothing(trial, path, check, pieces):
    """Where a frame takes several slots of the NIC's ring, a full ring only makes frames wait."""
    overfill_the_device(trial, path, check, pieces)


@on(*COPY)
@FORMS
def test_xdp_full_send_buffer_loses_nothing(trial, path, pieces):
    """In copy mode held frames count against SO_SNDBUF, and those behind them wait their turn."""
    xsk = XdpSocket(trial, multi_buffer=pieces > 1)
    xsk.socket.queue_option(socket.SOL_SOCKET, socket.SO_SNDBUF, 0)
    packets = [xsk.packet(*[400] * pieces) for _ in range(8)]
    with xsk.device_held():
        xsk.post(*packets)
        assert [xsk.kick() for _ in range(3)] == ["EAGAIN"] * 3
        assert xsk.completed_so_far() == []
    check_all_leave(xsk, packets)


@on("virtio", ZEROCOPY)
def test_xdp_sockets_share_a_completion_ring(trial, path):
    """The descriptors of two sockets on one UMEM each wait for the device, and come back once."""
    xsk = XdpSocket(trial)
    sockets, packets = (xsk.socket, xsk.sibling()), [xsk.packet(100) for _ in range(10)]
    with xsk.device_held():
        for index, packet in enumerate(packets):
            xsk.post(packet, via=sockets[index % 2])
        xsk.flush()
        assert xsk.completed_so_far() == []
    assert sorted(xsk.completions()) == addresses(packets)
    assert sorted(xsk.on_wire(10)) == sorted(packet.data for packet in packets)


@on("virtio", ZEROCOPY, protocol="udp", family="ipv4")
def test_xdp_shares_a_queue_with_other_sends(trial, flow):
    """Between MSG_ZEROCOPY packets in one ring of the NIC, each kind completes only its own."""
    xsk, packets = XdpSocket(trial), []
    with flow.device_held():
        for _ in range(4):
            flow.send(1000)
            packets.append(xsk.send(1000))
        assert xsk.completed_so_far() + flow.completed_so_far() == []
    check_all_leave(xsk, packets)
    assert ids(flow.completions()) == list(range(4))
    assert flow.received() == b"".join(flow.sent)


@on("virtio", ZEROCOPY)
def test_xdp_poll_sends_as_sendto_does(trial, path):
    """poll() alone sets a posted frame off."""
    xsk = XdpSocket(trial)
    xsk.post(packet := xsk.packet(100))
    assert xsk.socket.poll(select.POLLOUT) == select.POLLOUT
    assert xsk.on_wire(1) == [packet.data]
