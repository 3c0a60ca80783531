"""Sends that io_uring refuses, fails, cancels or retries. The ledger checks each F_MORE."""

import mmap
import select
import signal
import socket
import struct

import pytest

from zcbed.testing import PLAIN, ControlMessage, Socket, Struct, abi, on
from zcbed.testing.interfaces import OPERATIONS, Ring, congested

LARGE = 100_000
"""Several packets of TCP."""
UNMAPPED = 4096
MSG_SPLICE_PAGES = 0x8000000
TUNSETTXFILTER = 0x400454D1


@on("virtio", protocol="udp", family="ipv4")
def test_uring_refuses_a_malformed_request(flow, uring, kernel):
    """An unknown flag, a reserved field or a bad pointer is refused, and nothing is sent."""
    wrong = [{"ioprio": 1 << 15}, {"pad2": 1}, {"pad3": 1}]
    if kernel.version < (6, 19):  # Later the notification's user_data.
        wrong.append({"addr3": 1})
    for fields in wrong:
        assert uring.results(*uring.send_in_each_way(flow, 100, **fields)) == ["EINVAL"] * 3, fields
    requests = uring.send_in_each_way(flow, 100, addr2=UNMAPPED, addr_len=16)
    assert uring.results(*requests) == ["EFAULT", "EINVAL", "EFAULT"]
    requests = [uring.prepare(flow, 100, "sendmsg", **{at: UNMAPPED}) for at in ("addr", "addr2")]
    assert uring.results(*requests) == ["EFAULT", "EINVAL"]
    assert flow.received_so_far() == b""


@on("virtio", protocol="udp", family="ipv4")
def test_uring_ignores_the_kernels_own_send_flags(flow, uring):
    """MSG_SPLICE_PAGES from user space changes nothing."""
    requests = [uring.prepare(flow, 1000, op, MSG_SPLICE_PAGES) for op in OPERATIONS]
    assert [(r.result, r.copied) for r in uring.finish(*requests)] == [(1000, False)] * 3
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="udp", family="ipv4")
def test_uring_refuses_to_skip_the_result(flow, uring):
    """IOSQE_CQE_SKIP_SUCCESS gives a lone EINVAL."""
    for operation in OPERATIONS:
        (request,) = uring.finish(uring.send(flow, 1000, operation, flags=Ring.CQE_SKIP_SUCCESS))
        assert (request.result, request.more) == ("EINVAL", False)


@on("virtio", protocol="udp", family="ipv4")
def test_uring_sendmsg_from_a_registered_buffer(flow, uring, kernel):
    """SENDMSG_ZC takes a registered buffer from 6.15, and gives EINVAL before."""
    buffer = flow.buffer(1000)
    request = uring.send(
        flow, buffer, "sendmsg", ioprio=Ring.FIXED_BUF, buf_index=uring.register(buffer)
    )
    assert uring.results(request) == [1000 if kernel.version >= (6, 15) else "EINVAL"]
    assert flow.received() == b"".join(flow.sent)


@pytest.mark.parametrize(
    ("needs", "arguments"),
    [
        ("UNIX", (socket.AF_UNIX, socket.SOCK_STREAM)),
        ("INET", (socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_UDP)),
        ("IPV6", (socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_UDP)),
        ("PACKET", (socket.AF_PACKET, socket.SOCK_RAW)),
        ("MPTCP", (socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_MPTCP)),
    ],
    ids=["unix", "raw-ipv4", "raw-ipv6", "packet", "mptcp"],
)
def test_uring_refuses_other_sockets(guest, uring, needs, arguments):
    """A socket that cannot share pages gives EOPNOTSUPP."""
    guest.require(needs)
    with guest.initial_namespace.socket(*arguments) as sock:
        requests = [uring.prepare(sock, 100, operation) for operation in ("send", "sendmsg")]
        assert uring.results(*requests) == ["EOPNOTSUPP"] * 2


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_refuses_a_tls_socket(flow, uring):
    """Attaching kTLS takes zerocopy sends away from a TCP socket."""
    flow.guest.require("TLS")
    flow.socket.set_option(socket.IPPROTO_TCP, abi.TCP_ULP, b"tls")
    assert uring.results(*uring.send_in_each_way(flow, 100)) == ["EOPNOTSUPP"] * 3


