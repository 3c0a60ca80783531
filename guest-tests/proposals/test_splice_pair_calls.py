"""Paired sockets of either design: an application cannot tell a paired socket from a plain one."""

import os
import select
import signal
import socket
import struct
import termios

import pytest

from zcbed.testing import PLAIN, Epoll, Out, Pointer, Socket, Struct, abi, on
from zcbed.testing.proposals import DIRECT, RING, RING_SIZE, tcp_bytes, waiting_reader

pytestmark = [on("loopback", protocol="tcp"), pytest.mark.series(RING, DIRECT)]

SIOCATMARK, SO_PEEK_OFF, TCP_ZEROCOPY_RECEIVE, TCP_INQ = 0x8905, 42, 35, 36


def set_timeout(sock, microseconds):
    sock.set_option(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("qq", 0, microseconds))


def ioctl(sock, request):
    sock.ioctl(request, answer := Struct("i", 0))
    return answer.values[0]


def test_non_blocking_calls(pair):
    """An empty socket gives EAGAIN, as does a full one, and no byte that was taken is lost."""
    assert pair.receiver.receive() is None
    pair.socket.set_option(socket.SOL_SOCKET, abi.SO_SNDBUFFORCE, 4096)
    with pair.path.held():
        assert RING_SIZE < pair.send(1 << 18, PLAIN, partial=True) < 1 << 18
        assert pair.try_send(1 << 16, PLAIN) in ("EAGAIN", "sent")
        assert pair.try_send(1 << 16, PLAIN) == "EAGAIN"
        assert not pair.socket.poll(select.POLLOUT)
    assert pair.received() == b"".join(pair.sent)
    assert pair.socket.poll(select.POLLOUT, pair.guest.patience.seconds) == select.POLLOUT
    assert pair.receiver.receive() is None


@pytest.mark.parametrize("first", [1, RING_SIZE + 1])
def test_blocked_reader_is_woken(pair, first):
    """A blocked read wakes for a write, and MSG_WAITALL goes on across both channels."""
    reading = pair.receiver.start_receive(first + 100, socket.MSG_WAITALL)
    for size in (first, 100):
        assert reading.call.blocks()
        pair.send(size, PLAIN)
    assert reading.data() == b"".join(pair.sent)


def test_reader_blocked_before_the_pairing_is_woken(pairing, new_flow):
    """A client that already sleeps in a read when the pair forms gets the server's bytes."""
    flow = new_flow(connect=False)
    flow.listener.set_option(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 100)
    flow.socket.queue_connect(flow.peer_address).result()
    reading = flow.socket.start_receive(100)
    assert reading.call.blocks()
    assert pairing.outcome() == "not called"
    flow.send(1, PLAIN)
    flow.accept()
    pairing.expect_paired(flow)
    flow.receiver.send(b"banner")
    assert reading.data() == b"banner"
    # It has offered no window.
    assert tcp_bytes(flow.receiver) == (0 if pairing.room else len(b"banner"))


def test_poll_and_epoll_see_the_ring(pair):
    """The ring makes a socket readable until it is drained, and each write is an edge."""
    assert not pair.receiver.poll(select.POLLIN)
    with Epoll(pair.receiver, select.EPOLLIN | select.EPOLLET) as epoll:
        for _ in range(2):
            waiting = epoll.start_waiting()
            assert waiting.blocks()
            pair.send(100, PLAIN)
            assert (waiting.finish(), epoll.last_events) == (1, select.EPOLLIN)
    pair.receiver.receive(199)
    assert pair.receiver.poll(select.POLLIN) == select.POLLIN
    pair.receiver.receive(1)
    assert not pair.receiver.poll(select.POLLIN)


@pytest.mark.parametrize("mark", [1000, RING_SIZE + 1000])
def test_low_water_mark_counts_both_channels(pair, mark):
    """SO_RCVLOWAT wakes epoll when ring and receive queue together reach it, and no sooner."""
    pair.receiver.set_option(socket.SOL_SOCKET, socket.SO_RCVLOWAT, mark)
    with Epoll(pair.receiver, select.EPOLLIN) as epoll:
        pair.send(mark - 1, PLAIN)
        pair.path.barrier()
        waiting = epoll.start_waiting()
        assert waiting.blocks()
        pair.send(1, PLAIN)
        assert waiting.finish() == 1


