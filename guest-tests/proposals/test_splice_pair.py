"""Paired sockets of either design: TCP is really bypassed, and the stream stays exact.

A reader that waits for `RING_SIZE` bytes gives the single copy as much room as the ring has.
"""

import contextlib
import errno
import os
import random
import socket
import struct

import pytest

from zcbed.testing import PLAIN, Completion, ControlMessage, Struct, Tap, abi, ids, on
from zcbed.testing.proposals import DIRECT, RING, RING_SIZE, tcp_bytes, waiting_reader

pytestmark = pytest.mark.series(RING, DIRECT)

LOCAL = on("loopback", "veth", protocol="tcp")
LOOPBACK = on("loopback", protocol="tcp")
STAMP_THIS = ControlMessage(
    socket.SOL_SOCKET, abi.SO_TIMESTAMPING, struct.pack("I", abi.SOF_TIMESTAMPING_TX_SCHED)
)


def captured(capture):
    return b"".join(message.data for message in iter(capture.receive, None))


@contextlib.contextmanager
def awaited(flow, size):
    """A reader waits for so many bytes, which the block sends. `flow.received()` has them."""
    reading = waiting_reader(flow.receiver, size, socket.MSG_WAITALL)
    yield
    flow.arrived.append(reading.data())


@on("loopback", "veth", "virtio", protocol="tcp")
def test_no_data_crosses_the_device(trial, pair):
    """Requests and responses leave no segment on the device; only what overflows does."""
    capture = trial.keep(Tap(pair.guest, pair.path.device))
    messages = [pair.memory.generate(size) for size in (32, 1000, RING_SIZE, 5000, RING_SIZE)]
    for message in messages:
        with awaited(pair, len(message)):
            pair.send(message, PLAIN)
        assert pair.received() == message
        response = waiting_reader(pair.socket, len(message))
        pair.receiver.send(message)
        assert response.data() == message
    assert (tcp_bytes(pair.socket), tcp_bytes(pair.receiver)) == (0, 0)

    overflow = b"overflow" * 10
    with awaited(pair, RING_SIZE):
        pair.send(messages[-1] + overflow, PLAIN)
    assert pair.received() == messages[-1] + overflow
    frames = captured(capture)
    assert overflow in frames
    assert not any(message[:32] in frames for message in messages)


@LOCAL
@pytest.mark.parametrize("size", [1, RING_SIZE, 3 * RING_SIZE])
def test_both_ends_may_write_first(pair, size):
    """Neither end's write needs the other to read, even if it may block."""
    reply = pair.memory.generate(size)
    pair.send(size, PLAIN)
    assert pair.receiver.send(reply) == size
    assert pair.received() == pair.sent[0]
    assert pair.socket.start_receive(size, socket.MSG_WAITALL).data() == reply


@LOCAL
@pytest.mark.parametrize("place", ["qdisc", "write-queue"])
def test_write_does_not_overtake_bytes_under_way(pair, place):
    """With the receive queue empty, a write still waits for bytes that TCP has in transit."""
    with pair.path.held():
        pair.cork(place == "write-queue")
        with awaited(pair, RING_SIZE):
            pair.send(RING_SIZE + 100, PLAIN)
        assert pair.received_so_far() == pair.sent[0][:RING_SIZE]
        reading = waiting_reader(pair.receiver, 200, socket.MSG_WAITALL)
        pair.send(100, PLAIN)
        assert tcp_bytes(pair.socket) == 200
    pair.cork(False)
    assert reading.data() == b"".join(pair.sent)[RING_SIZE:]


@LOCAL
def test_tcp_is_bypassed_again(pair):
    """Once the reader has caught up with TCP, the writer returns to the shortcut."""
    for overflows in range(1, 4):
        with awaited(pair, RING_SIZE):
            pair.send(RING_SIZE + 100, PLAIN)
        pair.received()
        with awaited(pair, 1000):
            pair.send(1000, PLAIN)
        assert pair.received() == pair.sent[-1]
        assert tcp_bytes(pair.socket) == 100 * overflows


@LOCAL
def test_stream_is_exact_around_holds(pair, cell):
    """Seeded writes, reads and peeks give the exact stream, wherever TCP's share is held."""
    chance, read = random.Random(str(cell)), 0

    def step():
        nonlocal read
        size = chance.randint(1, chance.choice([10, 2000, 2 * RING_SIZE]))
        if chance.random() < 0.4:
            pair.send(size, PLAIN)
            return
        flags = chance.choice([0, 0, socket.MSG_PEEK])
        if message := pair.receiver.receive(2 * size, flags):
            assert message.data == b"".join(pair.sent)[read:][: len(message.data)]
            read += 0 if flags else len(message.data)

    def catch_up():
        """The reader takes all that was sent, and waits in the same call for one more write."""
        nonlocal read
        size = chance.randint(1, RING_SIZE)
        missing = sum(map(len, pair.sent)) - read + size
        reading = waiting_reader(pair.receiver, missing, socket.MSG_WAITALL)
        pair.send(size, PLAIN)
        assert reading.data() == b"".join(pair.sent)[read:]
        read += missing

    for turn in range(6):
        if turn % 2 == 0:
            catch_up()
        with pair.path.held():
            for _ in range(10):
                step()
        pair.path.barrier()
        for _ in range(10):
            step()
    rest = b"".join(pair.sent)[read:]
    assert 0 < tcp_bytes(pair.socket) < read + len(rest)
    assert not rest or pair.receiver.start_receive(len(rest), socket.MSG_WAITALL).data() == rest