@on("virtio", protocol="tcp", family="ipv6")
def test_uring_sends_on_an_accepted_socket(flow, uring):
    """An accepted socket takes zerocopy sends, as a connecting one does."""
    buffer = flow.buffer(1000)
    (request,) = uring.finish(uring.send(flow.receiver, buffer))
    assert (request.result, request.copied) == (1000, False)
    assert flow.socket.next_message().data == buffer.data


def test_uring_refuses_what_is_no_socket(guest, uring):
    """A file gives ENOTSOCK, and a closed descriptor EBADF."""
    with Socket(guest.agent, guest.agent.open("/dev/null")) as file:
        assert uring.results(*uring.send_in_each_way(file, 100)) == ["ENOTSOCK"] * 3
    assert uring.results(*uring.send_in_each_way(file, 100)) == ["EBADF"] * 3


def test_uring_raises_no_sigpipe(trial, guest, uring):
    """A send that gives EPIPE raises no signal."""
    sigpipe, pending = struct.pack("Q", 1 << signal.SIGPIPE - 1), Struct("Q", 0)
    guest.agent.post("rt_sigprocmask", signal.SIG_BLOCK, sigpipe, None, 8)
    trial.defer(guest.agent.post, "rt_sigprocmask", signal.SIG_UNBLOCK, sigpipe, None, 8)
    with guest.initial_namespace.socket(kind=socket.SOCK_STREAM) as sock:
        assert uring.results(*uring.send_in_each_way(sock, 100)) == ["EPIPE"] * 3
    guest.agent.call("rt_sigpending", pending, 8)
    assert pending.values == (0,)


@on("tun", protocol="udp", family="ipv4")
def test_uring_pages_survive_a_transmit_error(trial, flow, uring):
    """A driver that drops a packet with skb_tx_error() notifies it, and keeps page counts right."""
    agent, tap = flow.guest.agent, flow.path.tap_files[0]
    agent.call("ioctl", tap, TUNSETTXFILTER, struct.pack("HH6s", 0, 1, b"\2other"))
    trial.defer(agent.call, "ioctl", tap, TUNSETTXFILTER, bytes(4))
    requests = uring.finish(*uring.send_in_each_way(flow, 1000))
    assert [(request.result, request.copied) for request in requests] == [(1000, False)] * 3


@on("virtio")
def test_uring_survives_failed_sends(new_flow, uring):
    """Sends with no peer or into an unmapped page fail, send nothing and leave nothing charged."""
    flow = new_flow(connect=False)
    no_peer = "EPIPE" if flow.protocol == "tcp" else "EDESTADDRREQ"
    assert uring.results(*uring.send_in_each_way(flow, 1000)) == [no_peer] * 3
    flow.connect()
    unmapped = flow.buffer(100)
    unmapped.unmap()
    faulting = [uring.prepare(flow, unmapped, operation) for operation in ("send", "sendmsg")]
    assert uring.results(*faulting) == ["EFAULT"] * 2
    uring.finish(uring.send(flow, 1000))
    assert [flow.received_so_far()] == flow.sent


@on("virtio", protocol="udp")
def test_uring_refuses_a_datagram_of_too_many_fragments(flow, uring):
    """SENDMSG_ZC takes as many iovecs as a packet has fragments, and gives EMSGSIZE beyond."""
    limit = flow.guest.max_skb_frags
    parts = flow.memory.scattered(limit + 1, 10)
    assert uring.finish(uring.send(flow, parts, "sendmsg"))[0].result == "EMSGSIZE"
    (request,) = uring.finish(uring.send(flow, parts[:limit], "sendmsg"))
    assert (request.result, request.copied) == (10 * limit, False)
    assert [flow.received_so_far()] == flow.sent


@on("virtio", family="ipv4")
def test_uring_link_goes_on_at_the_result(flow, uring):
    """A linked request starts at the result of the one before, and waits for no notification."""
    with flow.path.held():
        chain = [uring.prepare(flow, 100, op, flags=Ring.IO_LINK) for op in OPERATIONS]
        assert uring.results(*chain, uring.prepare(flow, 100)) == [100] * 4
        assert uring.notified_so_far() == []
    assert flow.received(300) == b"".join(request.buffers[0].data for request in chain)


