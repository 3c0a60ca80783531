"""Zerocopy while a TCP connection opens, closes and breaks."""

import socket
import struct

import pytest

from zcbed.testing import MSG_ZEROCOPY, MSS, PLAIN, Completion, abi, ids, inet_address, on

pytestmark = on("virtio", protocol="tcp")

CLIENT, SERVER, WITHOUT_COOKIE, ON_EVERY_LISTENER = 0x1, 0x2, 0x200, 0x400
RECEIVE_QUEUE, SEND_QUEUE = 1, 2
ENDINGS = {
    "reset": (lambda peer: peer.reset(), "ECONNRESET"),
    "disconnect": (lambda peer: peer.disconnect(), "ECONNRESET"),
    "destroy": (lambda peer: peer.destroy(), "ECONNABORTED"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_broken_connection_completes_everything(trial, cell, ending):
    """When a connection breaks, sent and unsent data completes, and the error is not lost."""
    end, error = ENDINGS[ending]
    peer = trial.scripted(cell.family, window=2048)
    peer.send_each([MSS] * 5, MSG_ZEROCOPY | socket.MSG_EOR)
    peer.expect_completed()
    assert 0 < peer.transmitted() < 5 * MSS
    end(peer)
    completions = peer.completions()
    assert not any(completion.copied for completion in completions)
    assert peer.socket.pending_error() == error
    assert peer.try_send(MSS) == "EPIPE"


@pytest.mark.parametrize("ending", ENDINGS)
def test_broken_connection_waits_for_queued_clones(trial, cell, ending):
    """Unsent data completes at once, and data in a qdisc only when it has left."""
    peer = trial.scripted(cell.family, window=1024)
    with peer.path.held():
        peer.send_each([MSS] * 2, MSG_ZEROCOPY | socket.MSG_EOR)
        ENDINGS[ending][0](peer)
        peer.expect_completed(1)
    assert peer.completions() == [Completion(0, 0, copied=False)]


@pytest.mark.parametrize("window", [0, 2048], ids=["probing", "retransmitting"])
def test_timeout_completes_everything(trial, cell, window):
    """A connection that times out completes what it still held."""
    peer = trial.scripted(cell.family, window=window, hasty=True)
    peer.socket.set_option(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1)
    peer.send(5 * MSS)
    assert peer.completions() == [Completion(0, 0, copied=False)]
    assert peer.socket.pending_error() == "ETIMEDOUT"


def test_send_after_the_peers_fin(trial, cell):
    """The peer's FIN completes nothing, and a half-closed connection is still zerocopy."""
    peer = trial.scripted(cell.family)
    peer.send(MSS)
    peer.finish()
    peer.send(MSS)
    peer.expect_completed()
    peer.acknowledge(2 * MSS)
    assert peer.completions() == [Completion(0, 1, copied=False)]


@pytest.mark.parametrize("window", [0, 2048], ids=["unsent", "sent"])
def test_own_fin_completes_nothing(trial, cell, window):
    """After both sides have shut down, data completes with its ACK and can still be read."""
    peer = trial.scripted(cell.family, window=window)
    peer.send(MSS)
    peer.guest.agent.call("shutdown", peer.socket.fd, socket.SHUT_RDWR)
    peer.expect_completed()
    peer.finish()
    peer.acknowledge(0, window=2048)
    peer.acknowledge(MSS + 1)
    assert not peer.is_open()
    assert peer.completions() == [Completion(0, 0, copied=False)]


def test_reconnect_keeps_the_queue_and_the_counter(flow):
    """connect(AF_UNSPEC) keeps unread notifications, and ids go on over the next connection."""
    flow.send(1000)
    flow.wait_until_idle()
    flow.disconnect()
    flow.socket.pending_error()
    flow.connect()
    flow.send(1000)
    flow.wait_until_idle()
    assert flow.completions() == [Completion(0, 1, copied=False)]


def test_urgent_data_counts(flow):
    """MSG_OOB is a zerocopy send like any other."""
    flow.send(100_000, MSG_ZEROCOPY | socket.MSG_OOB)
    assert flow.completions() == [Completion(0, 0, copied=False)]
    assert flow.received(99_999) == flow.sent[0][:-1]


@pytest.mark.parametrize("size", [500, 20_000])
@pytest.mark.parametrize("way", ["flag", "option"])
def test_fast_open(trial, new_flow, way, size):
    """A send that opens the connection has one id, which waits for the SYN's data to be acked."""
    server = SERVER | WITHOUT_COOKIE | ON_EVERY_LISTENER
    trial.set_sysctl(trial.path.peer, "net.ipv4.tcp_fastopen", server)
    flow = new_flow(connect=False)
    flow.socket.set_option(socket.IPPROTO_TCP, abi.TCP_FASTOPEN_NO_COOKIE, 1)
    with flow.path.held():
        if way == "option":
            flow.socket.set_option(socket.IPPROTO_TCP, abi.TCP_FASTOPEN_CONNECT, 1)
            flow.socket.queue_connect(flow.peer_address)
        flags = MSG_ZEROCOPY | (socket.MSG_FASTOPEN if way == "flag" else 0)
        flow.send(size, flags, address=flow.peer_address if way == "flag" else None, partial=True)
        assert flow.completed_so_far() == []
    flow.accept()
    assert ids(flow.completions()) == [0]
    flow.send(size)
    assert flow.completions() == [Completion(1, 1, copied=False)]
    assert flow.received() == b"".join(flow.sent)


def test_blocking_fast_open_is_one_id(trial, new_flow):
    """Data in the SYN and the rest of the same send share one id."""
    flow = new_flow(connect=False)
    flow.socket.set_option(socket.IPPROTO_TCP, abi.TCP_FASTOPEN_NO_COOKIE, 1)
    buffer, address = flow.buffer(20_000), flow.peer_address
    flags = MSG_ZEROCOPY | socket.MSG_FASTOPEN
    arguments = (flow.socket.fd, buffer.address, len(buffer), flags, address, len(address))
    assert flow.record(trial.guest.agent.submit("sendto", *arguments), [buffer], flags) == 20_000
    flow.accept()
    assert ids(flow.completions()) == [0]
    assert flow.received() == buffer.data


@pytest.mark.parametrize(("sysctl", "error"), [(CLIENT, "EINPROGRESS"), (0, "EOPNOTSUPP")])
def test_fast_open_that_takes_nothing_uses_no_id(trial, new_flow, sysctl, error):
    """Without a cookie, or with Fast Open off, the opening send uses no id."""
    trial.set_sysctl(trial.path.sender, "net.ipv4.tcp_fastopen", sysctl)
    flow = new_flow(connect=False)
    with flow.path.held():
        flags = MSG_ZEROCOPY | socket.MSG_FASTOPEN
        assert flow.try_send(1000, flags, address=flow.peer_address) == error
    flow.connect()
    flow.send(1000)
    assert flow.completions() == [Completion(0, 0, copied=False)]


def test_refused_fast_open_uses_no_id(trial, new_flow):
    """A blocking send whose SYN is refused gives back the id that the SYN's data carried."""
    flow = new_flow(connect=False)
    flow.socket.set_option(socket.IPPROTO_TCP, abi.TCP_FASTOPEN_NO_COOKIE, 1)
    buffer, path = flow.buffer(500), flow.path
    closed = inet_address(path.peer_station.address(flow.family), path.new_port())
    flags = MSG_ZEROCOPY | socket.MSG_FASTOPEN
    arguments = (flow.socket.fd, buffer.address, len(buffer), flags, closed, len(closed))
    assert trial.guest.agent.submit("sendto", *arguments).outcome() == "ECONNREFUSED"
    flow.wait_until_idle()
    assert flow.completed_so_far() == []
    flow.connect()
    flow.send(1000)
    assert flow.completions() == [Completion(0, 0, copied=False)]


def test_sends_under_repair_keep_the_count(trial, cell):
    """Under TCP_REPAIR a send into no queue uses no id, and one into either queue completes."""
    peer = trial.scripted(cell.family)
    peer.socket.set_option(socket.IPPROTO_TCP, abi.TCP_REPAIR, 1)
    assert peer.try_send(MSS) == "EINVAL"
    peer.socket.set_option(socket.IPPROTO_TCP, abi.TCP_REPAIR_QUEUE, SEND_QUEUE)
    peer.send(MSS)
    peer.socket.set_option(socket.IPPROTO_TCP, abi.TCP_REPAIR_QUEUE, RECEIVE_QUEUE)
    peer.send(100)
    peer.expect_completed(1)
    peer.disconnect()
    assert peer.completions() == [Completion(0, 0, copied=False)]


@on("virtio-no-sg", protocol="tcp")
def test_tcp_without_gso_or_sg_copies_in_send(new_flow):
    """With TCP-MD5 on a device without scatter-gather, TCP copies at once and says so."""
    flow = new_flow(connect=False)
    flow.guest.require("TCP_MD5SIG")
    path = flow.path
    for set_option, other in (
        (flow.set_stored_option, path.peer_station),
        (flow.listener.set_option, path.sender_station),
    ):
        key = struct.pack("128s2xH4x80s", inet_address(other.address(flow.family), 0), 4, b"test")
        set_option(socket.IPPROTO_TCP, abi.TCP_MD5SIG, key)
    flow.connect()
    with path.held():
        flow.send(100, PLAIN)
        flow.send(1000)
        assert flow.completions() == [Completion(0, 0, copied=True)]
    assert flow.received() == b"".join(flow.sent)


def test_fast_open_server_sends_before_the_handshake_ends(trial, new_flow):
    """A socket that Fast Open has accepted shares pages while its SYN-ACK is still held."""
    flow, path = new_flow(connect=False), trial.path
    trial.set_sysctl(
        path.sender, "net.ipv4.tcp_fastopen", SERVER | WITHOUT_COOKIE | ON_EVERY_LISTENER
    )
    flow.socket.queue_listen()
    domain = flow.socket.option(socket.SOL_SOCKET, socket.SO_DOMAIN)
    client = trial.keep(path.peer.socket(domain, socket.SOCK_STREAM))
    client.set_option(socket.IPPROTO_TCP, abi.TCP_FASTOPEN_NO_COOKIE, 1)
    with path.held():
        client.send(b"?", socket.MSG_FASTOPEN | socket.MSG_DONTWAIT, flow.own_address)
        server = trial.sender(flow.socket.queue_accept())
        server.send(buffer := server.buffer(1000))
        path.barrier()
        assert server.read_completions() == []
        new = buffer.rewrite()
    assert client.next_message().data == new
    assert server.completions() == [Completion(0, 0, copied=False)]
