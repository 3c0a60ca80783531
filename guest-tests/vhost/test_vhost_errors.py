"""Frames that the backend cannot take now, or at all."""

import pytest

from zcbed.testing.vhost import (
    UNLIMITED,
    Flaw,
    Frame,
    Header,
    fragments,
    links,
    on_and_off,
    only,
    routes,
    zerocopy_on,
)

PROBE = Frame(300, routes.SINK)
REFUSED = [
    Frame(13, lost=True),
    Frame(header=Header(gso_type=0x7F, gso_size=1000), lost=True),
    Frame(9000, header=Header(hdr_len=9100), lost=True),
    Frame(9000, header=Header(checksum=(8990, 9)), lost=True),
    Frame(9000, flaw=Flaw.UNMAPPED),
]
# Any frame fills it, and yet half of it, which must be free for a wake-up, is more than nothing.
ONE_FRAME = 64
STALL = "a refused frame blocks the ring"


def blocked(vhost, ring, check):
    """Check that all frames are returned, in order, and give those that are not."""
    stuck, sent = ring.write_off(), vhost.ledger.sent
    check.equal(len(ring.returned), len(sent), STALL)
    assert ring.returned + stuck == sent
    return stuck


def assert_balanced(vhost, ring):
    """A reference too few would let the backend go with a frame out, and one too many never."""
    with vhost.hold(routes.SINK):
        sent = ring.send(PROBE)
        assert ring.outstanding() == sent
        removal = ring.set_backend(None)
        assert vhost.waits(removal)
    removal.finish()


@on_and_off
def test_refused_frames_are_returned(vhost, ring, check, zerocopy):
    """A malformed frame is dropped and returned, and the frames around it are sent."""
    good = Frame(to=routes.SINK)
    ring.send(*(frame for refused in REFUSED for frame in (good, refused)), good)
    stuck = blocked(vhost, ring, check)
    if zerocopy and not stuck:
        assert_balanced(vhost, ring)


@zerocopy_on
def test_refused_frame_waits_its_turn(vhost, ring, check):
    """A refused frame that was to be shared is returned after the held one before it."""
    with vhost.hold(routes.SINK) as hold:
        sent = ring.send(PROBE, REFUSED[1], PROBE)
        due = sent if check.equal(hold.packets(), 2, STALL) else sent[:1]
        assert ring.outstanding() == sent
    ring.wait_for(due)
    assert ring.returned + ring.write_off() == sent


@zerocopy_on
def test_frame_that_faults_in_its_copied_prefix_is_refused(vhost, ring, check):
    """A frame whose prefix cannot be read is dropped, and not sent with the kernel's old bytes."""
    ring.send(Frame(200, header=Header(hdr_len=290), flaw=Flaw.UNMAPPED), Frame())
    blocked(vhost, ring, check)


@zerocopy_on
def test_hdr_len_just_past_the_frame_is_refused(vhost, ring, check):
    """A frame is dropped if its hdr_len exceeds it by one byte, which would be made up."""
    ring.send(Frame(header=Header(1401), lost=True))
    blocked(vhost, ring, check)


@zerocopy_on
@only("tap")
def test_tap_refuses_hdr_len_below_14(vhost, ring, check):
    """A tap drops a frame whose hdr_len is shorter than an Ethernet header."""
    ring.send(Frame(header=Header(13), lost=True), Frame(header=Header(14)))
    blocked(vhost, ring, check)


@pytest.mark.parametrize(
    "frame",
    [Frame(header=Header(checksum=(1500, 0)), lost=True), Frame(flaw=Flaw.UNMAPPED)],
    ids=["checksum", "unmapped"],
)
@pytest.mark.parametrize("send_buffer", [UNLIMITED, 1 << 20], ids=["batched", "unbatched"])
@only("tap")
def test_small_refused_frame_is_returned(vhost, ring, check, frame, send_buffer):
    """A malformed frame that is small enough to be batched is dropped and returned too."""
    vhost.backend.set_send_buffer(send_buffer)
    ring.send(Frame(), frame, Frame())
    blocked(vhost, ring, check)


@on_and_off
def test_backend_that_is_down_drops(vhost, check, zerocopy):
    """While the backend is down, frames are dropped and returned once. Then all is as before."""
    backend = vhost.new_backend()
    ring = vhost.ring(backend)
    vhost.network.set_up(backend.device, False)
    ring.send(*(Frame(size, lost=True) for size in (1400, 60, 9000, 1400)))
    stuck = blocked(vhost, ring, check)
    vhost.network.set_up(backend.device, True)
    if stuck:
        ring.kick()
        vhost.guest.patience.until(lambda: not ring.outstanding(), "the ring stays blocked")
        # Their late copies were errors, which a change of backend forgets.
        ring.set_backend(None).finish()
        ring.set_backend(backend).finish()
    if zerocopy:
        assert_balanced(vhost, ring)
    else:
        assert ring.send(Frame()) == [sent for sent in vhost.arrived() if sent not in stuck]


