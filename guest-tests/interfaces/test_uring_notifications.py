"""When io_uring notifies a zerocopy send, and what the notification says."""

import os
import signal
import socket
import struct

import pytest

from zcbed.testing import MSG_ZEROCOPY, PLAIN, Lane, Tap, abi, ids, inet_address, on
from zcbed.testing.interfaces import OPERATIONS, Ring, congested, corked

PATHS = (
    *("loopback", "veth-gro", "tun", "macvtap", "nfqueue", "mirred", "vxlan", "fragments"),
    *("virtio-no-sg", "virtio-no-csum", "virtio-no-tso", "ipsec-transport", "ipsec-offload"),
)
"""Each clones, segments, copies, pulls or expands a packet in its own way."""
SO_BINDTOIFINDEX, NO_DEVICE = 62, 1 << 30
MSG_RING, ALL_TRUE = 40, 0x0101_0101


def check_usage_reports(flow, uring, operations):
    for segments in ("one", "many"):
        expected = flow.expected(segments)
        for operation in operations:
            buffer = flow.shaped_buffer(segments, count=4, offset=4000)
            request = uring.send(flow, buffer, operation)
            if expected.result == "refused":
                assert request.result == "EIO", expected.reason
                continue
            assert flow.received() == buffer.data
            flow.path.nudge()
            uring.finish(request)
            assert (request.result, request.copied) == (len(buffer), expected.copied), request


@on("virtio", "loopback", "virtio-no-sg", family="ipv6")
def test_uring_usage_report_follows_the_path(flow, uring):
    """REPORT_USAGE says zerocopy or copied as ee_code would, and the data arrives intact."""
    check_usage_reports(flow, uring, OPERATIONS)


@on(*PATHS, family="ipv4")
def test_registered_pages_cross_the_path(flow, uring):
    """Registered pages, which a packet holds no reference to, survive each kind of handling."""
    check_usage_reports(flow, uring, ["fixed"])


@on("virtio")
def test_uring_shares_pages_until_the_notification(flow, uring):
    """The result comes at once, the notification after the release; a write between is sent."""
    for operation in OPERATIONS:
        buffer = flow.shaped_buffer("many", count=3, offset=100)
        with flow.path.held():
            request = uring.send(flow, buffer, operation)
            assert request.result == len(buffer)
            assert request not in uring.notified_so_far()
            new = buffer.rewrite()
        assert flow.received() == new
        assert not uring.finish(request)[0].copied


@on("virtio-no-sg", "virtio-no-csum", protocol="udp")
def test_uring_notifies_a_copy_made_in_the_send_at_once(flow, uring):
    """Unlike MSG_ZEROCOPY, a datagram that was copied in the send is notified while it is held."""
    with flow.path.held():
        requests = [uring.prepare(flow, 1000, operation) for operation in OPERATIONS]
        assert all(request.copied for request in uring.finish(*requests))
    assert flow.received() == b"".join(flow.sent)


@on("virtio-no-sg", protocol="tcp", family="ipv4")
def test_uring_notifies_a_copy_made_by_tcp_at_once(new_flow, uring):
    """With TCP-MD5 on a device without scatter-gather, TCP copies in the send, and says so."""
    flow = new_flow(connect=False)
    flow.guest.require("TCP_MD5SIG")
    path = flow.path
    for sock, other in ((flow.socket, path.peer_station), (flow.listener, path.sender_station)):
        key = struct.pack("128s2xH4x80s", inet_address(other.ipv4, 0), 4, b"test")
        sock.set_option(socket.IPPROTO_TCP, abi.TCP_MD5SIG, key)
    flow.connect()
    with path.held():
        assert all(request.copied for request in uring.finish(*uring.send_in_each_way(flow, 1000)))
    assert flow.received() == b"".join(flow.sent)
    flow.close()  # The key is charged as option memory.


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_opens_a_connection_with_data(new_flow, uring):
    """A Fast Open send is notified once, and not while its SYN is held."""
    flow = new_flow(connect=False)
    flow.socket.queue_option(socket.IPPROTO_TCP, abi.TCP_FASTOPEN_NO_COOKIE, 1)
    with flow.path.held():
        request = uring.send(flow, 100, "send", socket.MSG_FASTOPEN, address=flow.peer_address)
        assert (request.result, uring.notified_so_far()) == (100, [])
    flow.accept()
    assert [flow.received()] == flow.sent


