"""The rarer ways in which a send fails after it has taken an id, which it must then give back."""

import socket
import struct

import pytest

from zcbed.testing import MSG_ZEROCOPY, MSS, PLAIN, Completion, abi, ids, on

pytestmark = on("virtio", protocol="tcp", family="ipv4")

RECEIVE_QUEUE, MSG_PROBE = 1, 0x10
IP_MTU_DISCOVER, IPV6_MTU_DISCOVER, PMTUDISC_DO = 10, 23, 2


def expect_first_id_unused(flow):
    assert flow.completed_so_far() == []
    flow.send(1000)
    assert flow.completions() == [Completion(0, 0, copied=False)]


def blocking_send(flow, buffer):
    return "sendto", flow.socket.fd, buffer.address, len(buffer), MSG_ZEROCOPY, None, 0


def set_send_timeout(flow, microseconds):
    flow.socket.set_option(
        socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("qq", 0, microseconds)
    )


def test_send_during_the_handshake_uses_no_id(new_flow):
    """A send that cannot wait for the connection, or waits in vain, uses no id."""
    flow = new_flow(connect=False)
    agent, address = flow.guest.agent, flow.peer_address
    set_send_timeout(flow, 1)
    with flow.path.held():
        assert (
            agent.submit("connect", flow.socket.fd, address, len(address)).outcome()
            == "EINPROGRESS"
        )
        assert flow.try_send(1000) == "EAGAIN"
        assert agent.submit(*blocking_send(flow, flow.buffer(1000))).outcome() == "EAGAIN"
        assert (
            flow.try_send(1000, MSG_ZEROCOPY | socket.MSG_FASTOPEN, address=address) == "EALREADY"
        )
    flow.accept()
    expect_first_id_unused(flow)


def test_fast_open_on_a_connection_uses_no_id(flow):
    """MSG_FASTOPEN on a connected socket fails, alone and on a corked packet, and uses no id."""
    flags = MSG_ZEROCOPY | socket.MSG_FASTOPEN
    flow.cork(True)
    for _ in range(2):
        assert flow.try_send(100, flags, address=flow.peer_address) == "EISCONN"
        flow.send(100)
    flow.cork(False)
    assert flow.completions() == [Completion(0, 1, copied=False)]


def test_fast_open_that_faults_uses_no_id(new_flow):
    """If the SYN's data cannot be read, the connection opens without it and no id is used."""
    flow = new_flow(connect=False)
    flow.socket.set_option(socket.IPPROTO_TCP, abi.TCP_FASTOPEN_NO_COOKIE, 1)
    buffer = flow.buffer(500)
    buffer.protect(0)
    with flow.path.held():
        flags = MSG_ZEROCOPY | socket.MSG_FASTOPEN
        assert flow.try_send(buffer, flags, address=flow.peer_address) == "EINPROGRESS"
    flow.accept()
    expect_first_id_unused(flow)


def test_fault_under_repair_uses_no_id(trial, cell, check):
    """A send into TCP_REPAIR's receive queue that faults uses no id."""
    peer = trial.scripted(cell.family)
    peer.socket.set_option(socket.IPPROTO_TCP, abi.TCP_REPAIR, 1)
    peer.socket.set_option(socket.IPPROTO_TCP, abi.TCP_REPAIR_QUEUE, RECEIVE_QUEUE)
    buffer = peer.buffer(MSS)
    buffer.protect(0)
    assert peer.try_send(buffer) == "EFAULT"
    check.equal(peer.stray_ids(), [], "the failed send used an id, and reported it")


@on("virtio", protocol="udp")
def test_pending_error_uses_no_id(flow, trial):
    """A send that reports an earlier datagram's ICMP error has not been sent, and uses no id."""
    limit = "net.ipv4.icmp_ratelimit" if flow.family == "ipv4" else "net.ipv6.icmp.ratelimit"
    trial.set_sysctl(flow.path.peer, limit, 0)
    flow.receiver.close()
    flow.send(1000)
    assert flow.completions() == [Completion(0, 0, copied=False)]
    flow.guest.patience.until(flow.socket.poll, "no ICMP error arrived")
    assert flow.try_send(1000) == "ECONNREFUSED"
    assert flow.completed_so_far() == []
    flow.send(1000)
    assert flow.completions() == [Completion(1, 1, copied=False)]


@on("virtio", protocol="udp")
def test_datagram_that_may_not_be_fragmented_uses_no_id(flow):
    """Beyond the MTU under PMTUDISC_DO a send fails; an append also ends the sends before it."""
    option = IP_MTU_DISCOVER if flow.family == "ipv4" else IPV6_MTU_DISCOVER
    flow.socket.set_option(flow.ledger.channel[0], option, PMTUDISC_DO)
    assert flow.try_send(2000) == "EMSGSIZE"
    flow.send(1000, MSG_ZEROCOPY | socket.MSG_MORE)
    assert flow.try_send(1000) == "EMSGSIZE"
    assert ids(flow.completions()) == [0]
    flow.send(1000)
    assert flow.completions() == [Completion(1, 1, copied=False)]


@on("virtio", protocol="udp")
@pytest.mark.parametrize("flags", [MSG_ZEROCOPY, PLAIN], ids=["zerocopy", "plain"])
def test_append_of_one_fragment_too_many_uses_no_id(flow, flags):
    """An append that finds a datagram's fragments used up fails, and completes those before it."""
    flow.socket.set_option(socket.IPPROTO_UDP, abi.UDP_SEGMENT, 1000)
    # Appends are copied, each into a fragment. One of over 32 bytes may straddle two.
    fitting = [300, *[16] * (flow.guest.max_skb_frags - 1)]
    flow.send_each(fitting, MSG_ZEROCOPY | socket.MSG_MORE)
    assert flow.try_send(16, flags) == "EMSGSIZE"
    assert ids(flow.completions()) == list(range(len(fitting)))
    flow.send(1000)
    assert ids(flow.completions()) == [len(fitting)]
    assert flow.received(1000) == flow.sent[-1]


