"""TCP at the end of net.ipv4.tcp_mem, where a send gets only what its socket has reserved."""

import contextlib
import functools
import socket
import struct
import termios

import pytest

from zcbed.testing import MSG_ZEROCOPY, MSS, PLAIN, Completion, GuestError, ids, on
from zcbed.testing.interfaces import pages_charged_for, vmsplice

pytestmark = on("virtio", protocol="tcp", family="ipv4")

TCP_MEM = "net.ipv4.tcp_mem"
PACKET = 32 << 10
SHAPES = {"pure": (), "plain-first": (PLAIN,), "mixed": (MSG_ZEROCOPY, PLAIN)}


@pytest.fixture
def exhausted(trial, cell):
    """A block in which TCP is far above its hard limit, whatever each CPU keeps to itself."""
    ballast, shared = trial.scripted(cell.family, window=0), trial.guest.initial_namespace
    ballast.send(trial.memory.map(3 << 20), PLAIN)

    @contextlib.contextmanager
    def block():
        limits = shared.sysctl(TCP_MEM)
        shared.set_sysctl(TCP_MEM, "1 1 1")
        try:
            yield
        finally:
            shared.set_sysctl(TCP_MEM, limits)

    return block


@pytest.fixture
def peer(trial, cell):
    """Its window is closed, so all that it is given stays queued."""
    return trial.scripted(cell.family, window=0)


@pytest.fixture
def pure_packets(kernel):
    if kernel.version < (5, 16):
        pytest.skip("the kernel charges TCP for the user's pages (before 5.16)")


def deliver(peer):
    """Acknowledge everything, and see that no id is missing or over."""
    peer.acknowledge_up_to(sum(map(len, peer.sent)))
    peer.completions()
    peer.send(MSS)
    peer.acknowledge_up_to(sum(map(len, peer.sent)))
    assert ids(peer.completions()) == [peer.ledger.next_id - 1]


def test_pure_packet_needs_no_tcp_memory(pure_packets, peer, exhausted):
    """An idle socket gets a packet whatever the limit, and the user's pages in it cost nothing."""
    with exhausted():
        peer.send_each([PACKET // 2] * 2)
        peer.acknowledge_up_to(PACKET - 1)
        peer.expect_completed()
        peer.acknowledge(PACKET)
        assert peer.completions() == [Completion(0, 1, copied=False)]


@pytest.mark.parametrize("way", ["copy", "splice"])
def test_refused_downgrade_leaves_the_packet_pure(pure_packets, peer, exhausted, way):
    """Other bytes join a pure packet only once its pages are charged, and until then get EAGAIN."""
    peer.send(PACKET)
    peer.socket.ioctl(termios.FIONBIO, struct.pack("i", 1))
    append = functools.partial(peer.send, 100, PLAIN)
    if way == "splice":
        append = functools.partial(vmsplice, peer, 100)
    before = peer.socket.memory()
    with exhausted():
        for _ in range(2):
            with pytest.raises(GuestError, match="EAGAIN"):
                append()
            assert peer.socket.memory() == before
        peer.send(100)
    append()
    assert peer.socket.memory().fwd_alloc >= 0
    deliver(peer)


def test_pages_join_copied_bytes_only_with_tcp_memory(peer, exhausted):
    """In a packet with copied bytes the user's pages are charged, so without a reserve: EAGAIN."""
    peer.send(2 * peer.guest.page_size, PLAIN)
    with exhausted():
        peer.try_send(PACKET, PLAIN)  # Takes what the socket has reserved.
        before = peer.socket.memory()
        assert peer.try_send(PACKET) == "EAGAIN"
        assert peer.socket.memory() == before
    deliver(peer)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "flags", [0, pytest.param(socket.MSG_EOR, marks=pytest.mark.slow)], ids=["append", "apart"]
)
def test_send_without_tcp_memory_is_short_or_uses_no_id(peer, exhausted, check, shape, flags):
    """A send that gets some memory has one id, one that gets none has none, and none overdraws."""
    for its_flags in SHAPES[shape]:
        peer.send(101, its_flags)
    buffer = peer.buffer(PACKET + 1)
    with exhausted():
        outcomes, least = [], 0
        while len(outcomes) < 40 and outcomes[-2:] != ["EAGAIN"] * 2:
            outcomes.append(peer.try_send(buffer, MSG_ZEROCOPY | flags))
            least = min(least, peer.socket.memory().fwd_alloc)
        assert outcomes == ["sent"] * (len(outcomes) - 2) + ["EAGAIN"] * 2
        check.equal(least // peer.guest.page_size, 0, "sk_forward_alloc is negative")
        peer.expect_completed()
    deliver(peer)


def test_send_that_waits_for_tcp_memory_has_one_id(peer, exhausted):
    """A blocking send goes on when the limit is lifted, and completes once, with its last byte."""
    peer.send(101, PLAIN)
    buffer = peer.buffer(size := 16 * PACKET)  # More packets than a reserved page has room for.
    with exhausted():
        arguments = (peer.socket.fd, buffer.address, size, MSG_ZEROCOPY, None, 0)
        sending = peer.guest.agent.start("sendto", *arguments)
        assert sending.blocks()
    sending.finish()  # sk_stream_wait_memory() tries again within 0.2 s.
    assert peer.record(sending, [buffer], MSG_ZEROCOPY) == size
    peer.acknowledge_up_to(100 + size)
    peer.expect_completed()
    peer.acknowledge(101 + size)
    assert peer.completions() == [Completion(0, 0, copied=False)]


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_queued_data_drains_without_tcp_memory(peer, exhausted, shape):
    """TCP splits and trims packets by force, and each part keeps its send pending."""
    for flags in SHAPES[shape]:
        peer.send(101, flags)
    peer.send(12 * MSS)
    total = sum(map(len, peer.sent))
    with exhausted():
        peer.acknowledge(0, window=3 * MSS)
        while peer.transmitted() < total:
            peer.acknowledge(peer.transmitted() - 1)
            peer.expect_completed()
        peer.acknowledge(total)
        assert ids(peer.completions()) == list(range(peer.ledger.next_id))


@pytest.mark.slow
def test_orphan_without_tcp_memory_is_reset(trial, cell, exhausted):
    """Out of memory, close frees unsent pages at once, and those in a qdisc when they have left."""
    peer = trial.scripted(cell.family, window=1024)
    with peer.path.held():
        peer.send_each([MSS, PACKET], MSG_ZEROCOPY | socket.MSG_EOR)
        with exhausted():
            peer.close()
        trial.expect_locked(pages_charged_for(trial.guest, MSS))