@on("virtio", family="ipv4")
def test_uring_reports_usage_only_on_request_and_only_its_own(flow, uring):
    """Each report is about its own send, and without REPORT_USAGE a copy leaves res at 0."""
    assert not uring.finish(uring.send(flow, 1000))[0].copied
    with Tap(flow.guest, flow.path.device) as tap:
        tap.reject_everything()
        for operation in OPERATIONS:
            assert uring.finish(uring.send(flow, 1000, operation))[0].copied
            assert not uring.finish(uring.send(flow, 1000, operation, ioprio=0))[0].copied
    for operation in OPERATIONS:
        assert not uring.finish(uring.send(flow, 1000, operation))[0].copied
    assert flow.received() == b"".join(flow.sent)


@on("virtio", family="ipv6")
def test_uring_is_independent_of_so_zerocopy(new_flow, uring):
    """A ring needs no SO_ZEROCOPY, and with it uses no id and leaves the error queue empty."""
    flow = new_flow(opt_in=False)
    for opt_in in (False, True):
        flow.opt_in(opt_in)
        for operation in OPERATIONS:
            assert not uring.finish(uring.send(flow, 1000, operation))[0].copied
    assert flow.completed_so_far() == []
    flow.send(1000)
    assert ids(flow.completions()) == [0]


@on("virtio", family="ipv4")
def test_uring_plain_send_with_msg_zerocopy_uses_an_id(flow, uring):
    """A plain SEND with MSG_ZEROCOPY completes on the error queue, whatever the ring did before."""
    for expected, operation in enumerate(OPERATIONS):
        uring.finish(uring.send(flow, 1000, operation))
        buffer = flow.buffer(1000)
        assert uring.results(uring.prepare_plain(flow.socket, buffer, MSG_ZEROCOPY)) == [1000]
        flow.sent.append(buffer.data)
        flow.ledger.issue([buffer])
        assert ids(flow.completions()) == [expected]
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="udp", family="ipv4")
def test_uring_send_inherits_nothing_from_other_requests(flow, uring):
    """Results, reports and charges are right in memory that another opcode has just filled."""
    litter = dict.fromkeys(("addr", "addr2", "len"), ALL_TRUE)
    # What exceeds the MTU is copied in the send, so that no packet ever reports on it.
    for size, fields, copied in ((1000, {}, False), (2000, {}, True), (2000, {"ioprio": 0}, False)):
        uring.finish(*(uring.prepare_other(MSG_RING, **litter) for _ in range(8)))
        requests = uring.finish(*uring.send_in_each_way(flow, size, **fields))
        assert [(request.result, request.copied) for request in requests] == [(size, copied)] * 3
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_notification_has_the_user_data_of_addr3(flow, uring, kernel):
    """With addr3 a notification has its own user_data, also in a chain or after a failure."""
    tags = iter(range(1 << 40, 1 << 41))
    with corked(flow):
        sent = [uring.send(flow, 100, operation, addr3=next(tags)) for operation in OPERATIONS]
    if kernel.version < (7, 0) and sent[0].result == "EINVAL":
        pytest.skip("the kernel lacks a user_data for io_uring's notifications")
    uring.send(flow, 100, addr3=next(tags), ioprio=1 << 15)
    assert [request.result for request in uring.finish()] == [100, 100, 100, "EINVAL"]


@on("virtio", family="ipv4")
def test_uring_notifies_an_empty_send(flow, uring):
    """An empty send, which uses no id under MSG_ZEROCOPY, is notified like any other."""
    requests = uring.finish(uring.prepare(flow, 0), uring.prepare(flow, 0, "sendmsg"))
    assert [(request.result, request.notified) for request in requests] == [(0, True)] * 2


