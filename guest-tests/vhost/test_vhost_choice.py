"""Which frames vhost-net shares with the stack, and how much of each."""

import pytest

from zcbed.testing.vhost import (
    GOODCOPY_LEN,
    Frame,
    Header,
    TapMode,
    fragments,
    links,
    only,
    routes,
    zerocopy_on,
)

pytestmark = zerocopy_on

SHORT = Frame(60, routes.SECOND_SINK)
PROBE = Frame(300, routes.SINK)


def test_held_frame_stays_shared(vhost, ring):
    """A descriptor stays out while its frame is held, and a late write reaches the wire."""
    with vhost.hold():
        sent = ring.send(Frame())
        ring.rewrite()
        assert ring.outstanding() == sent
    assert vhost.copied_bytes() == [GOODCOPY_LEN]


@pytest.mark.parametrize("header", [12, 10], ids=["modern", "legacy"])
def test_length_threshold_counts_the_virtio_header(vhost, header):
    """255 bytes are copied and 256 are shared, with the header that the backend consumes."""
    backend = vhost.backend if header == 12 else vhost.new_backend(header)
    ring = vhost.ring(backend, legacy=header == 10)
    assert vhost.shared(ring, [Frame(255 - header), Frame(256 - header)]) == [1]
    assert vhost.copied_bytes() == [255 - header, GOODCOPY_LEN]


def test_length_threshold_omits_a_header_that_vhost_strips(vhost):
    """With VHOST_NET_F_VIRTIO_NET_HDR the frame alone must have 256 bytes."""
    ring = vhost.ring(vhost.new_backend(header_size=0))
    assert vhost.shared(ring, [Frame(255), Frame(256)]) == [1]
    assert vhost.copied_bytes() == [255, GOODCOPY_LEN]


def test_hdr_len_sets_the_copied_prefix(vhost, ring):
    """The first hdr_len bytes are copied and the rest is shared; 0 stands for 128."""
    lengths = [14, 15, 127, 129, 1000, 1399, 1400]
    vhost.shared(ring, [Frame(header=Header(length)) for length in (0, *lengths)])
    assert vhost.copied_bytes() == [GOODCOPY_LEN, *lengths]


def test_checksum_field_is_always_copied(vhost, ring):
    """The copied prefix grows to the end of a checksum that the device is to fill in."""
    headers = [Header(length, checksum=(200, 6)) for length in (0, 207, 208, 209)]
    vhost.shared(ring, [Frame(header=header) for header in headers])
    assert vhost.copied_bytes() == [208, 208, 208, 209]


def test_copied_prefix_fits_a_page(vhost, ring, guest):
    """However large hdr_len is, no more is copied than a one-page skb head holds."""
    page = guest.page_size
    vhost.shared(ring, [Frame(3 * page, header=Header(n)) for n in (page, 3 * page)])
    first, second = vhost.copied_bytes()
    assert page - 1024 < first == second < page - 256


@only("macvtap")
def test_macvtap_copies_at_least_the_ethernet_header(vhost, ring):
    """A macvtap raises a hdr_len below 14 to 14."""
    vhost.shared(ring, [Frame(header=Header(length)) for length in (1, 13)])
    assert vhost.copied_bytes() == [14, 14]


@pytest.mark.parametrize("indirect", [False, True], ids=["chained", "indirect"])
def test_fragment_limit(vhost, guest, indirect):
    """MAX_SKB_FRAGS pieces after the prefix are shared. One more is copied, and is an error."""
    size, ring = GOODCOPY_LEN + 10 * (guest.max_skb_frags + 1) + 200, vhost.ring()
    fitting, excess = (
        Frame(size, cuts=fragments(guest.max_skb_frags + more, 10), indirect=indirect)
        for more in (0, 1)
    )
    assert vhost.shared(vhost.ring(), [fitting]) == [0]
    assert vhost.shared(ring, [excess]) == []
    assert vhost.backs_off(ring)
    assert vhost.copied_bytes() == [GOODCOPY_LEN, size]


def test_fragment_limit_counts_pages(vhost, guest):
    """One descriptor is shared up to MAX_SKB_FRAGS pages after the prefix, and not a byte more."""
    # One byte on the first page, since an old macvtap cannot copy MAX_SKB_FRAGS full pages.
    second_page = GOODCOPY_LEN + 1
    size = second_page + (guest.max_skb_frags - 1) * guest.page_size
    fitting, excess = (Frame(n, routes.SINK, aligned_at=second_page) for n in (size, size + 1))
    assert vhost.shared(vhost.ring(), [excess]) == []
    assert vhost.shared(vhost.ring(), [fitting]) == [0]


