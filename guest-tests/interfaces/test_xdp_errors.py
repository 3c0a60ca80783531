"""Descriptors that AF_XDP refuses, and sockets and devices that go away under their frames."""

import pytest

from zcbed.testing import on
from zcbed.testing.interfaces import XdpSocket

COPY, ZEROCOPY = ("virtio", "veth-bridged"), "xdp-zerocopy.toml"
CHUNK = XdpSocket.CHUNK_SIZE
UNKNOWN_OPTION = 1 << 15


def invalid_packets(xsk, unaligned):
    end = len(xsk.umem)
    wrongs = [{"options": UNKNOWN_OPTION}, {"size": CHUNK + 1}, {"size": 2**32 - 1}]
    wrongs += [{"address": end}, {"address": end - 99}, {"address": 2**64 - 2}]
    wrongs.append({"address": end - CHUNK | CHUNK << 48 if unaligned else end - CHUNK - 99})
    return [xsk.packet(100).change(**wrong) for wrong in wrongs]


def send_between_valid_ones(xsk, refused):
    """Check that only the valid frames leave, of which one precedes and follows each other."""
    valid = [xsk.packet(100) for _ in range(len(refused) + 1)]
    xsk.post(valid[0])
    for bad, good in zip(refused, valid[1:], strict=True):
        xsk.post(bad, refused=True)
        xsk.post(good)
    xsk.completions()
    assert xsk.on_wire(len(valid)) == [packet.data for packet in valid]


@on("virtio", ZEROCOPY)
@pytest.mark.parametrize("unaligned", [False, True], ids=["aligned", "unaligned"])
def test_xdp_skips_an_invalid_descriptor(trial, path, unaligned):
    """One byte beyond its chunk or the UMEM, or an unknown option, is counted and never sent."""
    xsk = XdpSocket(trial, unaligned=unaligned)
    refused = invalid_packets(xsk, unaligned)
    send_between_valid_ones(xsk, refused)
    assert xsk.invalid_descriptors() == len(refused)


@on(*COPY, ZEROCOPY)
def test_xdp_invalid_descriptor_completes_no_other(trial, path):
    """Refusing a descriptor gives back none of those that the device still has."""
    xsk = XdpSocket(trial)
    with xsk.device_held():
        held = [xsk.send(1000) for _ in range(2)]
        xsk.post(refused := xsk.packet(100).change(options=UNKNOWN_OPTION), refused=True)
        xsk.post(behind := xsk.packet(1000))
        for _ in range(3):
            xsk.kick()
        assert set(xsk.completed_so_far()) - set(refused.addresses) == set()
    xsk.completions()
    assert xsk.on_wire(3) == [packet.data for packet in (*held, behind)]


@on("virtio", ZEROCOPY)
def test_xdp_invalid_descriptors_wait_for_room_to_complete(trial, path):
    """More refusals than the completion ring has room for overwrite nothing in it."""
    xsk = XdpSocket(trial, completions=2)
    send_between_valid_ones(xsk, invalid_packets(xsk, unaligned=False))


@on("virtio")
@pytest.mark.parametrize("place", [0, 1, 2], ids=["first", "middle", "last"])
def test_xdp_invalid_piece_drops_its_whole_frame(trial, path, place):
    """No part of a multi-buffer frame leaves if one piece is empty or outside the UMEM."""
    xsk = XdpSocket(trial, multi_buffer=True)
    wrongs = ({"size": 0}, {"address": len(xsk.umem)})
    send_between_valid_ones(xsk, [xsk.packet(80, 80, 80).change(place, **w) for w in wrongs])


@on(*COPY)
def test_xdp_drops_a_frame_of_too_many_pieces(trial, path):
    """No part leaves of a frame with more pieces than a packet has room for."""
    xsk, most = XdpSocket(trial, entries=128, multi_buffer=True), trial.guest.max_skb_frags + 1
    send_between_valid_ones(xsk, [xsk.packet(*[28] * (most + extra)) for extra in (1, 4)])