@on("virtio", protocol="udp", family="ipv4")
def test_uring_failure_cancels_the_rest_of_a_link(flow, uring):
    """The request behind a failed send ends with ECANCELED, and sends nothing."""
    for operation in OPERATIONS:
        uring.prepare(flow, 100, operation, socket.MSG_OOB, flags=Ring.IO_LINK)
        uring.prepare_plain(flow.socket, flow.buffer(100))
    assert [request.result for request in uring.finish()] == ["EOPNOTSUPP", "ECANCELED"] * 3
    assert flow.received_so_far() == b""


def test_uring_send_behind_a_failed_link_keeps_the_f_more_rule(guest, uring):
    """A zerocopy send that its link cancels is notified only if its result has F_MORE."""
    with guest.initial_namespace.socket() as sock:
        uring.prepare(sock, 100, flags=Ring.IO_LINK)
        uring.prepare(sock, 100)
        assert [request.result for request in uring.finish()] == ["EDESTADDRREQ", "ECANCELED"]


@on("virtio", family="ipv4")
def test_uring_cancels_a_waiting_send(flow, uring):
    """On a full socket a send can be cancelled, time out or decline to wait, and sends nothing."""
    with congested(flow, full=True):
        for operation in OPERATIONS:
            uring.cancel(uring.send(flow, 1000, operation))
            uring.cancel(uring.send(flow, 1000, operation, ioprio=Ring.POLL_FIRST))
            uring.results(uring.prepare(flow, 1000, operation, socket.MSG_DONTWAIT))
            uring.results(
                uring.prepare(flow, 1000, operation, flags=Ring.IO_LINK), uring.timeout(0)
            )
        sends = [request.result for request in uring.finish() if request.buffers]
    assert sends == ["ECANCELED", "ECANCELED", "EAGAIN", "ECANCELED"] * 3
    assert flow.received() + flow.received_so_far() == b"".join(flow.sent)


@on("virtio")
def test_uring_retries_when_there_is_room(flow, uring):
    """A send waits for room without a CQE, and then goes out uncopied."""
    with congested(flow, full=True):
        requests = [uring.send(flow, 1000, operation, socket.MSG_EOR) for operation in OPERATIONS]
        assert uring.notified_so_far() == []
        assert [request.result for request in requests] == [None] * 3
    assert [(request.result, request.copied) for request in uring.finish()] == [(1000, False)] * 3
    assert flow.received() == b"".join(flow.sent)


@on("virtio", family="ipv4")
def test_uring_send_blocks_where_it_cannot_poll(trial, flow):
    """Under a standing POLLERR a send sleeps in io-wq, until there is room or it is cancelled."""
    flow.socket.set_option(socket.SOL_SOCKET, socket.SO_SNDTIMEO, bytes(16))
    flow.send(100)
    flow.settle()  # Unread, this notification ends every poll at once.
    uring = Ring(trial, trial.worker())
    with congested(flow, full=True):
        cancelled = [uring.prepare(flow, 1000, operation) for operation in OPERATIONS]
        patient = uring.send_in_each_way(flow, 1000, msg_flags=socket.MSG_WAITALL)
        assert uring.notified_so_far() == []
        for request in cancelled:
            uring.cancel(request)
            assert request.result in ("EINTR", "ECANCELED")  # The second, if it has not begun.
    assert [request.result for request in uring.finish(*patient)] == [1000] * 3
    assert sorted(flow.received() + flow.received_so_far()) == sorted(b"".join(flow.sent))


@on("virtio", protocol="udp", family="ipv4")
def test_uring_poll_first_waits_for_pollout(flow, uring):
    """With POLL_FIRST a send waits for POLLOUT, even while the socket would take it."""
    with congested(flow, full=False):
        flow.guest.patience.until(
            lambda: flow.send(100, PLAIN) and not flow.socket.poll(select.POLLOUT),
            "the socket stays writable",
        )
        waiting = uring.send_in_each_way(flow, 100, ioprio=Ring.POLL_FIRST)
        assert uring.send(flow, 100).result == 100
        assert [request.result for request in waiting] == [None] * 3
    assert uring.results(*waiting) == [100] * 3
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="udp")
def test_uring_retries_keep_the_control_message(flow, uring):
    """32 SENDMSG_ZC that must be retried are all cut to the size that their cmsg asks for."""
    control = [ControlMessage(socket.IPPROTO_UDP, abi.UDP_SEGMENT, struct.pack("H", 300))]
    with congested(flow, full=True):
        plain = len(flow.sent)
        requests = [uring.prepare(flow, 600, "sendmsg", control=control) for _ in range(32)]
        uring.submit()
    assert [request.result for request in uring.finish(*requests)] == [600] * 32
    assert flow.received() == b"".join(flow.sent)
    assert list(map(len, flow.arrived[plain:])) == [300] * 64


