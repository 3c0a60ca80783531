"""bpf_sock_splice_pair(): how a pair forms, is refused, and ends."""

import errno
import select
import socket
import struct

import pytest

from zcbed.testing import PLAIN, GuestError, Injection, abi, inet_address, on
from zcbed.testing.proposals import RING_SIZE, Pairing, bpf, tcp_bytes

pytestmark = [on("loopback", protocol="tcp"), pytest.mark.series("splice-pair")]

CONNECT_CB, ACTIVE_ESTABLISHED_CB = 3, 4
KEY = b"stranger"
UNREAD = pytest.mark.parametrize("size", [1000, RING_SIZE + 1000], ids=["ring", "both"])


def read_to_the_end(sock):
    return sock.start_receive(1 << 16, socket.MSG_WAITALL).data()


def assert_reset(sock):
    assert sock.poll(0, sock.process.patience.seconds) & select.POLLERR
    assert sock.pending_error() == "ECONNRESET"


def assert_plain_tcp(flow):
    before = tcp_bytes(flow.socket)
    flow.send(1000, PLAIN)
    assert flow.received() == flow.sent[-1]
    assert tcp_bytes(flow.socket) == before + 1000


def insert(map_, sock):
    return map_.update(KEY, struct.pack("Q", int(sock.fd))).outcome()


@UNREAD
def test_half_close_follows_the_data(pair, size):
    """End of file comes after the ring's bytes, and the other direction keeps its ring."""
    pair.send(size, PLAIN)
    pair.guest.agent.call("shutdown", pair.socket.fd, socket.SHUT_WR)
    assert pair.try_send(1, PLAIN) == "EPIPE"
    assert pair.receiver.poll(select.POLLRDHUP, pair.guest.patience.seconds)
    assert read_to_the_end(pair.receiver) == pair.sent[0]
    assert pair.receiver.receive().data == b""
    pair.receiver.send(b"reply")
    assert pair.socket.receive().data == b"reply"
    assert tcp_bytes(pair.receiver) == 0


@UNREAD
def test_bytes_outlive_their_writer(trial, pairing, new_flow, size):
    """What a process wrote before it was killed is read in full, and then the end of file."""
    worker = trial.worker()
    flow = new_flow(process=worker)
    pairing.expect_paired()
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
    pairing.expect_paired()
    flow.send(1000, PLAIN)
    assert tcp_bytes(flow.socket) == 0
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
    assert tcp_bytes(pair.receiver) == len(b"after")
    assert_plain_tcp(pair)


@pytest.mark.parametrize("stranger", ["listener", "connection", "udp"])
def test_only_the_other_end_can_be_paired(trial, cell, new_flow, stranger):
    """A listener, another connection or a UDP socket as the peer gives EINVAL."""
    other = trial.flow("udp" if stranger == "udp" else "tcp", cell.family)
    pairing = Pairing(trial, peer_key=KEY)
    assert (
        insert(pairing.sockets, other.listener if stranger == "listener" else other.socket) == "ok"
    )
    flow = new_flow()
    assert pairing.outcome() == "EINVAL"
    assert_plain_tcp(flow)
    assert other.received_so_far() == b""


def test_socket_outside_the_map_is_refused(trial, new_flow):
    """A socket that is in no map gives ENOENT, and stays plain TCP."""
    pairing = Pairing(trial, inserts_passive=False)
    flow = new_flow()
    assert pairing.outcome() == "ENOENT"
    assert_plain_tcp(flow)


def test_call_before_the_handshake_is_refused(trial, new_flow):
    """From any callback but that of a completed handshake, the kfunc gives EOPNOTSUPP."""
    other = new_flow()
    pairing = Pairing(trial, callback=CONNECT_CB, peer_key=KEY)
    assert insert(pairing.sockets, other.socket) == "ok"
    flow = new_flow()
    assert pairing.outcome() == "EOPNOTSUPP"
    assert_plain_tcp(flow)


def test_sockets_under_repair_are_refused(trial, new_flow):
    """Two ends that TCP_REPAIR restores give EBUSY: their queues are filled by hand."""
    pairing, flow = Pairing(trial, callback=ACTIVE_ESTABLISHED_CB), new_flow(connect=False)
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
    pairing = Pairing(trial, calls=2)
    flow = new_flow()
    assert pairing.outcome() == "EBUSY"
    flow.send(1000, PLAIN)
    assert (flow.received(), tcp_bytes(flow.socket)) == (flow.sent[0], 0)


def test_no_memory_leaves_plain_tcp(trial, pairing, new_flow):
    """Without pages for the rings the kfunc gives ENOMEM, and the connection works."""
    flow, injection = new_flow(connect=False), trial.keep(Injection(trial.guest))
    with injection.no_atomic_pages(min_order=(RING_SIZE // trial.guest.page_size).bit_length() - 1):
        flow.connect()
    assert pairing.outcome() == "ENOMEM"
    assert_plain_tcp(flow)


def test_verdict_program_is_refused(trial, pair):
    """A map whose verdict program would miss the ring's bytes refuses a paired socket."""
    agent, code = trial.guest.agent, bpf.Assembler()
    code.exit(1)
    inspected = trial.keep(bpf.Map(agent, bpf.SOCKHASH, 8, 8, 1))
    trial.keep(code.program(agent, bpf.SK_SKB)).attach(inspected, bpf.SK_SKB_VERDICT)
    assert insert(inspected, pair.receiver) == "EBUSY"
    pair.send(1000, PLAIN)
    assert pair.received() == pair.sent[0]


def test_other_program_types_cannot_call_it(guest, pairing):
    """The verifier refuses the kfunc to a cgroup program whose context is not sock_ops."""
    code = bpf.Assembler()
    code.call_kfunc(pairing.kfunc)
    code.exit(1)
    with pytest.raises(AssertionError, match="bpf_sock_splice_pair is not allowed"):
        code.program(guest.agent, bpf.CGROUP_SKB)
