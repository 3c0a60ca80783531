"""Many io_uring notifications at once: linked behind one packet, and beyond the room in the CQ."""

import socket

import pytest

from zcbed.testing import MSS, abi, on
from zcbed.testing.interfaces import OPERATIONS, Ring, corked

pytestmark = on("virtio", protocol="tcp", family="ipv4")


def test_uring_corked_sends_leave_as_one_packet(flow, uring, kernel):
    """Small sends under TCP_CORK are linked into one packet, as plain ones would join."""
    with flow.path.held() as hold:
        with corked(flow):
            uring.results(*(uring.prepare(flow, 100, operation) for operation in OPERATIONS))
        flow.path.barrier()
        packets = hold.packets()
    if packets > 1 and kernel.version < (6, 10):
        pytest.skip("the kernel lacks linked io_uring notifications (6.10)")
    assert packets == 1


@pytest.mark.parametrize(
    "protocol", ["tcp", pytest.param("udp", marks=pytest.mark.slow)], ids=["linked", "apart"]
)
def test_uring_notifications_overflow_the_queue(trial, path, uring, protocol):
    """Hundreds of notifications that find the CQ full are kept, each behind its own result."""
    flow, count = trial.flow(protocol, "ipv4"), 300
    pool, requests = flow.buffer(count * 2), []
    # TCP joins adjacent bytes into one fragment, so that one packet links all notifications.
    flags = socket.MSG_MORE if protocol == "tcp" else 0
    with path.held():
        for half in (pool[:count], pool[count:]):
            requests += [
                uring.prepare(flow, half[at:][:2], "send", flags) for at in range(0, count, 2)
            ]
            uring.queues.queue_enter().result()  # Unlike submit(), this reads no CQE.
        flow.cork(False)
    flow.wait_until_idle()
    uring.finish()
    assert [request.result for request in requests] == [2] * count
    assert flow.received() == pool.data


@pytest.mark.parametrize("ending", ["acknowledged", pytest.param("reset", marks=pytest.mark.slow)])
def test_uring_chain_outlasts_the_parts_of_its_packet(trial, cell, uring, ending):
    """When TCP splits a packet of linked sends, none is notified before its bytes are done with."""
    peer = trial.scripted(cell.family, window=0)
    pool, size = peer.buffer(6 * MSS), 150
    with corked(peer):
        requests = [uring.prepare(peer, pool[at:][:size]) for at in range(0, len(pool), size)]
        assert uring.results(*requests) == [size] * len(requests)
    peer.acknowledge(0, window=2048)
    while peer.transmitted() < len(pool):
        peer.acknowledge(peer.transmitted())
        assert set(uring.notified_so_far()) <= set(requests[: peer.acknowledged // size])
    if ending == "reset":
        peer.reset()
    else:
        peer.acknowledge(len(pool))
    uring.finish()


def test_uring_send_resumes_behind_another_chain(trial, cell):
    """Linked sends that wait for room, and then meet a third's packet, wait for all their bytes."""
    peer, worker = trial.scripted(cell.family, window=0), trial.worker()
    uring, limit = Ring(trial, worker, Ring.DEFER_TASKRUN), trial.guest.max_skb_frags
    pool = trial.memory.buffer(20 * (limit + 3), process=worker)
    pieces = [pool[at:][:10] for at in range(0, len(pool), 20)]
    peer.socket.set_option(socket.SOL_SOCKET, socket.SO_SNDBUF, 0)
    # The first uses up a packet's fragments. The second is linked to it before it finds that out.
    head = uring.send(peer.socket, pieces, "sendmsg", socket.MSG_WAITALL)
    linked = uring.send(peer.socket, 100)
    assert (head.result, linked.result) == (None, None)
    peer.socket.set_option(socket.SOL_SOCKET, abi.SO_SNDBUFFORCE, 1 << 24)
    peer.socket.send(b"apart", socket.MSG_EOR)  # Or the third would join their chain.
    third = uring.send(peer.socket, 100)  # Deferred retries come after a submission.
    assert uring.results(head, linked, third) == [10 * len(pieces), 100, 100]

    peer.acknowledge(0, window=8 * MSS)
    segments = peer.segments()
    peer.sent.append(stream := b"".join(segment.data for segment in segments))
    assert len(stream) == head.result + len(b"apart") + 200
    for offset, data in segments:
        peer.acknowledge(end := offset + len(data))
        for request in uring.notified_so_far():
            assert all(piece.data in stream[:end] for piece in request.buffers), request
    assert all(piece.data in stream for request in uring.finish() for piece in request.buffers)
