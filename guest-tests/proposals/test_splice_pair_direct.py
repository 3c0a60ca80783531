"""bpf_tcp_splice_pair(): the single copy, and each reason for which the post gives it up."""

import mmap
import select
import socket
import struct
import time

import pytest

from zcbed.testing import PLAIN, Epoll, Out, abi, on
from zcbed.testing.proposals import DIRECT, tcp_bytes, waiting_reader

pytestmark = [on("loopback", protocol="tcp"), pytest.mark.series(DIRECT)]

PATIENCE_NS, WINDOW_SIZE = 1_000_000, 64 << 10
FOREVER = 2**31 - 1


def blocking_writes(sock, count):
    """Return how long so many writes took by the guest's clock. A slow host only adds to it."""
    agent, clocks = sock.process, [Out(16), Out(16)]
    agent.post("clock_gettime", time.CLOCK_MONOTONIC, clocks[0])
    for _ in range(count):
        agent.post("sendto", sock.fd, b"x", 1, 0, None, 0)
    agent.call("clock_gettime", time.CLOCK_MONOTONIC, clocks[1])
    start, end = (struct.unpack("qq", clock.data) for clock in clocks)
    return (end[0] - start[0]) * 10**9 + end[1] - start[1]


def pinned_pages(guest):
    guest.write("/proc/sys/vm/stat_refresh", "1")  # Each CPU keeps a share to itself.
    counters = dict(map(str.split, guest.read("/proc/vmstat").splitlines()))
    return int(counters["nr_foll_pin_acquired"]) - int(counters["nr_foll_pin_released"])


def start_read(flow, buffer, flags=0):
    fd = flow.receiver.fd
    call = flow.guest.agent.start("recvfrom", fd, buffer.address, len(buffer), flags, None, None)
    assert call.blocks()
    return call


def test_writer_stalls_without_a_reader(pair):
    """Both must be present: each blocking write waits out its 1 ms, and then takes TCP."""
    assert blocking_writes(pair.socket, 100) >= 100 * PATIENCE_NS
    assert tcp_bytes(pair.socket) == 100


def test_writer_cannot_run_ahead(pair):
    """The write after the one that a reader waited for has nowhere to go but TCP."""
    reading = waiting_reader(pair.receiver, 100)
    pair.send_each([100, 100], PLAIN)
    assert reading.data() == pair.sent[0]
    assert tcp_bytes(pair.socket) == 100


def test_burst_is_not_batched(pair):
    """However much room a reader has, one wake-up brings it one write. TCP carries the others."""
    reading = waiting_reader(pair.receiver, WINDOW_SIZE)
    with pair.path.held():
        pair.send_each([100] * 8, PLAIN)
        first = reading.data()
    # A reader that runs before the burst ends returns at once, and so offers no second window.
    assert first == pair.sent[0]
    assert tcp_bytes(pair.socket) == 700


def test_standoff_ends_in_tcp(pair):
    """If both ends write before they read, as in a handshake, both wait and both take TCP."""
    ends = pair.socket, pair.receiver
    writes = [end.process.start("sendto", end.fd, b"hello", 5, 0, None, 0) for end in ends]
    assert [write.finish() for write in writes] == [5, 5]
    assert [tcp_bytes(end) for end in ends] == [5, 5]
    assert [end.next_message().data for end in ends] == [b"hello", b"hello"]


def test_reader_cannot_poll(pair):
    """There is no buffer to spin on: a reader sleeps, whatever its SO_BUSY_POLL."""
    pair.receiver.set_option(socket.SOL_SOCKET, abi.SO_BUSY_POLL, FOREVER)
    reading = waiting_reader(pair.receiver, 100)
    pair.send(100, PLAIN)
    assert (reading.data(), tcp_bytes(pair.socket)) == (pair.sent[0], 0)


def test_event_loop_gains_nothing(pair):
    """A reader that sleeps in epoll offers no buffer, so all that it gets comes through TCP."""
    with Epoll(pair.receiver, select.EPOLLIN) as epoll:
        waiting = epoll.start_waiting()
        assert waiting.blocks()
        assert pair.socket.send(b"request") == tcp_bytes(pair.socket)
        assert waiting.finish() == 1


@pytest.mark.parametrize("offset", [0, 1, 4000])
def test_copy_stays_within_the_buffer(pair, offset):
    """A buffer at any offset in its pages is filled exactly, and the bytes around it are kept."""
    pages = pair.buffer(bytes(5 * pair.guest.page_size))
    size = 3 * pair.guest.page_size + 50
    reading = start_read(pair, pages[offset:][:size])
    pair.send(size + 100, PLAIN)
    assert (reading.finish(), tcp_bytes(pair.socket)) == (size, 100)
    expected = (bytes(offset) + pair.sent[0][:size]).ljust(len(pages), b"\0")
    assert pair.guest.agent.peek(pages.address, len(pages)) == expected


@pytest.mark.parametrize("ending", ["write", "close"])
def test_pins_are_bounded_and_end_with_the_read(pair, ending):
    """A sleeping reader pins 64 KiB of a larger buffer, and nothing once it has returned."""
    before = pinned_pages(pair.guest)
    reading = start_read(pair, pair.buffer(bytes(4 * WINDOW_SIZE)))
    assert pinned_pages(pair.guest) - before == WINDOW_SIZE // pair.guest.page_size
    if ending == "write":
        pair.send(100, PLAIN)
    else:
        pair.close()
    assert reading.finish() == sum(map(len, pair.sent))
    assert pinned_pages(pair.guest) == before


def test_read_only_buffer_is_not_written(pair):
    """A reader cannot have the writer store where it may not itself: EFAULT, and nothing lost."""
    buffer = pair.buffer(bytes(100))
    pair.guest.agent.call("mprotect", buffer.address, len(buffer), mmap.PROT_READ)
    reading = start_read(pair, buffer)
    pair.send(100, PLAIN)
    assert reading.outcome() == "EFAULT"
    assert pair.guest.agent.peek(buffer.address, 100) == bytes(100)
    assert pair.received() == pair.sent[0]


def test_bad_source_leaves_the_window_open(pair):
    """A write from unmapped memory gives EFAULT, and the reader gets the next one."""
    gone = pair.buffer(100)
    gone.unmap()
    reading = waiting_reader(pair.receiver, 100)
    assert pair.try_send(gone, PLAIN) == "EFAULT"
    pair.send(100, PLAIN)
    assert (reading.data(), tcp_bytes(pair.socket)) == (pair.sent[0], 0)


def test_two_readers_are_served_in_turn(pair):
    """Of two threads that wait, the first gets one write and the second the next."""
    readings = [waiting_reader(pair.receiver, 100) for _ in "ab"]
    for number, reading in enumerate(readings):
        pair.send(100, PLAIN)
        assert reading.data() == pair.sent[number]