@on("virtio", protocol="udp", family="ipv4")
def test_uring_takes_the_message_of_a_32_bit_task(trial, flow):
    """On a 32-bit task's ring, SENDMSG_ZC reads the msghdr, the iovecs and the cmsg as 32-bit."""
    flow.guest.require("IA32_EMULATION")
    uring, data = Ring(trial, trial.worker(), compat=True), flow.memory.generate(600)
    place = uring.queues.place
    vectors = place(struct.pack("4I", place(data[:100]), 100, place(data[100:]), 500))
    control = place(struct.pack("IiiH2x", 14, socket.IPPROTO_UDP, abi.UDP_SEGMENT, 300))
    header = place(struct.pack("7I", 0, 0, vectors, 2, control, 16, 0))
    (request,) = uring.finish(uring.send(flow, data, "sendmsg", addr=header))
    assert (request.result, request.copied) == (600, False)
    assert flow.received() == data
    assert list(map(len, flow.arrived)) == [300, 300]


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_short_send_is_notified_after_its_bytes(flow, uring, operation):
    """A send takes what fits, its link goes on, and its notification waits for those bytes."""
    with congested(flow, full=False):
        request = uring.prepare(flow, LARGE, operation, flags=Ring.IO_LINK)
        taken, linked = uring.results(request, uring.prepare_other())
        assert 0 < taken < LARGE
        assert linked == 0
        assert uring.notified_so_far() == []
    assert [flow.received()] == flow.sent


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_waitall_resumes_where_it_stopped(flow, uring, operation):
    """With MSG_WAITALL a send goes on as room appears, and has one result and one notification."""
    buffer = flow.buffer(LARGE, offset=100)
    payload = [buffer[:70_001], buffer[70_001:]] if operation == "sendmsg" else buffer
    with congested(flow, full=False):
        request = uring.send(flow, payload, operation, socket.MSG_WAITALL)
        assert (uring.notified_so_far(), request.result) == ([], None)
    assert uring.finish(request)[0].result == LARGE
    assert flow.received() == buffer.data


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_cancelled_waitall_reports_what_it_took(flow, uring, operation):
    """A send that is cancelled half way gives its count, and is notified after those bytes."""
    with congested(flow, full=False):
        request = uring.send(flow, LARGE, operation, socket.MSG_WAITALL)
        uring.cancel(request)
        assert request.result in range(1, LARGE)
        assert uring.notified_so_far() == []
    assert [flow.received() + flow.received_so_far()] == flow.sent


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_failed_waitall_reports_what_it_took(flow, uring, operation):
    """A send that fails half way gives its count, not the error, and breaks its link."""
    with congested(flow, full=False):
        request = uring.prepare(flow, LARGE, operation, socket.MSG_WAITALL, flags=Ring.IO_LINK)
        linked = uring.prepare_plain(flow.socket, flow.buffer(100))
        uring.submit()
        flow.guest.agent.call("shutdown", flow.socket.fd, socket.SHUT_WR)
        assert uring.results(request)[0] in range(1, LARGE)
        assert uring.results(linked) == ["ECANCELED"]
        assert request not in uring.notified_so_far()
    assert [flow.received()] == flow.sent


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_waitall_resumes_before_a_fault(trial, cell, uring):
    """The retry sends the pages that a fault has taken off their packet again."""
    peer = trial.scripted(cell.family, window=0)
    # The first packet fills up, and the second takes one piece before the fault.
    pieces = [*trial.memory.scattered(trial.guest.max_skb_frags + 1, 100), peer.buffer(100)]
    stream = b"".join(piece.data for piece in pieces)
    # Enough room for both packets, and too little for the POLLOUT that starts the retry.
    peer.socket.set_option(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, len(stream))
    pieces[-1].protect(0)
    request = uring.send(peer, pieces, "sendmsg", socket.MSG_WAITALL)
    assert (request.result, peer.unacknowledged()) == (None, len(stream) - 200)
    pieces[-1].protect(mmap.PROT_READ)
    peer.acknowledge(0, window=1 << 16)
    assert uring.results(request) == [len(stream)]
    assert b"".join(data for _, data in peer.segments()) == stream
    peer.acknowledge(len(stream))
