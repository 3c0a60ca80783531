"""Many io_uring notifications at once: linked behind one packet, and beyond the room in the CQ."""

import socket

import pytest

from zcbed.testing import MSS, on
from zcbed.testing.interfaces import corked

pytestmark = on("virtio", protocol="tcp", family="ipv4")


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
