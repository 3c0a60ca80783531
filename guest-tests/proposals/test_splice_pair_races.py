"""Paired sockets of either design: the end of a pairing against a write, a read and a close.

Each turn has a new connection. Whatever the order, the stream is exact and nothing is left over.
"""

import contextlib
import select
import socket

import pytest

from zcbed.testing import Out, abi, inet_address, on
from zcbed.testing.proposals import DIRECT, RING, tcp_bytes, waiting_reader
from zcbed.testing.races import Operation, Step

pytestmark = [on("loopback"), pytest.mark.series(RING, DIRECT)]

FUNCTIONS = (
    *("tcp_pair_stop", "tcp_channel_flush", "tcp_pair_detach"),
    *("tcp_ring_send", "tcp_ring_recv", "tcp_direct_send", "tcp_direct_wait"),
)
EARLY, RACING, LATE = b"e" * 300, b"r" * 200, b"l" * 100
slow = pytest.mark.slow
SLOW_ENDINGS = [pytest.param(name, marks=slow) for name in ("writer-leaves", "reader-leaves")]


class Connection:
    def __init__(self, pairing, writer, reader):
        self.pairing, self.writer, self.reader = pairing, writer, reader

    def ending(self, how):
        """An end leaves the map, or the reader gets a ULP, which also empties its ring."""
        if how == "ulp":
            return Step("setsockopt", self.reader.fd, socket.IPPROTO_TCP, abi.TCP_ULP, b"tls", 3)
        return Step("bpf", *self.pairing.removal(getattr(self, how.removesuffix("-leaves"))))

    def write(self, data):
        return Step("sendto", self.writer.fd, data, len(data), socket.MSG_DONTWAIT, None, 0)

    def close(self, name):
        end = getattr(self, name)
        end.closed = True
        return Operation("close", Step("close", end.fd))

    def read(self, size):
        data = Out(size, counted=True)
        self.reader.process.call("recvfrom", self.reader.fd, data, size, socket.MSG_WAITALL, 0, 0)
        return data.data

    def expect_reset(self):
        assert self.writer.poll(0, self.writer.process.patience.seconds) & select.POLLERR
        assert self.writer.pending_error() in ("ECONNRESET", "EPIPE")


@pytest.fixture
def connection(trial, path, pairing):
    namespace, address = path.sender, inet_address("127.0.0.1", path.new_port())
    listener = trial.keep(namespace.socket(kind=socket.SOCK_STREAM))
    listener.queue_bind(address)
    listener.queue_deadline()
    listener.queue_listen()

    @contextlib.contextmanager
    def connect():
        with namespace.socket(kind=socket.SOCK_STREAM) as writer:
            writer.queue_option(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            writer.queue_connect(address)
            with listener.queue_accept() as reader:
                pairing.expect_paired()
                yield Connection(pairing, writer, reader)

    return connect


@pytest.mark.parametrize("how", ["ulp", *SLOW_ENDINGS])
def test_end_meets_a_write(cpu_hold, pairing, connection, how):
    """A write during which the pairing ends arrives once and in its place; the next takes TCP."""
    for turn in cpu_hold.within(*FUNCTIONS):
        with turn, connection() as pair:
            pair.writer.send(EARLY)
            stream = EARLY + RACING + LATE
            # The ring is at its most delicate with unread bytes, and a window needs a reader.
            reading = None
            if not pairing.room:
                reading = waiting_reader(pair.reader, len(stream), socket.MSG_WAITALL)
            write, ending = pair.write(RACING), pair.ending(how)
            turn.run(Operation("write", write), Operation("end", ending))
            assert (write.status(), ending.outcome()) == (len(RACING), "ok")
            before = tcp_bytes(pair.writer)
            pair.writer.send(LATE)
            assert tcp_bytes(pair.writer) - before == len(LATE)
            assert (reading.data() if reading else pair.read(len(stream))) == stream


@slow
@pytest.mark.parametrize("how", ["ulp", *SLOW_ENDINGS])
def test_end_meets_a_read(cpu_hold, connection, how):
    """A read that takes older bytes and then waits gets those sent after the pairing's end too."""
    for turn in cpu_hold.within(*FUNCTIONS):
        with turn, connection() as pair:
            pair.writer.send(EARLY)
            data = Out(len(EARLY + LATE))
            read = Step("recvfrom", pair.reader.fd, data, data.size, socket.MSG_WAITALL, 0, 0)
            ending = pair.ending(how)
            turn.run(Operation("read", read), Operation("end", ending, pair.write(LATE)))
            assert (read.status(), ending.outcome()) == (data.size, "ok")
            assert data.data == EARLY + LATE
            assert pair.reader.receive() is None


@slow
@pytest.mark.parametrize("closed", ["writer", "reader"])
@pytest.mark.parametrize("how", ["writer-leaves", "reader-leaves"])
def test_end_meets_a_close(cpu_hold, connection, how, closed):
    """The writer's close is an end of file after the bytes, and the reader's a reset."""
    for turn in cpu_hold.within(*FUNCTIONS):
        with turn, connection() as pair:
            pair.writer.send(EARLY)
            ending = pair.ending(how)
            turn.run(Operation("end", ending), pair.close(closed))
            assert ending.outcome() in (("ok", "ENOENT") if how.startswith(closed) else ("ok",))
            if closed == "writer":
                assert pair.read(len(EARLY) + 1) == EARLY
            else:
                pair.expect_reset()


@slow
def test_write_meets_the_close_of_its_reader(cpu_hold, connection):
    """Bytes that a closing reader never reads cause a reset, whichever way they took."""
    for turn in cpu_hold.within(*FUNCTIONS):
        with turn, connection() as pair:
            write = pair.write(RACING)
            turn.run(Operation("write", write), pair.close("reader"))
            assert write.status() == len(RACING)
            pair.expect_reset()


@slow
def test_both_ends_close_at_once(cpu_hold, connection):
    """Both sockets are freed, and what they shared only once."""
    for turn in cpu_hold.within(*FUNCTIONS):
        with turn, connection() as pair:
            pair.writer.send(EARLY)
            turn.run(pair.close("writer"), pair.close("reader"))


def test_write_meets_a_reader_that_gives_up(cpu_hold, connection):
    """A read that a shutdown ends during a write returns all of its bytes, or leaves them all."""
    for turn in cpu_hold.within(*FUNCTIONS, swap=False):
        with turn, connection() as pair:
            reading, write = waiting_reader(pair.reader, 1000), pair.write(RACING)
            shutdown = Step("shutdown", pair.reader.fd, socket.SHUT_RD)
            turn.run(Operation("write", write), Operation("shutdown", shutdown))
            assert write.status() == len(RACING)
            assert (reading.data() or pair.read(len(RACING))) == RACING