def start_stream(writer, reader, size, seed, cpu):
    """Start the loop of vm/agent/stream.c, with the writer on `cpu` and the reader on the other."""
    job = Struct("2i3I3Ii", int(writer.fd), int(reader.fd), size, seed, cpu, 0, 0, 0, 0)
    return writer.process.start("stream", job), job


@on("loopback", "veth", protocol="tcp", family="ipv4")
@pytest.mark.boot("nr_cpus=2")
@pytest.mark.parametrize(("seed", "directions", "budget"), [(1, 1, 0), (2, 1, 50), (3, 2, 0)])
def test_stream_is_exact_on_two_cpus(pairing, new_flow, seed, directions, budget):
    """With writer and reader on two CPUs, the stream is exact as it enters and leaves TCP."""
    flow = new_flow(connect=False)
    pairing.poll_on(flow.peer_port, budget)
    flow.connect()
    pairing.expect_paired(flow)
    flow.receiver.queue_option(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    ends = [(flow.socket, flow.receiver), (flow.receiver, flow.socket)][:directions]
    size = 8 << 20 if pairing.room else 512 << 10  # Without a ring, many writes stall.
    streams = [start_stream(*end, size, seed + cpu, cpu) for cpu, end in enumerate(ends)]
    for call, _ in streams:
        call.result(10 * flow.guest.patience.hang_seconds)
    for _, job in streams:
        switches, error = job.values[-2:]
        assert error == 0, "a wrong byte" if error == -errno.EILSEQ else "the stream broke"
        assert switches > 0, "the writer never went from TCP back to the shortcut"


@on("loopback", "veth", "virtio", protocol="tcp")
def test_zerocopy_past_tcp_completes_as_copied(pair):
    """A zerocopy send that bypasses TCP completes at once, and says that it was copied."""
    buffer = pair.buffer(1000)
    with pair.path.held():
        with awaited(pair, 1000):
            pair.send(buffer)
        assert pair.completed_so_far() == [Completion(0, 0, copied=True)]
        assert pair.received() == buffer.data


@on("virtio", protocol="tcp")
def test_zerocopy_flag_follows_the_bytes(pair):
    """A send of which TCP takes a part is copied, one that it takes whole is not; both wait."""
    with pair.path.held() as hold:
        with awaited(pair, RING_SIZE):
            pair.send(RING_SIZE + 1000)
        assert pair.completed_so_far() == []
        hold.release()
        assert pair.completions() == [Completion(0, 0, copied=True)]
    with pair.path.held():
        pair.send(shared := pair.buffer(1000))
        assert pair.completed_so_far() == []
        late = shared.rewrite()
    assert pair.completions() == [Completion(1, 1, copied=False)]
    assert pair.received() == pair.sent[0] + late


@LOCAL
def test_zerocopy_completes_every_id(pair, cell):
    """Each id completes once, whether the shortcut, TCP or both took its bytes."""
    chance, seen = random.Random(str(cell)), []
    for _ in range(6):
        sizes = [chance.randint(1, RING_SIZE) for _ in range(4)]
        with awaited(pair, chance.randint(1, sum(sizes))):
            pair.send_each(sizes)
        seen += pair.read_completions()
        pair.received()
    assert sorted(ids(seen + pair.completions())) == list(range(24))
    assert b"".join(pair.arrived) == b"".join(pair.sent)


@LOOPBACK
def test_sendfile_and_iovecs_bypass_tcp(trial, pair):
    """Bytes may come from page-cache pages and from many iovecs, also where the ring wraps."""
    agent, data = pair.guest.agent, pair.memory.generate(10000)
    file = agent.call("memfd_create", "sendfile", os.MFD_CLOEXEC)
    trial.defer(agent.post, "close", file)
    agent.call("pwrite64", file, data, len(data), 0)
    with awaited(pair, len(data)):
        assert agent.call("sendfile", pair.socket.fd, file, None, len(data)) == len(data)
    pair.sent.append(data)
    assert pair.received() == pair.sent[0]
    with awaited(pair, 9990):
        pair.send(pair.memory.scattered(10, 999), PLAIN)
    assert pair.received() == pair.sent[1]
    assert tcp_bytes(pair.socket) == 0


@LOOPBACK
def test_timestamped_send_takes_tcp(pair):
    """A send that asks for a transmit timestamp gets one, and keeps its place in the stream."""
    flags = abi.SOF_TIMESTAMPING_SOFTWARE | abi.SOF_TIMESTAMPING_OPT_TSONLY
    pair.socket.set_option(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, flags)
    with awaited(pair, 200):
        pair.send(100, PLAIN)
        pair.send(100, PLAIN, control=[STAMP_THIS])
    assert pair.received() == b"".join(pair.sent)
    pair.completed_so_far()
    assert len(pair.ledger.other_errors) == 1


@LOOPBACK
def test_timestamp_ids_count_every_byte(pair):
    """With SOF_TIMESTAMPING_OPT_ID, an id is the offset of its send's last byte, as in TCP."""
    with awaited(pair, 50):
        pair.send(50, PLAIN)
    flags = abi.SOF_TIMESTAMPING_OPT_ID | abi.SOF_TIMESTAMPING_OPT_TSONLY
    pair.socket.set_option(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, flags)
    with awaited(pair, 1000):
        pair.send(1000, PLAIN)
    pair.send(100, PLAIN, control=[STAMP_THIS])
    pair.completed_so_far()
    assert [error.data for error in pair.ledger.other_errors] == [1099]
