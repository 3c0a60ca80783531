"""Each way in which TCP cuts, joins or sends again what it has queued."""

import itertools
import random
import socket

import pytest

from zcbed.testing import MSG_ZEROCOPY, MSS, PLAIN, Completion, Device, abi, ids, on
from zcbed.testing.interfaces import vmsplice

pytestmark = on("virtio", protocol="tcp", family="ipv4")

SEND_QUEUE, REPAIR_OFF_SILENTLY = 2, -1
MIRROR = 1
"""The mark with which holders.toml clones a packet to dummy0."""


def expect_completion_at(peer, end):
    """The only send is pending until byte `end`."""
    # In recovery, TCP sends what this ACK leaves at once.
    peer.acknowledge_up_to(end - peer.path.least_shared)
    peer.expect_completed()
    peer.acknowledge(end)
    assert peer.completions() == [Completion(0, 0, copied=False)]


def await_resent(peer, offset, data):
    """Wait for a segment that has the present bytes of `offset`."""

    def seen():
        return any(
            at <= offset < at + len(s) and data[at:].startswith(s) for at, s in peer.segments()
        )

    peer.guest.patience.until(seen, f"byte {offset} was not sent again from the user's pages")


@pytest.mark.parametrize("cause", ["timeout", pytest.param("reneging", marks=pytest.mark.slow)])
def test_timer_retransmits_from_the_pages(trial, cell, cause):
    """After a timeout TCP cuts off one segment and reads it again, even one that was SACKed."""
    peer = trial.scripted(cell.family, hasty=True)
    buffer = peer.buffer(4 * MSS, offset=3000)
    peer.send(buffer)
    if cause == "reneging":
        peer.acknowledge(0, sack=[(MSS, 4 * MSS)])
    new = buffer.rewrite()
    peer.acknowledge(MSS)
    await_resent(peer, MSS, new)
    expect_completion_at(peer, 4 * MSS)


@pytest.mark.slow
def test_window_probe_leaves_the_rest_pending(trial, cell):
    """When the timer cuts a packet to fit a tiny window, the send waits for the rest too."""
    peer = trial.scripted(cell.family, window=4096, hasty=True)
    # Far less than half the largest window seen, so that only the probe timer sends.
    peer.acknowledge(0, window=128)
    peer.send(MSS)
    trial.guest.patience.until(peer.segments, "TCP sends no window probe")
    assert peer.segments()[0] == (0, peer.sent[0][:128])
    expect_completion_at(peer, MSS)


@pytest.mark.slow
@on("virtio", protocol="tcp")
def test_smaller_path_mtu_cuts_the_pages_anew(own_path, trial, cell):
    """Segments that a router found too big leave again, smaller, and complete with their ACK."""
    peer = trial.scripted(cell.family, mss=1400)
    peer.path.spoiled = True  # The route remembers.
    buffer = peer.buffer(5 * 1400, offset=4000)
    peer.send(buffer)
    peer.path.barrier()
    new = buffer.rewrite()
    peer.report_too_big(1280)
    await_resent(peer, 0, new)
    assert len(peer.retransmission(0)) < 1280
    expect_completion_at(peer, len(buffer))


@on("holders.toml", protocol="tcp", family="ipv4")
@pytest.mark.parametrize("last", ["first", pytest.param("again", marks=pytest.mark.slow)])
def test_retransmission_beside_a_twin_has_its_own_reference(trial, cell, last):
    """A packet whose twin is still queued is sent again as a pskb_copy(); both delay the send."""
    peer = trial.scripted(cell.family)
    mirror = Device(peer.path.sender, "dummy0")
    with peer.path.held(device=mirror) as twin:
        for mark, size, flags in ((MIRROR, MSS, MSG_ZEROCOPY), (0, 4 * MSS, PLAIN)):
            peer.socket.set_option(socket.SOL_SOCKET, socket.SO_MARK, mark)
            peer.send(size, flags)
        peer.path.barrier()
        with peer.path.held(device=peer.path.nic_device) as again:
            peer.acknowledge(0, sack=[(MSS, 5 * MSS)])
            assert (twin.packets(), again.packets()) == (1, 1)
            peer.acknowledge(5 * MSS)
            (again if last == "first" else twin).release()
            peer.expect_completed()
    assert peer.completions() == [Completion(0, 0, copied=False)]


def test_repaired_queue_is_shared_until_its_ack(trial, cell):
    """Data queued under TCP_REPAIR is read from the pages, by a peek and by a retransmission."""
    peer = trial.scripted(cell.family)
    peer.socket.set_option(socket.IPPROTO_TCP, abi.TCP_REPAIR, 1)
    peer.socket.set_option(socket.IPPROTO_TCP, abi.TCP_REPAIR_QUEUE, SEND_QUEUE)
    buffer = peer.buffer(5 * MSS)
    peer.send(buffer)
    new = buffer.rewrite()
    assert peer.socket.receive(5 * MSS, socket.MSG_PEEK).data == new
    peer.socket.set_option(socket.IPPROTO_TCP, abi.TCP_REPAIR, REPAIR_OFF_SILENTLY)
    assert peer.segments() == []
    # RACK ignores a SACK of repaired data within the least RTT, but never one of new data.
    peer.send(MSS, PLAIN)
    peer.path.barrier()
    peer.acknowledge(0, sack=[(MSS, 6 * MSS)])
    await_resent(peer, 0, new)
    expect_completion_at(peer, 5 * MSS)


def send_any(peer, rng):
    """Make a send of a random kind and shape."""
    size = rng.choice((1, 300, MSS, MSS + 1, 3 * MSS, 4096))
    kind = rng.choice(("flagged", "flagged", "scattered", "plain", "spliced"))
    ending = rng.choice((0, 0, socket.MSG_EOR))
    if kind == "spliced":
        vmsplice(peer, size)
    elif kind == "scattered":
        peer.send(peer.memory.scattered(rng.randrange(2, 20), 150), MSG_ZEROCOPY | ending)
    else:
        buffer = peer.buffer(size, rng.choice((0, 4095)))
        peer.send(buffer, (PLAIN if kind == "plain" else MSG_ZEROCOPY) | ending)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] if seed > 1 else []) for seed in range(16)]
)
def test_no_recovery_completes_a_send_early(trial, cell, seed):
    """However windows, ACKs and SACKs cut and join any kind of send, none completes too soon."""
    rng, ends = random.Random(seed), {}
    peer = trial.scripted(cell.family, window=rng.choice((0, 2048, 8192)))
    for _ in range(10):
        id_ = peer.ledger.next_id
        send_any(peer, rng)
        if peer.ledger.next_id > id_:
            ends[id_] = sum(map(len, peer.sent))
    total, edges = sum(map(len, peer.sent)), list(itertools.accumulate(map(len, peer.sent)))
    for _ in range(10):
        flight = range(peer.acknowledged, peer.transmitted() + 1)
        points = {*(edge for edge in edges if edge in flight), *rng.choices(flight, k=4)}
        offset, *rest = sorted(rng.sample(sorted(points), min(len(points), 5)))
        blocks = list(zip(rest[::2], rest[1::2], strict=False))
        peer.acknowledge(offset, sack=blocks[::-1], window=rng.choice((2048, 4096, 16384)))
        early = [id_ for id_ in ids(peer.completed_so_far()) if ends[id_] > offset]
        assert early == [], f"completed at the ACK of byte {offset}"
        if blocks and rng.random() < 0.7:
            peer.acknowledge(blocks[-1][1])
    peer.acknowledge_up_to(total)
    assert not any(completion.copied for completion in peer.completions())