@pytest.mark.parametrize(("size", "limit"), [(8, 3), (64, 17), (256, 65), (512, 129), (1024, 129)])
def test_pending_limit(vhost, size, limit):
    """Frames are shared until more than min(128, ring size / 4) are out, and again afterwards."""
    ring = vhost.ring(size=size)
    assert vhost.shared(ring, [PROBE] * (limit + 2)) == list(range(limit))
    assert vhost.shared(ring, [PROBE] * 2) == [0, 1]


@only("tap")
def test_uncopied_frames_cause_no_backoff(vhost, ring):
    """Frames that a device frees uncopied leave every later frame zerocopy."""
    for _ in range(4):
        assert vhost.shared(ring, [PROBE] * 50) == list(range(50))


@pytest.mark.parametrize("errors", [1, 2, 3])
def test_each_copy_costs_64_packets(vhost, ring, errors):
    """After n frames were copied late, zerocopy resumes exactly at packet 64 n."""
    assert len(vhost.shared(ring, [Frame()] * errors)) == errors
    assert vhost.shared(ring, [PROBE] * (63 * errors + 2)) == [63 * errors, 63 * errors + 1]


def test_short_frames_earn_credit(vhost, ring):
    """Packets count against errors whether or not they were long enough to be shared."""
    ring.send(*[SHORT] * 63, Frame())
    assert not vhost.backs_off(ring)
    ring.send(Frame())
    assert vhost.backs_off(ring)


@only("tap")
def test_errors_and_credit_end_at_1024_packets(vhost, ring):
    """Every 1024 packets both counters start again, however many errors there were."""
    assert len(vhost.shared(ring, [Frame(300)] * 20)) == 20
    ring.send(*[SHORT] * 1002)
    assert vhost.shared(ring, [PROBE] * 4) == [2, 3]
    ring.send(Frame())
    assert vhost.shared(ring, [PROBE] * 62) == [61]


def test_new_backend_starts_without_errors_or_credit(vhost, ring):
    """Changing the backend clears the packet count and the error count."""
    ring.send(*[SHORT] * 64)
    vhost.shared(ring, [Frame()] * 3)
    assert vhost.backs_off(ring)
    ring.set_backend(None).finish()
    ring.set_backend(vhost.backend).finish()
    assert not vhost.backs_off(ring)
    ring.send(Frame())
    assert vhost.backs_off(ring)


def test_same_backend_keeps_its_errors(vhost, ring):
    """Setting the backend that a ring already has changes nothing."""
    ring.send(Frame())
    ring.set_backend(vhost.backend).finish()
    assert vhost.backs_off(ring)


def test_frames_are_copied_during_a_flush(vhost, ring):
    """While an ioctl waits for pending frames, new ones are copied; afterwards they are shared."""
    with vhost.hold(routes.SINK):
        [pending] = ring.send(PROBE)
        flush = ring.set_memory_table()
        assert vhost.waits(flush)
        ring.wait_for(ring.send(PROBE))
        assert ring.outstanding() == [pending]
    flush.finish()
    assert vhost.shared(ring, [PROBE]) == [0]


@only("macvtap")
@pytest.mark.parametrize("highdma", [True, False], ids=["highdma", "no-highdma"])
def test_macvtap_shares_only_above_a_capable_device(vhost, trial, highdma):
    """A macvtap is zerocopy only if its lower device can reach all memory."""
    lower = vhost.network.device("lower")
    lower.namespace.configure(["ip link add lower up type dummy"])
    trial.defer(links.delete, lower)
    lower.set_offloads(highdma=highdma)
    ring = vhost.ring(vhost.new_backend(lower=lower))
    with vhost.hold(lower) as hold:
        sent = ring.send(Frame(to=routes.NOWHERE))
        vhost.await_held(hold, 1)
        assert ring.outstanding() == (sent if highdma else [])


@only("tap")
def test_packet_socket_backend_copies(vhost):
    """A packet socket is no zerocopy backend."""
    assert vhost.shared(vhost.ring(vhost.packet_backend()), [Frame(), Frame(9000)]) == []


@only("tap")
def test_napi_frags_tap_copies(vhost):
    """A tap with IFF_NAPI_FRAGS copies the whole frame."""
    ring = vhost.ring(vhost.new_backend(mode=TapMode.NAPI_FRAGS))
    assert vhost.shared(ring, [Frame(cuts=(GOODCOPY_LEN,))]) == []
    assert vhost.copied_bytes() == [1400]


def test_frame_shorter_than_the_prefix_keeps_its_length(vhost):
    """A frame that reaches 256 bytes only with a long virtio header is not padded to 128."""
    vhost.ring(vhost.new_backend(header_size=200)).send(Frame(60))
    assert vhost.copied_bytes() == [60]
