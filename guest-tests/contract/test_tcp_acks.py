"""TCP against a peer that the test plays: a send completes when it is acknowledged and unused."""

import random
import socket

import pytest

from zcbed.testing import MSG_ZEROCOPY, MSS, PLAIN, Completion, ids, on

pytestmark = on("virtio", protocol="tcp")


@pytest.fixture
def peer(trial, cell):
    return trial.scripted(cell.family)


def send_segment(peer, kind, size=MSS):
    """One packet: `z` flagged, `p` plain, `m` plain and then flagged, `n` the reverse."""
    parts = {"z": "z", "p": "p", "m": "pz", "n": "zp"}[kind]
    for index, part in enumerate(parts, 1):
        more = socket.MSG_MORE if index < len(parts) else 0
        peer.send(size // len(parts), (MSG_ZEROCOPY if part == "z" else PLAIN) | more)


@pytest.mark.parametrize("size", [1, MSS, 8 * MSS, 200_000])
def test_completion_needs_the_last_byte_acknowledged(peer, size):
    """A send completes with the ACK of its last byte, and not one byte sooner."""
    size = max(size, peer.path.least_shared)
    peer.send(peer.buffer(size, offset=3))
    peer.expect_completed()
    peer.acknowledge_up_to(size - 1)
    peer.expect_completed()
    peer.acknowledge(size)
    assert peer.completions() == [Completion(0, 0, copied=False)]


def test_ack_completes_exactly_the_sends_it_covers(peer):
    """Each ACK completes the sends that end at or before it."""
    peer.send_apart([MSS] * 5)
    for offset, due in ((500, []), (1000, [0]), (2999, [1]), (4001, [2, 3]), (5000, [4])):
        peer.acknowledge(offset)
        peer.expect_completed(*due)


@pytest.mark.parametrize("window", [384, 3072])
def test_send_split_by_the_window_completes_with_its_last_part(trial, cell, window):
    """When TCP splits a packet to fit the window, both halves keep the send pending."""
    peer = trial.scripted(cell.family, window=window)
    size = 3 * window
    peer.send(size)
    while peer.transmitted() < size:
        peer.acknowledge(peer.transmitted())
        peer.expect_completed()
    peer.acknowledge(size - 1)
    peer.expect_completed()
    peer.acknowledge(size)
    assert peer.completions() == [Completion(0, 0, copied=False)]


def test_closed_window_keeps_the_pages(trial, cell):
    """Data that waits for the window is neither complete nor copied."""
    peer = trial.scripted(cell.family, window=0)
    buffer = peer.buffer(MSS)
    peer.send(buffer)
    peer.expect_completed()
    new = buffer.rewrite()
    peer.acknowledge_up_to(MSS)
    assert peer.completions() == [Completion(0, 0, copied=False)]
    assert peer.segments() == [(0, new)]


@pytest.mark.parametrize("acknowledged", [(8000,), (3000, 8000), (1, 4500, 7999, 8000)], ids=str)
def test_ack_does_not_complete_while_a_clone_is_queued(peer, acknowledged):
    """An acknowledged send stays pending while its packet is still in a qdisc."""
    with peer.path.held():
        peer.send(8000)
        for offset in acknowledged:
            peer.acknowledge(offset)
            peer.expect_completed()
        assert peer.unacknowledged() == 0
    assert peer.completions() == [Completion(0, 0, copied=False)]


def test_partly_acknowledged_send_outlives_its_clone(peer):
    """Trimming a packet whose clone is queued leaves the rest a reference of its own."""
    with peer.path.held():
        peer.send(8000)
        peer.acknowledge(3000)
    peer.expect_completed()
    peer.acknowledge(8000)
    assert peer.completions() == [Completion(0, 0, copied=False)]


@pytest.mark.parametrize("sends", [[MSS] * 5, [5 * MSS]], ids=["five-sends", "one-send"])
def test_ack_does_not_complete_while_a_retransmission_is_queued(peer, sends):
    """A send stays pending while a retransmission of it is in a qdisc."""
    peer.send_apart(sends)
    peer.path.barrier()
    with peer.path.held() as hold:
        peer.acknowledge(0, sack=[(MSS, 5 * MSS)])
        assert hold.packets() == 1
        peer.acknowledge(5 * MSS)
        peer.expect_completed(*range(1, len(sends)))
    assert peer.completions() == [Completion(0, 0, copied=False)]
    assert peer.retransmission(0) == peer.sent[0][:MSS]


def test_retransmission_reads_the_pages_again(peer):
    """TCP keeps no copy: a lost segment is sent again from the application's buffer."""
    buffer = peer.buffer(6 * MSS)
    peer.send(buffer)
    peer.path.barrier()
    new = buffer.rewrite()
    peer.acknowledge(MSS + 10, sack=[(2 * MSS, 6 * MSS)])
    assert peer.retransmission(MSS + 10) == new[MSS + 10 : 2 * MSS]
    peer.expect_completed()
    peer.acknowledge(6 * MSS)
    assert peer.completions() == [Completion(0, 0, copied=False)]


@pytest.mark.parametrize("kinds", ["zzzzz", "zpzpz", "ppmpp", "pmmnp", "pnpmz", "zmzpn"])
def test_sack_completes_nothing(peer, kinds):
    """Selectively acknowledged data may be needed again, and merging it moves no completion."""
    for kind in kinds:
        send_segment(peer, kind)
    for end in range(2, 6):
        peer.acknowledge(0, sack=[(MSS, end * MSS)])
        peer.expect_completed()
    for count in range(1, 6):
        # The block stays, or TCP would take the peer to have dropped it.
        peer.acknowledge(count * MSS, sack=[(count * MSS, 5 * MSS)] if count < 5 else [])
        peer.expect_completed(*range(count - kinds[:count].count("p")))


@pytest.mark.parametrize("kinds", ["zz", "pm", "mp", "zp", "pz", "nm"])
def test_collapsed_retransmission_keeps_each_send_pending(peer, kinds):
    """Joining small lost packets for retransmission completes none early, and none late."""
    for kind in kinds:
        send_segment(peer, kind, 200)
    peer.send(4 * MSS, PLAIN)
    peer.path.barrier()
    peer.acknowledge(0, sack=[(400, 400 + 4 * MSS)])
    peer.retransmission(200)
    peer.expect_completed()
    for count in (1, 2):
        peer.acknowledge(count * 200, sack=[(400, 400 + 4 * MSS)])
        peer.expect_completed(*range(count - kinds[:count].count("p")))


@pytest.mark.parametrize("seed", range(3))
def test_random_acks_complete_exactly_what_they_cover(peer, seed):
    """Whatever the mix of packets, ACKs and SACKs, a send completes with its last byte's ACK."""
    rng, ends, total = random.Random(f"{seed} {peer.family}"), [], 0
    for _ in range(8):
        kind, size = rng.choice("zzpmn"), rng.choice((200, MSS, 1400, 4 * MSS))
        send_segment(peer, kind, size if kind in "zp" else min(size, MSS))
        total = sum(map(len, peer.sent))
        if kind != "p":
            ends.append(total)
    for offset in [*sorted(rng.sample(range(total), 4) + rng.sample(ends, 2)), total]:
        start = rng.randrange(offset, total + 1)
        peer.acknowledge(offset, sack=[(start, total)] if offset < start < total else [])
        peer.expect_completed(*(id_ for id_, end in enumerate(ends) if end <= offset))


def open_for_an_mtu_probe(trial, cell, flags):
    """Queue two small sends in one packet, and a large one in the next, then open the window."""
    trial.set_sysctl(trial.path.sender, "net.ipv4.tcp_mtu_probing", 2)
    peer = trial.scripted(cell.family, window=0, mss=1400)
    buffers = [peer.buffer(500) for _ in flags]
    peer.send_each(buffers, [each | socket.MSG_MORE for each in flags])
    peer.send(600_000)
    peer.acknowledge(0, window=1 << 16)
    return peer, buffers


def test_mtu_probe_keeps_its_sends_pending(trial, cell, check):
    """Data that TCP gathers into a path MTU probe is either copied or still pending."""
    peer, buffers = open_for_an_mtu_probe(trial, cell, [MSG_ZEROCOPY] * 2)
    sizes = [len(data) for _, data in peer.segments()]
    assert sizes[0] > sizes[1], "TCP sent no probe"
    freed = ids(peer.completed_so_far())
    for id_, buffer in enumerate(buffers):
        if id_ in freed:
            buffer.fill(b"B")
    peer.acknowledge(0, sack=[(sizes[0], sum(sizes))])
    contents = {b"".join(peer.sent)[:1000]: "as sent", b"B" * 1000: "as reused"}
    again = contents.get(peer.retransmission(0)[:1000], "garbled")
    check.equal(
        again, "as sent", "the probe was sent again from buffers that had been reported free"
    )


@on("virtio", protocol="tcp", family="ipv4")
def test_mtu_probe_does_not_take_charged_pages_for_pure_ones(trial, cell):
    """A packet that is charged to TCP's memory keeps its pages and its charge beside a pure one."""
    peer, _ = open_for_an_mtu_probe(trial, cell, [PLAIN, MSG_ZEROCOPY])
    sizes = [len(data) for _, data in peer.segments()]
    peer.read_completions()  # This overwrites what is reported free.
    peer.acknowledge(0, sack=[(sizes[0], sum(sizes))])
    assert peer.retransmission(0)[:1000] == b"".join(peer.sent)[:1000]
