"""When io_uring notifies a zerocopy send, and what the notification says."""

import socket

import pytest

from zcbed.interfaces.mixing import corked
from zcbed.interfaces.uring import IOSQE_ASYNC, OPERATIONS, POLL_FIRST, Ring
from zcbed.interfaces.uring_queues import DEFER_TASKRUN
from zcbed.net.capture import packet_socket
from zcbed.testing import PLAIN, Lane, ids, on

PATHS = ("virtio", "loopback", "virtio-no-sg", "virtio-no-csum", "ipsec-transport")


@on(*PATHS)
def test_uring_usage_report_follows_the_path(flow, ring):
    """REPORT_USAGE says zerocopy or copied as ee_code would, and the data arrives intact."""
    for segments in ("one", "many"):
        expected = flow.expected(segments)
        for operation in OPERATIONS:
            buffer = flow.shaped_buffer(segments, count=4, offset=4000)
            (request,) = ring.finish(ring.send(flow, buffer, operation))
            if expected.result == "refused":
                assert request.result == "EIO", expected.reason
            else:
                assert (request.result, request.copied) == (len(buffer), expected.copied), request
    assert flow.received() == b"".join(flow.sent)


@on("virtio")
def test_uring_shares_pages_until_the_notification(flow, ring, operation):
    """The result comes at once, the notification after the release; a write between is sent."""
    buffer = flow.shaped_buffer("many", count=3, offset=100)
    with flow.path.held():
        request = ring.send(flow, buffer, operation)
        assert ring.results(request) == [len(buffer)]
        assert ring.notified_so_far() == []
        new = buffer.rewrite()
    assert flow.received() == new
    assert not ring.finish(request)[0].copied


@on("virtio-no-sg", "virtio-no-csum", protocol="udp")
def test_uring_notifies_a_copy_made_in_the_send_at_once(flow, ring):
    """Unlike MSG_ZEROCOPY, a datagram that was copied in the send is notified while it is held."""
    with flow.path.held():
        requests = [ring.prepare(flow, 1000, operation) for operation in OPERATIONS]
        assert all(request.copied for request in ring.finish(*requests))
    assert flow.received() == b"".join(flow.sent)


@on("virtio", family="ipv4")
def test_uring_reports_usage_only_on_request_and_only_its_own(flow, ring):
    """Each report is about its own send, and without REPORT_USAGE a copy leaves res at 0."""
    assert not ring.finish(ring.send(flow, 1000))[0].copied
    with packet_socket(flow.guest, flow.path.device, reject_all=True):
        for operation in OPERATIONS:
            assert ring.finish(ring.send(flow, 1000, operation))[0].copied
            assert not ring.finish(ring.send(flow, 1000, operation, ioprio=0))[0].copied
    for operation in OPERATIONS:
        assert not ring.finish(ring.send(flow, 1000, operation))[0].copied
    assert ring.finish(ring.send(flow, 0))[0].copied
    assert flow.received() == b"".join(flow.sent)


@on("virtio")
def test_uring_is_independent_of_so_zerocopy(new_flow, ring):
    """A ring needs no SO_ZEROCOPY, and with it uses no id and leaves the error queue empty."""
    flow = new_flow(opt_in=False)
    for opt_in in (False, True):
        flow.opt_in(opt_in)
        for operation in OPERATIONS:
            assert not ring.finish(ring.send(flow, 1000, operation))[0].copied
    assert flow.completed_so_far() == []
    flow.send(1000)
    assert ids(flow.completions()) == [0]


@on("virtio", family="ipv4")
def test_uring_notifies_an_empty_send(flow, ring):
    """An empty send, which uses no id under MSG_ZEROCOPY, is notified like any other."""
    requests = ring.finish(ring.prepare(flow, 0), ring.prepare(flow, 0, "sendmsg"))
    assert [(request.result, request.notified) for request in requests] == [(0, True)] * 2


@on("virtio", protocol="udp")
def test_uring_sends_to_an_address(new_flow, ring):
    """An unconnected socket sends to the request's address, also when the request is deferred."""
    flow = new_flow(connect=False)
    for operation in OPERATIONS:
        for deferral in ({}, {"flags": IOSQE_ASYNC}, {"ioprio": POLL_FIRST}):
            request = ring.send(flow, 1000, operation, address=flow.peer_address, **deferral)
            assert ring.results(request) == [1000]
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="udp", family="ipv4")
def test_uring_notifications_overtake_a_held_one(flow, ring, operation):
    """Notifications come as packets are freed, and user_data tells which is which."""
    with flow.path.held():
        first = ring.send(flow, 1000, operation)
        flow.use_lane(Lane.BYPASS)
        second = ring.send(flow, 1000, operation)
        ring.finish(second)
        assert ring.notified_so_far() == [second]
    ring.finish(first)
    assert ring.ledger.notified == [second, first]


