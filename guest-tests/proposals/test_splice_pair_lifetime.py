"""Paired sockets of either design: how a pair forms, is refused, and ends."""

import errno
import select
import socket
import struct

import pytest

from zcbed.testing import PLAIN, GuestError, abi, inet_address, on
from zcbed.testing.proposals import (
    DIRECT,
    RING,
    RING_SIZE,
    STRANGER,
    Pairing,
    tcp_bytes,
    waiting_reader,
)

pytestmark = [on("loopback", protocol="tcp"), pytest.mark.series(RING, DIRECT)]

UNREAD = pytest.mark.parametrize("size", [1000, RING_SIZE + 1000], ids=["ring", "both"])


def read_to_the_end(sock):
    return sock.start_receive(1 << 16, socket.MSG_WAITALL).data()


def assert_reset(sock):
    assert sock.poll(0, sock.process.patience.seconds) & select.POLLERR
    assert sock.pending_error() == "ECONNRESET"


def left_to_tcp(writer, reader):
    """How many bytes of a message for a reader that waits."""
    before, message = tcp_bytes(writer), b"message"
    reading = waiting_reader(reader, 100)
    writer.send(message)
    assert reading.data() == message
    return tcp_bytes(writer) - before


def assert_plain_tcp(flow):
    assert left_to_tcp(flow.socket, flow.receiver) == len(b"message")


def insert(map_, sock):
    return map_.update(STRANGER, struct.pack("Q", int(sock.fd))).outcome()


@UNREAD
def test_half_close_follows_the_data(pair, size):
    """End of file comes after all bytes, and the other direction still bypasses TCP."""
    pair.send(size, PLAIN)
    pair.guest.agent.call("shutdown", pair.socket.fd, socket.SHUT_WR)
    assert pair.try_send(1, PLAIN) == "EPIPE"
    assert pair.receiver.poll(select.POLLRDHUP, pair.guest.patience.seconds)
    assert read_to_the_end(pair.receiver) == pair.sent[0]
    assert pair.receiver.receive().data == b""
    assert left_to_tcp(pair.receiver, pair.socket) == 0


@UNREAD
def test_bytes_outlive_their_writer(trial, pairing, new_flow, size):
    """What a process wrote before it was killed is read in full, and then the end of file."""
    worker = trial.worker()
    flow = new_flow(process=worker)
    pairing.expect_paired(flow)
    flow.send(size, PLAIN)
    worker.kill().finish()
    assert read_to_the_end(flow.receiver) == flow.sent[0]


@pytest.mark.parametrize("how", ["close", "exit", "never-accepted"])
def test_unread_ring_causes_a_reset(trial, pairing, new_flow, how):
    """A socket that goes away with bytes in its ring resets the connection, as TCP would."""
    flow = new_flow(connect=how != "never-accepted")
    if how == "never-accepted":
        flow.socket.queue_connect(flow.peer_address).result()
        flow.path.barrier()
    pairing.expect_paired(flow)
    flow.send(1000, PLAIN)
    assert tcp_bytes(flow.socket) == (0 if pairing.room else 1000)
    worker = trial.worker() if how == "exit" else None
    flow.receiver.close()
    if worker:
        worker.kill().finish()
    assert_reset(flow.socket)
    assert flow.try_send(1, PLAIN) == "EPIPE"


@pytest.mark.parametrize("how", ["close", "shutdown"])
def test_write_to_a_closed_peer_is_reset(pair, how):
    """No ring swallows bytes for a peer that has stopped reading: TCP answers with a reset."""
    if how == "close":
        pair.receiver.close()
    else:
        pair.guest.agent.call("shutdown", pair.receiver.fd, socket.SHUT_RDWR)
    assert pair.socket.next_message().data == b""
    pair.send(100, PLAIN)
    assert pair.socket.poll(0, pair.guest.patience.seconds) & select.POLLERR
    assert pair.socket.pending_error() == "EPIPE"


def test_reset_follows_the_data(pair):
    """After a reset the ring's bytes are read first, and then ECONNRESET."""
    pair.send(1000, PLAIN)
    pair.socket.reset_on_close()
    pair.close()
    assert pair.receiver.poll(0, pair.guest.patience.seconds) & select.POLLERR
    assert pair.receiver.receive().data == pair.sent[0]
    with pytest.raises(GuestError) as raised:
        pair.receiver.receive()
    assert raised.value.errno == errno.ECONNRESET


def test_disconnect_discards_the_ring(pair):
    """No byte of a dissolved connection reaches the next one on the same socket."""
    pair.receiver.send(b"stale")
    pair.disconnect()
    pair.socket.pending_error()
    assert_reset(pair.receiver)
    pair.connect()
    pair.receiver.send(b"fresh")
    assert pair.socket.next_message().data == b"fresh"


@UNREAD
@pytest.mark.parametrize("removed", ["socket", "receiver"])
def test_removal_from_the_map_loses_nothing(pairing, pair, removed, size):
    """Once either end leaves the map, unread bytes stay readable and both ends use TCP."""
    pair.send(size, PLAIN)
    pair.receiver.send(b"before ")
    pairing.remove(getattr(pair, removed))
    pair.receiver.send(b"after")
    assert pair.received() == pair.sent[0]
    assert pair.socket.start_receive(12, socket.MSG_WAITALL).data() == b"before after"
    assert tcp_bytes(pair.receiver) == len(b"after" if pairing.room else b"before after")
    assert_plain_tcp(pair)