@on("virtio", protocol="udp")
def test_uring_sends_to_an_address(new_flow, uring):
    """An unconnected socket sends to the request's address, also when the request is deferred."""
    flow = new_flow(connect=False)
    for operation in OPERATIONS:
        for deferral in ({}, {"flags": Ring.ASYNC}, {"ioprio": Ring.POLL_FIRST}):
            request = uring.send(flow, 1000, operation, address=flow.peer_address, **deferral)
            assert uring.results(request) == [1000]
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="udp", family="ipv4")
def test_uring_notifications_overtake_a_held_one(flow, uring):
    """Notifications come as packets are freed, and user_data tells which is which."""
    with flow.path.held():
        held = uring.send_in_each_way(flow, 1000)
        flow.use_lane(Lane.BYPASS)
        passed = uring.finish(*uring.send_in_each_way(flow, 1000))
        assert set(uring.notified_so_far()) == set(passed)
    uring.finish()
    assert set(uring.ledger.notified[3:]) == set(held)


@on("virtio", family="ipv4")
def test_uring_worker_thread_sends_without_copying(flow, uring):
    """A send that io-wq makes is notified once, after its result and after the release."""
    buffers = [flow.buffer(1000) for _ in OPERATIONS]
    with flow.path.held():
        for buffer, operation in zip(buffers, OPERATIONS, strict=True):
            assert uring.results(uring.send(flow, buffer, operation, flags=Ring.ASYNC)) == [1000]
        assert uring.notified_so_far() == []
        new = b"".join(buffer.rewrite() for buffer in buffers)
    assert flow.received() == new


@on("virtio", protocol="udp", family="ipv4")
def test_uring_worker_thread_posts_the_result_first(trial, flow):
    """A send that is over within io-wq is notified after its result, however eager its task is."""
    worker = trial.worker()
    # The task then preempts its threads as soon as they wake it.
    policy = os.SCHED_FIFO | os.SCHED_RESET_ON_FORK
    worker.call("sched_setscheduler", 0, policy, struct.pack("i", 1))
    uring = Ring(trial, worker)
    for operation in OPERATIONS:
        (request,) = uring.finish(uring.prepare(flow, 2000, operation, flags=Ring.ASYNC))
        assert (request.result, request.copied) == (2000, True)


@on("virtio", protocol="udp", family="ipv4")
def test_uring_notifies_a_dropped_datagram(flow, uring):
    """A datagram that is dropped on its way out gives its buffer back."""
    with flow.path.held() as hold:
        uring.results(*(uring.prepare(flow, 1000, operation) for operation in OPERATIONS))
        hold.drop()
    assert [request.notified for request in uring.finish()] == [True] * 3
    assert flow.received_so_far() == b""


@on("virtio", protocol="tcp", family="ipv4")
@pytest.mark.parametrize("operation", ["send", "fixed"])
def test_uring_keeps_the_pages_for_a_retransmission(flow, uring, operation):
    """A lost segment is not notified, and its retransmission reads the buffer again."""
    buffer = flow.buffer(1000)
    with flow.path.held() as hold:
        uring.send(flow, buffer, operation)
        hold.drop()
    assert uring.notified_so_far() == []
    new = buffer.rewrite()
    flow.send_each([1000] * 4, PLAIN | socket.MSG_EOR)
    assert flow.received() == new + b"".join(flow.sent[1:])


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_waits_for_both_halves_of_a_split_packet(flow, uring, operation):
    """When TCP splits a packet, the notification waits for the part that stays behind."""
    sent_now = 3 * flow.segment_size()
    buffer = flow.buffer(sent_now + 500, offset=100)
    with corked(flow):
        uring.send(flow, buffer, operation)
        assert flow.received(sent_now) == buffer.data[:sent_now]
        assert uring.notified_so_far() == []
        new = buffer[sent_now:].rewrite()
    assert flow.received() == new


