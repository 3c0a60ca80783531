"""Without experimental_zcopytx: everything is copied, in batches if the send buffer allows."""

import pytest

from zcbed.testing.vhost import UNLIMITED, Frame, Header, fragments, routes

batched_and_not = pytest.mark.parametrize(
    "send_buffer", [UNLIMITED, UNLIMITED - 1], ids=["batched", "unbatched"]
)


@batched_and_not
def test_zerocopy_is_off_by_default(vhost, ring, send_buffer):
    """Unless asked to, vhost shares nothing: held frames are returned at once and stay intact."""
    vhost.backend.set_send_buffer(send_buffer)
    sizes = [14, 60, 243, 244, 1400, 9000, 65000]
    assert vhost.shared(ring, [Frame(size) for size in sizes]) == []
    assert vhost.copied_bytes() == sizes


@pytest.mark.parametrize("count", [63, 64, 65, 129])
def test_batches_lose_nothing(vhost, ring, count):
    """Frames leave and are returned in order, on both sides of the batch size of 64."""
    sent = ring.send(*[Frame(100)] * count)
    assert ring.returned == sent
    assert vhost.arrived() == sent


@batched_and_not
def test_large_frames_keep_their_place_in_a_batch(vhost, ring, guest, send_buffer):
    """A frame too large to be batched follows the batch before it, wherever that limit falls."""
    vhost.backend.set_send_buffer(send_buffer)
    sizes = range(guest.page_size - 800, guest.page_size + 100, 31)
    sent = ring.send(*(Frame(size) for large in sizes for size in (100, large)))
    assert ring.returned == sent
    assert vhost.arrived() == sent


@batched_and_not
def test_copy_has_no_fragment_limit(vhost, ring, send_buffer):
    """A frame in more pieces than an skb has fragments is gathered whole."""
    vhost.backend.set_send_buffer(send_buffer)
    ring.send(*(Frame(size, cuts=fragments(40, 20), indirect=True) for size in (1400, 9000)))
    assert vhost.copied_bytes() == [1400, 9000]


@pytest.mark.parametrize("header", [0, 10], ids=["stripped", "legacy"])
def test_batches_take_any_virtio_header(vhost, check, header):
    """Batched frames are intact with a legacy header, and with one that vhost strips."""
    ring = vhost.ring(vhost.new_backend(header), legacy=header == 10)
    # These fill vhost's 32 KiB for batches, so a header that it leaves unwritten is garbage.
    for filler in ring.send(*[Frame(3000, routes.SINK)] * 9):
        filler.written_off = True
    small = [Frame(60), Frame(header=Header(54, checksum=(34, 16)))]
    sent = ring.send(Frame(3000), *small * 5, Frame(9000))
    stuck = ring.write_off()
    [last] = vhost.ring().send(Frame(9000))
    lost = vhost.lost_before(last)
    check.equal({"stuck": stuck, "lost": lost}, {"stuck": [], "lost": []}, "sound frames are lost")
    assert vhost.arrived() == [each for each in (*sent, last) if each not in stuck + lost]