def test_blocked_reader_reaches_its_low_water_mark(pair):
    """A read that has got a part of SO_RCVLOWAT past TCP is woken for the rest."""
    mark = RING_SIZE + 1000
    pair.receiver.set_option(socket.SOL_SOCKET, socket.SO_RCVLOWAT, mark)
    set_timeout(pair.receiver, 0)
    reading = waiting_reader(pair.receiver, mark)
    pair.send(RING_SIZE, PLAIN)
    assert tcp_bytes(pair.socket) == 0
    pair.guest.patience.until(
        lambda: not ioctl(pair.receiver, termios.FIONREAD), "the reader left bytes unread"
    )
    assert reading.call.blocks()
    # Only TCP can give a timestamp.
    stamps = abi.SOF_TIMESTAMPING_TX_SCHED | abi.SOF_TIMESTAMPING_OPT_TSONLY
    pair.socket.set_option(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, stamps)
    pair.send(1000, PLAIN)
    assert reading.data() == b"".join(pair.sent)


def test_lowering_the_mark_wakes_epoll(pair):
    """Lowering SO_RCVLOWAT to what the ring holds makes the socket readable."""
    pair.receiver.set_option(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 100)
    with Epoll(pair.receiver, select.EPOLLIN) as epoll:
        pair.send(10, PLAIN)
        assert not epoll.events()
        pair.receiver.set_option(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 10)
        assert epoll.events() == select.EPOLLIN


def test_unread_count_includes_the_ring(pair):
    """FIONREAD and TCP_INQ count the bytes in both channels."""
    pair.receiver.set_option(socket.IPPROTO_TCP, TCP_INQ, 1)
    pair.send(RING_SIZE + 100, PLAIN)
    pair.path.barrier()
    assert ioctl(pair.receiver, termios.FIONREAD) == RING_SIZE + 100
    (left,) = pair.receiver.receive(100).control
    assert left.data == struct.pack("i", RING_SIZE)


def test_peek_consumes_nothing(pair):
    """MSG_PEEK shows the ring and then TCP's bytes, also as they arrive, and leaves them all."""
    pair.send(10000, PLAIN)
    pair.received()
    peeking = pair.receiver.start_receive(RING_SIZE + 200, socket.MSG_PEEK | socket.MSG_WAITALL)
    for size in (100, RING_SIZE, 100):
        assert peeking.call.blocks()
        pair.send(size, PLAIN)
    assert peeking.data() == b"".join(pair.sent[1:]) == pair.received()


def test_truncating_read_discards(pair):
    """MSG_TRUNC drops bytes from the ring without a buffer."""
    pair.send(1000, PLAIN)
    arguments = (pair.receiver.fd, None, 600, socket.MSG_TRUNC, None, None)
    assert pair.guest.agent.call("recvfrom", *arguments) == 600
    assert pair.receiver.receive().data == pair.sent[0][600:]


def test_bad_buffers_lose_nothing(pair):
    """A write from, or a read into, unmapped memory gives EFAULT and leaves the stream whole."""
    gone = pair.buffer(1000)
    gone.unmap()
    pair.send(1000, PLAIN)
    assert pair.try_send(gone, PLAIN) == "EFAULT"
    arguments = (pair.receiver.fd, gone.address, 1000, 0, None, None)
    assert pair.guest.agent.submit("recvfrom", *arguments).outcome() == "EFAULT"
    assert pair.received_so_far() == pair.sent[0]


def test_urgent_byte_keeps_its_place(pair):
    """The urgent mark comes after the bytes that the ring held when it was sent."""
    pair.send(1000, PLAIN)
    pair.socket.send(b"!", socket.MSG_OOB)
    pair.send(100, PLAIN)
    pair.path.barrier()
    assert not ioctl(pair.receiver, SIOCATMARK)
    assert pair.receiver.receive().data == pair.sent[0]
    assert ioctl(pair.receiver, SIOCATMARK)
    assert pair.receiver.receive(1, socket.MSG_OOB).data == b"!"
    assert pair.receiver.receive().data == pair.sent[1]


def test_second_urgent_byte_leaves_the_first_in_the_stream(pair):
    """An urgent byte that a later one replaces stays in the stream, behind the ring's bytes."""
    pair.send(b"abc", PLAIN)
    for byte in (b"X", b"Y"):
        pair.socket.send(byte, socket.MSG_OOB)
        pair.path.barrier()
    assert pair.receiver.receive().data == b"abcX"