@on("virtio", family="ipv4")
def test_uring_worker_thread_sends_without_copying(flow, ring, operation):
    """A send that io-wq makes is notified once, after its result and after the release."""
    buffer = flow.buffer(1000)
    with flow.path.held():
        assert ring.results(ring.send(flow, buffer, operation, flags=IOSQE_ASYNC)) == [1000]
        assert ring.notified_so_far() == []
        new = buffer.rewrite()
    assert flow.received() == new


@on("virtio", protocol="udp", family="ipv4")
def test_uring_notifies_a_dropped_datagram(flow, ring):
    """A datagram that is dropped on its way out gives its buffer back."""
    with flow.path.held() as hold:
        ring.results(*(ring.prepare(flow, 1000, operation) for operation in OPERATIONS))
        hold.drop()
    assert [request.notified for request in ring.finish()] == [True] * 3
    assert flow.received_so_far() == b""


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_keeps_the_pages_for_a_retransmission(flow, ring, operation):
    """A lost segment is not notified, and its retransmission reads the buffer again."""
    buffer = flow.buffer(1000)
    with flow.path.held() as hold:
        ring.send(flow, buffer, operation)
        hold.drop()
    assert ring.notified_so_far() == []
    new = buffer.rewrite()
    flow.send_each([1000] * 4, PLAIN | socket.MSG_EOR)
    assert flow.received() == new + b"".join(flow.sent[1:])


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_waits_for_both_halves_of_a_split_packet(flow, ring, operation):
    """When TCP splits a packet, the notification waits for the part that stays behind."""
    sent_now = 3 * flow.segment_size()
    buffer = flow.buffer(sent_now + 500, offset=100)
    with corked(flow):
        ring.send(flow, buffer, operation)
        assert flow.received(sent_now) == buffer.data[:sent_now]
        assert ring.notified_so_far() == []
        new = buffer[sent_now:].rewrite()
    assert flow.received() == new


@on("virtio", protocol="tcp")
def test_uring_notifies_every_send_that_shares_a_packet(flow, ring, operation):
    """Corked sends, more than one packet has fragments for, are each notified after it left."""
    with flow.path.held():
        with corked(flow):
            requests = [ring.prepare(flow, 30, operation) for _ in range(40)]
            assert ring.results(*requests) == [30] * 40
        assert ring.notified_so_far() == []
    ring.finish()
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_waits_for_a_send_that_outlasts_a_shared_packet(flow, ring):
    """A send that starts in another's packet and ends in its own is notified after both."""
    parts = [flow.buffer(20) for _ in range(60)]
    with corked(flow):
        ring.send(flow, 100)
        second = ring.send(flow, parts, "sendmsg")
        assert flow.received(100) == flow.sent[0]
        assert second not in ring.notified_so_far()
        new = parts[-1].rewrite()
    assert flow.received() == flow.sent[1][:-20] + new


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_reports_zerocopy_for_an_appended_send(flow, ring):
    """A send whose pages went out in another's packet is not reported as copied."""
    buffer = flow.buffer(100)
    with corked(flow):
        ring.send(flow, 100)
        appended = ring.send(flow, buffer)
        new = buffer.rewrite()
    assert flow.received()[100:] == new
    assert not ring.finish(appended)[0].copied, "a send that shared its pages is reported as copied"


@on("loopback", protocol="tcp", family="ipv4")
def test_uring_reports_the_copy_of_a_shared_packet_to_every_send(flow, ring):
    """When a packet is copied, all the sends in it say so."""
    with corked(flow):
        ring.results(*(ring.prepare(flow, 100, operation) for operation in OPERATIONS))
    assert [request.copied for request in ring.finish()] == [True] * 3
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_notifies_each_ring_that_shares_a_socket(trial, flow, ring):
    """Sends from two rings into one corked socket are each notified on their own ring."""
    other = Ring(trial)
    with corked(flow):
        for sender in (ring, other, ring, other):
            sender.send(flow, 100)
    assert [request.notified for request in ring.finish() + other.finish()] == [True] * 4
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="tcp", family="ipv4")
@pytest.mark.parametrize("setup_flags", [0, DEFER_TASKRUN], ids=["default", "defer-taskrun"])
def test_uring_notifications_wake_a_waiter(trial, flow, setup_flags):
    """A task that waits for three CQEs wakes when one packet completes three sends."""
    ring = Ring(trial, trial.worker(), setup_flags)
    with flow.path.held():
        with corked(flow):
            ring.results(*(ring.prepare(flow, 100) for _ in range(3)))
        woken = ring.sleep_for(3)
    assert woken()
    assert len(ring.notified_so_far()) == 3