@on("virtio", protocol="tcp", family="ipv6")
def test_uring_notifies_every_send_that_shares_a_packet(flow, uring, operation):
    """Corked sends, more than one packet has fragments for, are each notified after it left."""
    parts = flow.memory.scattered(flow.guest.max_skb_frags + 3, 30)
    with flow.path.held():
        with corked(flow):
            requests = [uring.prepare(flow, part, operation) for part in parts]
            assert uring.results(*requests) == [30] * len(parts)
        assert uring.notified_so_far() == []
    uring.finish()
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_waits_for_a_send_that_outlasts_a_shared_packet(flow, uring):
    """A send that starts in another's packet and ends in its own is notified after both."""
    parts = flow.memory.scattered(flow.guest.max_skb_frags + 3, 20)
    with corked(flow):
        uring.send(flow, 100)
        second = uring.send(flow, parts, "sendmsg")
        assert flow.received(100) == flow.sent[0]
        assert second not in uring.notified_so_far()
        new = parts[-1].rewrite()
    assert flow.received() == flow.sent[1][:-20] + new


def test_uring_reports_zerocopy_for_an_appended_send(trial, guest, uring):
    """A send whose pages joined another's packet, and were never copied, is not reported so."""
    sock = trial.keep(guest.initial_namespace.socket(kind=socket.SOCK_STREAM))
    itself = inet_address("127.0.0.1", 9)
    sock.queue_bind(itself)
    sock.queue_connect(itself)
    sock.set_option(socket.SOL_SOCKET, SO_BINDTOIFINDEX, NO_DEVICE)  # Nothing can leave now.
    requests = [uring.send(sock, 100) for _ in range(2)]
    sock.queue_connect(bytes(16))  # AF_UNSPEC drops the unsent packet.
    first, appended = uring.finish(*requests)
    assert (first.result, first.copied, appended.result) == (100, False, 100)
    assert appended.copied is False, "a send that shared its pages is reported as copied"


@on("loopback", protocol="tcp", family="ipv4")
def test_uring_reports_the_copy_of_a_shared_packet_to_every_send(flow, uring):
    """When a packet is copied, all the sends in it say so."""
    with corked(flow):
        uring.results(*(uring.prepare(flow, 100, operation) for operation in OPERATIONS))
    assert [request.copied for request in uring.finish()] == [True] * 3
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_notifies_each_ring_that_shares_a_socket(trial, flow, uring):
    """Sends from two rings into one corked socket are each notified on their own ring."""
    other = Ring(trial)
    with corked(flow):
        for sender in (uring, other, uring, other):
            sender.send(flow, 100)
    assert [request.notified for request in uring.finish() + other.finish()] == [True] * 4
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_stopped_task_delays_no_other_tasks_notification(trial, flow, uring):
    """Of two tasks that send through one ring into a corked socket, neither needs the other."""
    agent, buffer = flow.guest.agent, flow.buffer(200)
    uring.register(buffer)
    other = trial.worker()
    with corked(flow):
        uring.prepare(flow, buffer[:100], "fixed")
        assert other.call("io_uring_enter", *uring.queues.publish(), 0, 0, None, 0) == 1
        own = uring.send(flow, buffer[100:], "fixed")
        agent.post("kill", other.pid, signal.SIGSTOP)
        agent.call("wait4", other.pid, None, os.WUNTRACED, None)
    try:
        uring.finish(own)
    finally:
        agent.call("kill", other.pid, signal.SIGCONT)
    assert flow.received() == buffer.data


@on("virtio", protocol="tcp", family="ipv4")
@pytest.mark.parametrize("setup_flags", [0, Ring.DEFER_TASKRUN], ids=["default", "defer-taskrun"])
def test_uring_notifications_wake_a_waiter(trial, flow, setup_flags):
    """A task that waits for three CQEs wakes when one packet completes three sends."""
    uring = Ring(trial, trial.worker(), setup_flags)
    with flow.path.held():
        with corked(flow):
            uring.results(*(uring.prepare(flow, 100) for _ in range(3)))
        woken = uring.sleep_for(3)
    assert woken()
    assert len(uring.notified_so_far()) == 3


@on("virtio", protocol="udp", family="ipv4")
def test_uring_retry_wakes_a_waiter(trial, flow):
    """A task that waits for both CQEs of a send that found no room wakes to make that send."""
    uring = Ring(trial, trial.worker(), Ring.DEFER_TASKRUN)
    with congested(flow, full=True):
        request = uring.send(flow, 1000)
        woken = uring.sleep_for(2)
    assert woken()
    assert uring.finish(request)[0].result == 1000