@pytest.mark.parametrize("stranger", ["listener", "connection", "udp"])
def test_only_the_other_end_can_be_paired(trial, cell, new_flow, stranger):
    """A listener, another connection or a UDP socket as the peer gives EINVAL."""
    other = trial.flow("udp" if stranger == "udp" else "tcp", cell.family)
    pairing = Pairing(trial, "pair_with_stranger")
    sock = other.listener if stranger == "listener" else other.socket
    assert insert(pairing.maps["sockets"], sock) == "ok"
    flow = new_flow()
    assert pairing.outcome() == "EINVAL"
    assert_plain_tcp(flow)
    assert other.received_so_far() == b""


def test_socket_outside_the_map_is_refused(trial, new_flow):
    """A socket that is in no map gives ENOENT, and stays plain TCP."""
    pairing = Pairing(trial, "pair_outside_the_map")
    flow = new_flow()
    assert pairing.outcome() == "ENOENT"
    assert_plain_tcp(flow)


def test_call_before_the_handshake_is_refused(trial, new_flow):
    """From any callback but that of a completed handshake, the kfunc gives EOPNOTSUPP."""
    other = new_flow()
    pairing = Pairing(trial, "pair_before_the_handshake")
    assert insert(pairing.maps["sockets"], other.socket) == "ok"
    flow = new_flow()
    assert pairing.outcome() == "EOPNOTSUPP"
    assert_plain_tcp(flow)


def test_sockets_under_repair_are_refused(trial, new_flow):
    """Two ends that TCP_REPAIR restores give EBUSY: their queues are filled by hand."""
    pairing, flow = Pairing(trial, "pair_active_ends"), new_flow(connect=False)
    family = flow.socket.option(socket.SOL_SOCKET, socket.SO_DOMAIN)
    host = flow.path.sender_station.address(flow.family)
    addresses = [inet_address(host, flow.path.new_port()) for _ in "ab"]
    for sequences, (own, other) in (((1000, 2000), addresses), ((2000, 1000), addresses[::-1])):
        sock = trial.keep(flow.path.sender.socket(family, socket.SOCK_STREAM))
        sock.queue_option(socket.IPPROTO_TCP, abi.TCP_REPAIR, 1)
        for queue, sequence in enumerate(sequences, start=1):
            sock.queue_option(socket.IPPROTO_TCP, abi.TCP_REPAIR_QUEUE, queue)
            sock.queue_option(socket.IPPROTO_TCP, abi.TCP_QUEUE_SEQ, sequence)
        sock.queue_bind(own)
        sock.queue_connect(other)
    assert pairing.outcome() == "EBUSY"


def test_second_call_is_refused(trial, new_flow):
    """Pairing a pair again gives EBUSY, and leaves it working."""
    pairing = Pairing(trial, "pair_twice")
    flow = new_flow()
    assert pairing.outcome() == "EBUSY"
    flow.allow_option_memory()
    assert left_to_tcp(flow.socket, flow.receiver) == 0


def test_option_memory_limits_pairing(trial, pairing, pair, new_flow):
    """Each end is charged for its channel. One byte less of optmem_max gives ENOMEM, and TCP."""
    charge = pair.socket.memory().optmem
    assert pair.receiver.memory().optmem == charge > pairing.room
    trial.limit_option_memory(charge)
    pairing.expect_paired(new_flow())
    trial.limit_option_memory(charge - 1)
    flow = new_flow()
    assert pairing.outcome() == "ENOMEM"
    assert flow.socket.memory().optmem == flow.receiver.memory().optmem == 0
    assert_plain_tcp(flow)


@pytest.mark.parametrize("how", ["repair", "ulp"])
def test_socket_that_is_taken_over_uses_tcp(pair, how):
    """After TCP_REPAIR or a ULP on one end, neither direction bypasses TCP."""
    if how == "ulp":
        pair.receiver.set_option(socket.IPPROTO_TCP, abi.TCP_ULP, b"tls")
    for mode in (1, -1) if how == "repair" else ():
        pair.receiver.set_option(socket.IPPROTO_TCP, abi.TCP_REPAIR, mode)
    assert_plain_tcp(pair)
    assert left_to_tcp(pair.receiver, pair.socket) > 0


def test_verdict_program_is_refused(pairing, pair):
    """A map whose verdict program would miss bytes refuses a paired socket."""
    pairing.load("pass_everything").attach(pairing.maps["inspected"])
    assert insert(pairing.maps["inspected"], pair.receiver) == "EBUSY"
    assert left_to_tcp(pair.socket, pair.receiver) == 0


@pytest.mark.parametrize("paired", [True, False], ids=["paired", "unpaired"])
def test_redirect_to_a_paired_socket_is_refused(trial, new_flow, paired):
    """A redirect gives SK_DROP if its target is paired, so the send fails with EACCES."""
    source, plain = new_flow(), new_flow()
    pairing = Pairing(trial)
    target = plain
    if paired:
        pairing.expect_paired(target := new_flow())
    assert insert(pairing.maps["sockets"], target.receiver) == "ok"
    pairing.load("redirect_to_stranger").attach(pairing.maps["inspected"])
    assert insert(pairing.maps["inspected"], source.socket) == "ok"
    assert source.try_send(b"redirected", PLAIN) == ("EACCES" if paired else "sent")
    message = target.receiver.receive()
    assert (message and message.data) == (None if paired else b"redirected")


def test_other_program_types_cannot_call_it(pairing):
    """The verifier refuses the kfunc to a cgroup program whose context is not sock_ops."""
    with pytest.raises(AssertionError, match="_splice_pair is not allowed"):
        pairing.load("pair_from_another_type")