@pytest.mark.parametrize("budget", [0, 50])
def test_timeout_ends_a_read(pair, budget):
    """SO_RCVTIMEO gives EAGAIN, or the bytes so far; busy-polling is bounded."""
    pair.receiver.set_option(socket.SOL_SOCKET, abi.SO_BUSY_POLL, budget)
    set_timeout(pair.receiver, 10000)
    assert pair.receiver.start_receive(100).outcome() == "EAGAIN"
    pair.send(50, PLAIN)
    assert pair.receiver.start_receive(100, socket.MSG_WAITALL).data() == pair.sent[0]


@pytest.mark.parametrize("timeout", [True, False], ids=["timeout", "no-timeout"])
def test_signal_interrupts_a_read(trial, pair, timeout):
    """A signal gives EINTR if the read has a timeout, and otherwise restarts it."""
    agent = pair.guest.agent
    if not timeout:
        set_timeout(pair.receiver, 0)
    worker = trial.worker()
    reading = Socket(worker, int(pair.receiver.fd)).start_receive(100)
    assert reading.call.blocks()
    agent.call("kill", worker.pid, signal.SIGSTOP)
    agent.call("wait4", worker.pid, None, os.WUNTRACED, None)
    agent.call("kill", worker.pid, signal.SIGCONT)
    if timeout:
        assert reading.outcome() == "EINTR"
    else:
        assert reading.call.blocks()
        pair.send(100, PLAIN)
        assert reading.data() == pair.sent[0]


def test_program_sets_the_budget_for_one_flow(pairing, new_flow):
    """bpf_setsockopt(SO_BUSY_POLL) reaches the socket that the program chose, and no other."""
    flow = new_flow(connect=False)
    pairing.poll_on(flow.peer_port, 50)
    flow.connect()
    pairing.expect_paired(flow)
    ends = flow.socket, flow.receiver
    assert [end.option(socket.SOL_SOCKET, abi.SO_BUSY_POLL) for end in ends] == [0, 50]


def by_splice(sock, size):
    agent, ends, data = sock.process, Struct("ii", 0, 0), Out(size, counted=True)
    agent.call("pipe2", ends, os.O_CLOEXEC | os.O_NONBLOCK)
    agent.post("splice", sock.fd, None, ends.values[1], None, size, 0)
    agent.post("read", ends.values[0], data, size)
    for end in ends.values:
        agent.call("close", end)
    return data.data


def by_peek_offset(sock, size):
    sock.set_option(socket.SOL_SOCKET, SO_PEEK_OFF, 0)
    peeked = b"".join(sock.receive(part, socket.MSG_PEEK).data for part in (100, size - 100))
    assert sock.receive(size).data == peeked
    return peeked


def by_zerocopy_receive(sock, size):
    data = Out(size)
    request = Struct("Q4IPiI", 0, 0, 0, 0, 0, Pointer(data), size, 0)
    arguments = (socket.IPPROTO_TCP, TCP_ZEROCOPY_RECEIVE, request, Struct("i", request.size))
    sock.process.call("getsockopt", sock.fd, *arguments)
    return data.data[: request.values[6]]


def after_repair(sock, size):
    for mode in (1, -1):
        sock.set_option(socket.IPPROTO_TCP, abi.TCP_REPAIR, mode)
    return sock.receive(size).data


def after_ulp(sock, size):
    sock.set_option(socket.IPPROTO_TCP, abi.TCP_ULP, b"tls")
    return sock.receive(size).data


@pytest.mark.parametrize(
    "read", [by_splice, by_peek_offset, by_zerocopy_receive, after_repair, after_ulp]
)
def test_readers_of_the_receive_queue_get_the_ring(pairing, pair, read):
    """splice, SO_PEEK_OFF, zerocopy receive, repair and TLS lose nothing. They end a ring."""
    pair.send(10000, PLAIN)
    pair.received()
    pair.send(RING_SIZE + 100, PLAIN)
    pair.path.barrier()
    assert read(pair.receiver, RING_SIZE + 100) == pair.sent[1]
    pair.send(100, PLAIN)
    assert pair.receiver.next_message().data == pair.sent[2]
    assert tcp_bytes(pair.socket) == (200 if pairing.room else sum(map(len, pair.sent)))
