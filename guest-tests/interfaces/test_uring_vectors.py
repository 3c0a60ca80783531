"""Sends of several iovecs: SENDMSG_ZC and vectored SEND_ZC, also from a registered buffer."""

import itertools
import socket

import pytest

from zcbed.testing import on
from zcbed.testing.interfaces import Ring, congested, corked, pages_charged_for, require_operation

FIXED = ("fixed-sendmsg", "fixed-vector")
EACH_FORM = pytest.mark.parametrize("form", ["sendmsg", "vector", *FIXED])
FIXED_FORMS = pytest.mark.parametrize("form", FIXED)
SKEW = 100
HUGE = 2 << 20
UIO_MAXIOV = 1024


@pytest.fixture(autouse=True)
def known_to_the_kernel(guest, form):
    """Skips before a flow is made in vain."""
    require_operation(guest, form)


def registered(flow, uring, pages):
    """A buffer that starts and ends inside a page."""
    buffer = flow.buffer(pages * flow.guest.page_size, offset=SKEW)
    uring.register(buffer)
    return buffer


def straddling(flow, buffer, count, size=200):
    """Pieces that each cross a page boundary, against the order of their addresses."""
    starts = (n * flow.guest.page_size - SKEW - size // 2 for n in range(count, 0, -1))
    return [buffer[start : start + size] for start in starts]


def joined(pieces):
    return b"".join(piece.data for piece in pieces)


@on("virtio", family="ipv4")
@EACH_FORM
def test_uring_vector_shares_every_piece_until_the_notification(flow, uring, form):
    """The one notification comes after the release, and a write before it to any piece is sent."""
    pieces = straddling(flow, registered(flow, uring, 4), 4)
    with flow.path.held():
        request = uring.send(flow, pieces, form)
        assert (request.result, uring.notified_so_far()) == (800, [])
        for piece in pieces:
            piece.rewrite()
    assert flow.received() == joined(pieces)
    assert not uring.finish(request)[0].copied


@on("loopback", "virtio-no-sg", family="ipv6")
@pytest.mark.parametrize("form", ["vector", "fixed-sendmsg"])
def test_uring_vector_survives_a_copy(flow, uring, form):
    """Where the path copies, each piece arrives in its place, and the report says so if asked."""
    pieces = straddling(flow, registered(flow, uring, 4), 4)
    request = uring.send(flow, pieces, form)
    assert flow.received() == joined(pieces)
    assert uring.finish(request)[0].copied == flow.expected().copied
    assert not uring.finish(uring.send(flow, pieces, form, ioprio=0))[0].copied


@on("virtio", protocol="tcp", family="ipv4")
@FIXED_FORMS
def test_uring_vector_takes_any_part_of_a_registered_buffer(flow, uring, form):
    """Pieces may start or end on either side of a page boundary, overlap, or span the buffer."""
    buffer, page = registered(flow, uring, 3), flow.guest.page_size
    edges = [n * page - SKEW + step for n in (1, 2, 3) for step in (-1, 0, 1)]
    pieces = [buffer[:1], buffer[-1:], buffer]
    pieces += [piece for edge in edges for piece in (buffer[edge:][:50], buffer[edge - 50 : edge])]
    request = uring.send(flow, pieces, form, socket.MSG_WAITALL)
    assert uring.results(request) == [len(joined(pieces))]
    assert flow.received() == joined(pieces)


@on("virtio", protocol="tcp", family="ipv4")
@FIXED_FORMS
def test_uring_vector_stays_inside_its_registered_buffer(flow, uring, form):
    """One piece that is empty, a byte outside, or in another buffer fails all with EFAULT."""
    memory, other = flow.buffer(1002), flow.buffer(100)
    index, inside = uring.register(memory[1:-1]), memory[1:101]
    uring.register(other)
    for wrong, place in itertools.product((memory[:9], memory[-9:], other, inside[:0]), range(3)):
        pieces = [wrong if n == place else inside for n in range(3)]
        uring.prepare(flow, pieces, form, buf_index=index)
    for unused in (2, 256):
        uring.prepare(flow, [inside], form, buf_index=unused)
    assert [request.result for request in uring.finish()] == ["EFAULT"] * 14
    assert flow.received_so_far() == b""


@on("virtio", protocol="udp", family="ipv4")
@FIXED_FORMS
def test_uring_vector_keeps_a_replaced_buffer_until_its_send_is_over(flow, uring, form):
    """A registered buffer that is removed and unmapped under a vector is released only later."""
    buffer, release = flow.buffer(1000), uring.ledger.issue("buffer release")
    index, pieces = uring.register(buffer, tag=release), [buffer[600:], buffer[:400]]
    with flow.path.held():
        uring.send(flow, pieces, form)
        uring.queues.set_buffer(index, 0, 0)
        buffer.unmap()
        assert (uring.notified_so_far(), release.result) == ([], None)
    assert flow.received() == joined(pieces)
    assert uring.results(release) == [0]


@on("virtio", protocol="tcp", family="ipv4")
@EACH_FORM
def test_uring_vector_resumes_inside_a_piece(flow, uring, form):
    """With MSG_WAITALL a vector goes on where it ran out of room, and is notified once."""
    buffer = flow.buffer(100_000, offset=SKEW)
    uring.register(buffer)
    pieces = [buffer[start : start + 14_001] for start in range(85_000, 0, -14_100)]
    with congested(flow, full=False):
        request = uring.send(flow, pieces, form, socket.MSG_WAITALL)
        assert (uring.notified_so_far(), request.result) == ([], None)
    assert uring.finish(request)[0].result == len(joined(pieces))
    assert flow.received() == joined(pieces)


@on("virtio", protocol="udp", family="ipv4")
@EACH_FORM
def test_uring_vector_fills_a_datagram_and_no_more(flow, uring, form):
    """A datagram takes as many pieces as it has fragments. One across a page counts as two."""
    limit = flow.guest.max_skb_frags
    buffer = registered(flow, uring, limit // 2 + 1)
    pieces = straddling(flow, buffer, limit // 2, 20) + [buffer[:10]] * (limit % 2)
    assert uring.finish(uring.send(flow, [*pieces, buffer[20:30]], form))[0].result == "EMSGSIZE"
    assert not uring.finish(uring.send(flow, pieces, form))[0].copied
    assert flow.received_so_far() == joined(pieces)


@on("virtio", protocol="tcp", family="ipv4")
@FIXED_FORMS
def test_uring_vectors_of_both_kinds_share_a_packet(flow, uring, form):
    """Registered and pinned pieces join one packet in either order, and keep their page counts."""
    pinned = form.removeprefix("fixed-")
    for order in ((form, pinned, form), (pinned, form, pinned)):
        pieces, before = straddling(flow, registered(flow, uring, 6), 6), uring.notified_so_far()
        with flow.path.held():
            with corked(flow):
                for index, each in enumerate(order):
                    assert uring.send(flow, pieces[2 * index :][:2], each).result == 400
            assert uring.notified_so_far() == before
        assert flow.received() == joined(pieces)
        uring.finish()


@on("virtio", protocol="tcp", family="ipv4")
@pytest.mark.parametrize("form", ["vector", *FIXED])
def test_uring_vector_is_charged_unless_it_is_registered(flow, uring, form):
    """A vector costs locked memory by its bytes, not by its count. A registered one costs none."""
    page = flow.guest.page_size
    buffer = flow.buffer(4 * page)
    uring.register(buffer)
    charged = 4 + (0 if form in FIXED else pages_charged_for(flow.guest, 3 * page))
    with flow.path.held():
        uring.send(flow, [buffer[2 * page :], buffer[:page]], form)
        assert uring.locked_pages(guess=charged) == charged
    uring.finish()
    assert uring.locked_pages(guess=4) == 4


@on("virtio", family="ipv4")
@pytest.mark.parametrize("form", ["sendmsg", "vector"])
def test_uring_vector_with_an_unmapped_piece_keeps_nothing(flow, uring, form):
    """A fault in a later piece sends nothing of its packet, and lets go of the pieces before it."""
    sound, unmapped = flow.memory.scattered(2, 100), flow.buffer(100)
    unmapped.unmap()
    assert uring.finish(uring.send(flow, [*sound, unmapped], form))[0].result == "EFAULT"
    with_empty_ones = [sound[0][:0], sound[0], unmapped[:0], sound[1]]
    assert uring.finish(uring.send(flow, with_empty_ones, form))[0].result == 200
    assert flow.received_so_far() == joined(sound)


@on("virtio", protocol="tcp", family="ipv4")
@EACH_FORM
def test_uring_waiting_vectors_keep_their_own_pieces(flow, uring, form):
    """Requests that are alive at once, and reuse the arrays of earlier ones, send their own."""
    buffer = registered(flow, uring, 12)
    for counts in ((1, 2, 9), (12, 1, 3), (2, 12, 1)):
        vectors = [straddling(flow, buffer, count, 20 + 2 * count) for count in counts]
        for pieces in vectors:
            link = 0 if pieces is vectors[-1] else Ring.IO_LINK
            uring.prepare(flow, pieces, form, socket.MSG_WAITALL, flags=link)
        uring.finish()
        assert flow.received() == b"".join(map(joined, vectors))


@pytest.mark.slow
@on("virtio", protocol="tcp", family="ipv4")
@EACH_FORM
def test_uring_vector_has_up_to_uio_maxiov_pieces(flow, uring, form):
    """The longest vector crosses many packets with one notification, and a longer is refused."""
    buffer = registered(flow, uring, 3)
    pieces = [buffer[start : start + 5] for start in range(0, 10 * (UIO_MAXIOV + 1), 10)]
    # The errno depends on whether the iovecs or the rest of a msghdr are checked first.
    assert uring.finish(uring.send(flow, pieces, form))[0].result in ("EINVAL", "EMSGSIZE")
    request = uring.send(flow, pieces[1:], form, socket.MSG_WAITALL)
    assert uring.finish(request)[0].result == 5 * UIO_MAXIOV
    assert flow.received() == joined(pieces[1:])


@pytest.mark.slow
@on("virtio", "loopback", family="ipv4")
@FIXED_FORMS
def test_uring_vector_from_registered_huge_pages(trial, flow, uring, form):
    """Pieces from inside a registered huge page, and across into the next, arrive intact."""
    region = trial.huge_pages(2)
    uring.register(region[flow.guest.page_size :])
    pieces = [region[start:][:300] for start in (HUGE + 5000, HUGE - 100, HUGE // 2 + 4000)]
    for piece in pieces:
        piece.rewrite()
    request = uring.send(flow, pieces, form, socket.MSG_WAITALL)
    assert uring.finish(request)[0].result == 900
    assert flow.received() == joined(pieces)