@on("virtio", family="ipv4")
def test_send_that_times_out_has_an_id_only_for_what_it_took(flow):
    """SO_SNDTIMEO ends a send short, with one id, or with EAGAIN and none."""
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_SNDBUFFORCE, 0)
    set_send_timeout(flow, 1)
    with flow.path.held():
        for _ in range(20):
            buffer = flow.buffer(1000 if flow.protocol == "udp" else 100_000)
            if (call := flow.guest.agent.submit(*blocking_send(flow, buffer))).outcome() != "ok":
                break
            flow.record(call, [buffer], MSG_ZEROCOPY)
        assert call.outcome() == "EAGAIN"
        assert flow.completed_so_far() == []
    assert sorted(ids(flow.completions())) == list(range(len(flow.sent)))
    flow.send(1000)
    assert ids(flow.completions()) == [len(flow.sent) - 1]
    assert flow.received() == b"".join(flow.sent)


@pytest.mark.parametrize("took", [False, True], ids=["nothing", "some"])
def test_reset_ends_a_waiting_send(trial, cell, took):
    """A send that a reset wakes has an id only if it took bytes, and all before it complete."""
    peer = trial.scripted(cell.family, window=0)
    peer.socket.set_option(socket.SOL_SOCKET, abi.SO_SNDBUFFORCE, 0)
    peer.send(100 if took else 8 * MSS, MSG_ZEROCOPY | (0 if took else socket.MSG_EOR))
    buffer = peer.buffer(200_000)
    sending = peer.guest.agent.start(*blocking_send(peer, buffer))
    assert sending.blocks()
    peer.reset()
    if took:
        sending.finish()
        assert 0 < peer.record(sending, [buffer], MSG_ZEROCOPY) < len(buffer)
    else:
        assert sending.outcome() == "ECONNRESET"
    assert ids(peer.completions()) == ([0, 1] if took else [0])


@on("virtio", protocol="udp")
def test_sendmmsg_stops_at_a_fault(flow):
    """The messages before one that faults have an id each, and it and those behind it have none."""
    buffers = [flow.buffer(1000) for _ in range(4)]
    buffers[2].protect(0)
    with pytest.raises(AssertionError, match="sent 2 of 4"):
        flow.send_batch(buffers)
    flow.send(1000)
    assert ids(flow.completions()) == [0, 1, 2]
    assert flow.received() == b"".join(flow.sent)


@on("virtio")
def test_failed_plain_append_takes_no_id_back(flow):
    """A send without the flag has no id to give back, even if it fails on a zerocopy packet."""
    buffer = flow.shaped_buffer("many", count=1)[:100]
    flow.send(buffer, MSG_ZEROCOPY | socket.MSG_MORE)
    unreadable = flow.buffer(100)
    unreadable.protect(0)
    assert flow.try_send(unreadable, PLAIN) == "EFAULT"
    flow.send(100)
    assert ids(flow.completions()) == [0, 1]


@on("virtio", protocol="udp")
def test_datagram_that_is_never_built_uses_no_id(flow):
    """A send that is refused for its flags or its address, or only probes the path, uses no id."""
    port_zero = flow.peer_address[:2] + bytes(2) + flow.peer_address[4:]
    assert flow.try_send(1000, address=port_zero) == "EINVAL"
    buffer = flow.buffer(1000)
    arguments = (buffer.address, len(buffer), MSG_ZEROCOPY | MSG_PROBE, None, 0)
    flow.guest.agent.call("sendto", flow.socket.fd, *arguments)
    expect_first_id_unused(flow)
    assert flow.received() == flow.sent[0]


@on("virtio", protocol="udp")
@pytest.mark.parametrize("corked", [False, True], ids=["alone", "append"])
def test_fragments_beyond_the_send_buffer_use_no_id(flow, corked):
    """A datagram that runs out of send buffer between two IP fragments frees them all."""
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_SNDBUFFORCE, 0)
    if corked:
        flow.send(100, MSG_ZEROCOPY | socket.MSG_MORE)
    assert flow.try_send(30_000) == "ENOBUFS"
    assert ids(flow.completed_so_far()) == ([0] if corked else [])
    flow.send(1000)
    assert flow.completions() == [Completion(int(corked), int(corked), copied=False)]
    assert flow.received(1000) == flow.sent[-1]


@on("virtio", protocol="udp")
def test_datagram_that_finds_the_qdisc_full(flow, check):
    """A drop that the sender is not told of completes, and one that fails the send uses no id."""
    with flow.path.held() as hold, hold.full():
        flow.send(1000)
        assert flow.completions() == [Completion(0, 0, copied=False)]
        flow.socket.set_option(*flow.ledger.channel, 1)
        assert flow.try_send(1000) == "ENOBUFS"
    check.equal(stray := flow.stray_ids(), [], "the failed send used an id, and reported it")
    flow.send(1000)
    assert ids(flow.completions()) == [1 + len(stray)]


def test_segment_that_finds_the_qdisc_full_stays_pending(trial, cell):
    """TCP keeps a packet that it could not hand down, and later sends it from the pages."""
    peer = trial.scripted(cell.family)
    with peer.path.held() as hold, hold.full():
        peer.send(buffer := peer.buffer(MSS))
        assert peer.transmitted() == 0
    peer.expect_completed()
    new = buffer.rewrite()
    peer.acknowledge_up_to(MSS)
    assert peer.completions() == [Completion(0, 0, copied=False)]
    assert peer.segments() == [(0, new)]
