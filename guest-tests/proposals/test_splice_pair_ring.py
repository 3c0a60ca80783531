"""bpf_sock_splice_pair(): what only a ring does. It holds bytes, is polled, and costs memory."""

import socket

import pytest

from zcbed.testing import PLAIN, abi, on
from zcbed.testing.proposals import RING, RING_SIZE, MemoryCgroup, tcp_bytes, waiting_reader

pytestmark = [on("loopback", protocol="tcp"), pytest.mark.series(RING)]

FOREVER = 2**31 - 1


def test_writer_runs_ahead(pair):
    """A burst needs no reader to bypass TCP, and one read takes all of it."""
    pair.send_each([100] * 8, PLAIN)
    assert tcp_bytes(pair.socket) == 0
    assert pair.receiver.receive().data == b"".join(pair.sent)


@on("loopback", "veth", protocol="tcp")
def test_ring_is_older_than_tcp(pair):
    """What overflowed into TCP is read after the ring, and so is what follows it."""
    pair.send(RING_SIZE + 100, PLAIN)
    pair.path.barrier()
    assert pair.receiver.receive(1000).data == pair.sent[0][:1000]
    pair.send(100, PLAIN)
    assert tcp_bytes(pair.socket) == 200
    rest = b"".join(pair.sent)[1000:]
    assert pair.receiver.start_receive(len(rest), socket.MSG_WAITALL).data() == rest


def test_peek_repeats_nothing_when_the_pairing_ends(pair):
    """A sleeping MSG_PEEK does not see the ring's bytes again once they move to TCP's queue."""
    pair.send(100, PLAIN)
    peeking = pair.receiver.start_receive(200, socket.MSG_PEEK | socket.MSG_WAITALL)
    assert peeking.call.blocks()
    pair.receiver.set_option(socket.IPPROTO_TCP, abi.TCP_ULP, b"tls")
    assert peeking.data() == pair.sent[0]


@pytest.mark.parametrize("event", ["ring", "tcp", "close"])
def test_busy_poll_ends_with_any_event(pair, event):
    """However large the budget, a polling reader gives up its CPU, and then sees what came."""
    pair.receiver.set_option(socket.SOL_SOCKET, abi.SO_BUSY_POLL, FOREVER)
    assert pair.receiver.receive() is None
    if event == "tcp":
        stamps = abi.SOF_TIMESTAMPING_TX_SCHED | abi.SOF_TIMESTAMPING_OPT_TSONLY
        pair.socket.set_option(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, stamps)
    reading = pair.receiver.start_receive(100)
    if event == "close":
        pair.close()
    else:
        pair.send(100, PLAIN)
    assert reading.data() == b"".join(pair.sent)


def test_polling_reader_never_sleeps(pair):
    """A read without a budget sleeps. One with a budget spins until the ring has its bytes."""
    reading = waiting_reader(pair.receiver, 100)
    pair.send(100, PLAIN)
    assert reading.data() == pair.sent[0]

    pair.receiver.set_option(socket.SOL_SOCKET, abi.SO_BUSY_POLL, FOREVER)
    reading = pair.receiver.start_receive(100)

    def state_and_ticks():
        fields = pair.guest.read(f"/proc/{reading.call.thread}/stat").rpartition(")")[2].split()
        return fields[0], int(fields[12])

    # On its way into the call a thread may be running too, but not for this long.
    start = state_and_ticks()[1]
    pair.guest.patience.until(
        lambda: state_and_ticks()[1] >= start + 5, "the reader does not spin in the kernel"
    )
    assert state_and_ticks()[0] == "R"
    pair.send(100, PLAIN)
    assert reading.data() == pair.sent[1]
    assert tcp_bytes(pair.socket) == 0


@pytest.fixture
def cgroup(trial):
    return MemoryCgroup(trial)


def connect_within(cgroup, pairing, new_flow):
    with cgroup.entered():
        flow = new_flow(connect=False)
    flow.connect()
    pairing.expect_paired(flow)
    return flow


def test_ring_is_charged_to_the_cgroup_of_its_writer(cgroup, pairing, new_flow):
    """The writing socket's cgroup pays for a ring from its first byte until both ends close."""
    flow = connect_within(cgroup, pairing, new_flow)
    before = cgroup.usage()
    flow.receiver.send(b"from outside the cgroup")
    assert cgroup.usage() <= before
    flow.send(1, PLAIN)
    charged = cgroup.usage()
    assert charged >= before + RING_SIZE
    assert flow.socket.receive().data == b"from outside the cgroup"
    flow.close()
    assert cgroup.usage() >= RING_SIZE
    assert flow.received() == flow.sent[0]
    flow.receiver.close()
    flow.guest.patience.until(
        lambda: cgroup.usage() <= charged - RING_SIZE, "the ring stays charged"
    )


@pytest.mark.parametrize("room", [RING_SIZE // 2, RING_SIZE], ids=["too-little", "enough"])
def test_limit_of_the_cgroup_holds(cgroup, pairing, new_flow, room):
    """A ring that memory.max has no room for is not made: its direction stays with TCP."""
    flow = connect_within(cgroup, pairing, new_flow)
    cgroup.leave_room_for(room)
    flow.send(1000, PLAIN)
    assert flow.received() == flow.sent[0]
    assert tcp_bytes(flow.socket) == (0 if room == RING_SIZE else 1000)