@zerocopy_on
@pytest.mark.parametrize("cause", ["header", "unmapped", "down"])
def test_refused_frame_of_too_many_pieces_is_returned(vhost, guest, check, cause):
    """A frame that the backend copies after all, and then drops, gives up its reference once."""
    backend = vhost.new_backend() if cause == "down" else vhost.backend
    ring = vhost.ring(backend)
    ring.send(*[Frame(60, routes.SECOND_SINK)] * 64)  # Credit, in case the copy counts as an error.
    if cause == "down":
        vhost.network.set_up(backend.device, False)
    header = REFUSED[1].header if cause == "header" else Header()
    flaw = Flaw.UNMAPPED if cause == "unmapped" else None
    cuts = fragments(guest.max_skb_frags + 1, 10)
    ring.send(Frame(header=header, cuts=cuts, flaw=flaw, lost=True))
    if not blocked(vhost, ring, check):
        vhost.network.set_up(backend.device, True)
        assert_balanced(vhost, ring)


@on_and_off
@pytest.mark.parametrize("sizes", [(60, 1400), (1400, 60)], ids=["short-first", "long-first"])
def test_full_send_buffer_loses_nothing(vhost, ring, sizes):
    """Frames wait in the ring while the send buffer is full, and then leave in order, unasked."""
    vhost.backend.set_send_buffer(ONE_FRAME)
    with vhost.hold() as hold:
        sent = ring.send(*(Frame(size) for size in (*sizes, 60, 9000, 1400)))
        assert hold.packets() == 1
        assert ring.outstanding()[-4:] == sent[1:]
    ring.drain()  # Nobody has read the wire yet, whose queue must not count against the buffer.
    assert vhost.arrived() == sent


@zerocopy_on
def test_shared_pages_count_against_the_send_buffer(vhost, ring):
    """A shared frame is charged to the backend with its pages, not just with its copied prefix."""
    vhost.backend.set_send_buffer(20000)
    with vhost.hold(routes.SINK) as hold:
        ring.send(*[Frame(20000, routes.SINK)] * 2)
        assert hold.packets() == 1


@zerocopy_on
@pytest.mark.parametrize(
    ("backend_kind", "earlier"),
    [("tap", 0), ("macvtap", 0), ("tap", 1022)],
    ids=["tap", "macvtap", "last-slot"],
)
def test_retried_frame_stays_shared(vhost, ring, earlier):
    """A retry takes the same pending slot again, counts no error and leaks no reference."""
    ring.send(*[Frame(244, routes.SECOND_SINK)] * earlier, Frame(60, routes.SECOND_SINK))
    vhost.backend.set_send_buffer(ONE_FRAME)
    with vhost.hold(routes.SINK) as hold:
        sent = ring.send(PROBE, PROBE, PROBE)
        ring.kick()
        assert ring.outstanding() == sent
        hold.mark()
        hold.release_marked()
        ring.wait_for(sent[:1])
        assert (ring.outstanding(), hold.packets()) == (sent[1:], 1)
    ring.drain()
    assert ring.returned[-3:] == sent
    assert_balanced(vhost, ring)


@zerocopy_on
def test_dropped_frames_are_returned(vhost, ring, check):
    """Frames that a qdisc discards are returned in order, and are no error."""
    hold = vhost.hold()
    sent = ring.send(*[Frame(lost=True)] * 3)
    check.equal(ring.outstanding(), sent)
    hold.drop()
    ring.drain()
    assert ring.returned == sent
    assert not vhost.backs_off(ring)


@on_and_off
@only("tap")
@pytest.mark.parametrize("flaw", [f for f in Flaw if f is not Flaw.UNMAPPED], ids=lambda f: f.name)
def test_malformed_chain_stops_the_ring(vhost, ring, zerocopy, flaw):
    """A malformed chain raises the error event, and the frames before it still complete."""
    with vhost.hold():
        good, bad = ring.send(Frame(), Frame(flaw=flaw))
        assert ring.failed
        assert ring.outstanding() == ([good, bad] if zerocopy else [bad])
    ring.wait_for([good])


@zerocopy_on
@only("tap")
@pytest.mark.parametrize("pieces", ["few", "many"])
def test_frame_that_xdp_drops_is_returned(vhost, guest, check, pieces):
    """A frame that XDP drops is returned, as copied, also if it had too many pieces to share."""
    guest.require("BPF_SYSCALL")
    backend = vhost.new_backend()
    links.attach_xdp(backend.device, links.XDP_DROP)
    ring = vhost.ring(backend)
    count = 2 if pieces == "few" else guest.max_skb_frags + 1
    ring.send(Frame(cuts=fragments(count, 10), lost=True))
    returned = check.equal(ring.write_off(), [], "the descriptor is lost")
    links.detach_xdp(backend.device)
    if returned:  # vhost counts an error only as it returns a descriptor.
        assert vhost.backs_off(ring)