@on(ZEROCOPY)
def test_xdp_drops_pieces_that_the_driver_cannot_join(trial, path):
    """virtio-net takes one descriptor for a frame in zerocopy mode, and gets no part of more."""
    xsk = XdpSocket(trial)
    send_between_valid_ones(xsk, [xsk.packet(*[80] * count) for count in (2, 3)])


@on("virtio")
def test_xdp_close_frees_an_unfinished_frame(trial, path):
    """A frame that lacks its last piece neither leaves nor completes, and goes with its socket."""
    xsk = XdpSocket(trial, multi_buffer=True)
    packet = xsk.packet(80, 80, 80)
    del packet[-1]
    xsk.post(packet)
    xsk.flush()
    assert xsk.completed_so_far() == []
    xsk.close()
    path.barrier()
    assert xsk.on_wire(0) == []


@on(*COPY)
def test_xdp_frames_outlive_their_socket_and_umem(trial, path):
    """Frames in flight survive close and munmap, and keep the UMEM charged until they have left."""
    xsk = XdpSocket(trial)
    with xsk.device_held():
        packets = [xsk.send(1000) for _ in range(3)]
        xsk.close()
        xsk.umem.unmap()
        trial.memory.buffer(len(xsk.umem))  # It would get the pages, if they were free.
        trial.expect_locked(len(xsk.umem) // trial.guest.page_size)
    assert xsk.on_wire(3) == [packet.data for packet in packets]


def take_link_down(path, xsk):
    """Return frames that were in flight then. They have left, but no driver has reaped them."""
    path.spoiled = True
    with xsk.device_held():
        packets = [xsk.send(1000) for _ in range(3)]
        path.sender.configure(["ip link set eth0 down"])
        assert xsk.kick() == "ENETDOWN"
        assert xsk.completed_so_far() == []
    assert xsk.on_wire(3) == [packet.data for packet in packets]
    return [packet.addresses[0] for packet in packets]


@pytest.mark.slow
@on(*COPY, ZEROCOPY)
def test_xdp_link_down_completes_nothing_early(trial, path):
    """Frames in flight as the link goes down complete once, at the latest when it is up again."""
    xsk = XdpSocket(trial)
    in_flight = take_link_down(path, xsk)
    path.sender.configure(["ip link set eth0 up"])
    assert xsk.completions() == in_flight


@pytest.mark.slow
@on("virtio", ZEROCOPY)
@pytest.mark.parametrize("end", ["resize", "unbind", "close"])
def test_xdp_ring_teardown_completes_every_descriptor(trial, path, end):
    """Frames that are left in the NIC's ring go with it: each completes once, or frees the UMEM."""
    xsk = XdpSocket(trial)
    if end == "resize":
        path.resize_ring(path.nic_device.tx_ring_size())  # Skips while nothing is stuck.
    # QEMU 7.2 aborts if a stalled queue is reset, as each of these does in zerocopy mode.
    in_flight = take_link_down(path, xsk)
    if end == "close":
        xsk.close()
        path.sender.configure(["ip link set eth0 up"])
        trial.expect_locked(0)
        return
    if end == "resize":
        path.resize_ring(128)
    else:
        path.unbind_nic()
    assert sorted(xsk.completions()) == in_flight


@pytest.mark.slow
@on(*COPY)
def test_xdp_socket_outlives_its_device(trial, path):
    """When its device is removed a socket is told and unbound, and each frame completes once."""
    xsk, path.spoiled = XdpSocket(trial), True
    with xsk.device_held():
        in_flight = [xsk.send(1000).addresses[0] for _ in range(3)]
        if path.router:
            path.device.delete()
            assert xsk.completed_so_far() == []  # The NIC has them still.
        else:
            path.unbind_nic()
        assert (xsk.socket.pending_error(), xsk.kick()) == ("ENETDOWN", "ENXIO")
    assert sorted(xsk.completions()) == in_flight
