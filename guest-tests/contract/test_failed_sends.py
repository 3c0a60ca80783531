"""Which sends use an id: those that took at least one byte, and no others."""

import errno
import mmap
import socket
import struct

import pytest

from zcbed.testing import MSG_ZEROCOPY, PLAIN, Completion, ControlMessage, abi, ids, on

BAD_CONTROL = [ControlMessage(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, b"?")]


def unreadable(flow):
    buffer = flow.buffer(1000)
    buffer.protect(0)
    return buffer


def running_off_its_page(flow):
    return flow.buffer(500, flow.guest.page_size - 500).overrun(500)


def start_send(flow, buffer):
    arguments = (flow.socket.fd, buffer.address, len(buffer), MSG_ZEROCOPY, None, 0)
    return flow.guest.agent.start("sendto", *arguments)


@on("virtio", "virtio-no-sg", protocol="tcp")
def test_empty_send_uses_no_id(flow):
    """A send of no bytes uses no id and reports nothing."""
    buffer = flow.buffer(1000)
    for payload in (buffer[:0], [], buffer, [buffer[:0]] * 2, [buffer[:0], buffer, buffer[:0]]):
        flow.send(payload)
        flow.wait_until_idle()
    assert ids(flow.completions()) == [0, 1]
    assert flow.received() == buffer.data * 2


@on("virtio", "virtio-no-sg", protocol="udp")
def test_empty_datagram_uses_no_id(flow, check):
    """An empty datagram uses no id, and nor does an empty append to a corked one."""
    flow.send(100, MSG_ZEROCOPY | socket.MSG_MORE)
    flow.send(b"")
    assert flow.completions() == [Completion(0, 0, copied=True)]
    flow.send(b"")
    flow.wait_until_idle()
    check.equal(stray := flow.stray_ids(), [], "the empty send used an id, and reported it")
    flow.send(1000)
    assert ids(flow.completions()) == [1 + len(stray)]


@on("virtio", "virtio-no-sg", "loopback")
@pytest.mark.parametrize("bad", [unreadable, running_off_its_page])
def test_efault_uses_no_id(flow, bad):
    """A send that faults gives its id back and leaves nothing pinned, first or later."""
    for id_ in range(2):
        assert flow.try_send(bad(flow)) == "EFAULT"
        assert flow.completed_so_far() == []
        flow.send(1000)
        assert flow.completions() == [Completion(id_, id_, flow.expected().copied)]
    assert flow.received() == b"".join(flow.sent)


@on("virtio")
def test_failure_leaves_sends_in_flight_alone(flow):
    """A failed send neither completes nor renumbers the sends before it."""
    with flow.path.held():
        flow.send(1000)
        assert flow.try_send(unreadable(flow)) == "EFAULT"
        assert flow.try_send(1000, control=BAD_CONTROL) == "EINVAL"
        flow.send(1000)
        assert flow.completed_so_far() == []
    flow.wait_until_idle()
    assert flow.completions() == [Completion(0, 1, copied=False)]


@on("virtio", protocol="tcp")
@pytest.mark.parametrize("first", [MSG_ZEROCOPY, PLAIN], ids=["zerocopy", "plain"])
def test_failed_append_is_undone(flow, first):
    """A send that fails on a corked packet leaves that packet, its id and its flag as they were."""
    flow.cork(True)
    flow.send(100, first)
    assert flow.try_send(running_off_its_page(flow)) == "EFAULT"
    assert flow.try_send(100, control=BAD_CONTROL) == "EINVAL"
    assert flow.completed_so_far() == []
    flow.send(100)
    flow.cork(False)
    assert flow.completions() == [Completion(0, int(first == MSG_ZEROCOPY), copied=False)]
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="tcp")
@pytest.mark.parametrize("first", [MSG_ZEROCOPY, PLAIN], ids=["zerocopy", "plain"])
def test_failed_append_charges_nothing(flow, check, first):
    """What a faulting send had attached to a corked packet is uncharged again."""
    flow.cork(True)
    flow.send(100, first)
    before = flow.socket.memory()
    assert flow.try_send(running_off_its_page(flow)) == "EFAULT"
    after = flow.socket.memory()
    flow.cork(False)
    grown = after.wmem_queued - before.wmem_queued
    check.equal(grown / flow.guest.page_size, 0, "wmem_queued grew")
    assert after.fwd_alloc + grown >= before.fwd_alloc


@on("virtio", protocol="tcp")
def test_fault_after_some_bytes_is_a_short_send(flow):
    """A send that faults after a full packet returns what it took, and uses one id."""
    buffer = flow.buffer(256 << 10)
    assert 0 < flow.send(buffer.overrun(1000), partial=True) <= len(buffer)
    assert flow.completions() == [Completion(0, 0, copied=False)]
    assert flow.received() == flow.sent[0]


@on("virtio", protocol="udp")
@pytest.mark.parametrize("segment", [0, 1000], ids=["one", "many"])
@pytest.mark.parametrize("first", [MSG_ZEROCOPY, PLAIN], ids=["zerocopy", "plain"])
def test_failed_append_discards_the_datagram(flow, first, segment):
    """A fault drops the corked datagram: its earlier sends complete, the failed one does not."""
    flow.socket.set_option(socket.IPPROTO_UDP, abi.UDP_SEGMENT, segment)
    flow.send(100, first | socket.MSG_MORE)
    assert flow.try_send(unreadable(flow), MSG_ZEROCOPY | socket.MSG_MORE) == "EFAULT"
    assert ids(flow.completions()) == ([0] if first == MSG_ZEROCOPY else [])
    flow.send(1000)
    assert ids(flow.completions()) == [int(first == MSG_ZEROCOPY)]
    assert flow.received(1000) == flow.sent[-1]


@on("virtio")
def test_unconnected_send_uses_no_id(new_flow):
    """A send with nowhere to go uses no id."""
    flow = new_flow(connect=False)
    assert flow.try_send(1000) == ("EPIPE" if flow.protocol == "tcp" else "EDESTADDRREQ")
    flow.connect()
    flow.send(1000)
    assert flow.completions() == [Completion(0, 0, copied=False)]


@on("virtio")
def test_send_after_shutdown_uses_no_id(flow):
    """EPIPE uses no id, and the sends before the shutdown still complete."""
    with flow.path.held():
        flow.send(1000)
        flow.guest.agent.call("shutdown", flow.socket.fd, socket.SHUT_WR)
        assert flow.try_send(1000) == "EPIPE"
        assert flow.completed_so_far() == []
    assert flow.completions() == [Completion(0, 0, copied=False)]


@on("virtio", "virtio-no-sg")
def test_full_send_buffer_uses_no_id(flow):
    """EAGAIN uses no id, and a short send uses one."""
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_SNDBUFFORCE, 16 << 10)
    size = 1000 if flow.protocol == "udp" else 100_000
    with flow.path.held():
        outcomes = [flow.try_send(size) for _ in range(20 if flow.protocol == "udp" else 4)]
        assert outcomes[0] == "sent" and outcomes[-1] == "EAGAIN"
    assert sorted(ids(flow.completions())) == list(range(outcomes.count("sent")))
    flow.send(1000)
    assert ids(flow.completions()) == [outcomes.count("sent")]
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="tcp")
def test_blocking_send_is_one_id(flow):
    """A send that waits for room uses one id, which completes only after the call has returned."""
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_SNDBUFFORCE, 32 << 10)
    buffer = flow.buffer(400_000)
    with flow.path.held():
        sending = start_send(flow, buffer)
        assert sending.blocks()
    assert sending.finish() == flow.record(sending, [buffer], MSG_ZEROCOPY) == len(buffer)
    assert flow.completions() == [Completion(0, 0, copied=False)]
    assert flow.received() == buffer.data


@on("virtio", protocol="tcp")
def test_send_that_waits_is_overtaken_safely(flow, check):
    """While one thread waits for room, another's failed send leaves both ids right."""
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_SNDBUFFORCE, 32 << 10)
    buffer = flow.buffer(400_000)
    with flow.path.held():
        sending = start_send(flow, buffer)
        check.equal(sending.blocks(), True, "the send does not wait for room")
        check.equal(flow.try_send(1000, control=BAD_CONTROL), "EINVAL")
    sending.finish()
    flow.record(sending, [buffer], MSG_ZEROCOPY)
    flow.wait_until_idle()
    flow.send(1000)
    assert ids(flow.completions()) == [0, 1]


@on("virtio", protocol="tcp")
def test_tracker_is_not_extended_past_a_waiting_send(flow, check):
    """Once a waiting send has the next id, a later one does not join the packet before both."""
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_SNDBUFFORCE, 0)
    # The large send cannot share the first one's tracker, and finds no room for a packet.
    first = flow.memory.scattered(8, 100)
    large, small = flow.buffer(512 << 10), flow.buffer(100)
    flow.cork(True)
    with flow.path.held():
        flow.send(first)
        waiting = start_send(flow, large)
        check.equal(waiting.blocks(), True, "the send does not wait for room")
        joined = "a send joined a packet whose ids it does not follow"
        check.equal(flow.try_send(small), "EAGAIN", joined)
        flow.cork(False)
        flow.socket.set_option(socket.SOL_SOCKET, abi.SO_SNDBUFFORCE, 8 << 20)
    waiting.finish()
    flow.record(waiting, [large], MSG_ZEROCOPY)
    flow.send(small)
    assert sorted(ids(flow.completions())) == [0, 1, 2]
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="udp")
@pytest.mark.parametrize("ending", ["room", "shutdown"])
def test_datagrams_that_wait_for_room_have_an_id_each(flow, trial, ending):
    """Threads that wait at once are each charged, and use an id only if their datagram is sent."""
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_SNDBUFFORCE, 0)
    buffers = [flow.buffer(b"w" * 1000) for _ in range(2)]
    with flow.path.held():
        while flow.try_send(b"w" * 1000) == "sent":
            assert flow.ledger.next_id < 20, "the send buffer never fills"
        waiting = []
        for buffer in buffers:
            waiting.append(start_send(flow, buffer))
            assert waiting[-1].blocks()
        trial.expect_locked(2 * (flow.ledger.next_id + len(waiting)))
        if ending == "shutdown":
            flow.guest.agent.call("shutdown", flow.socket.fd, socket.SHUT_WR)
            assert [call.outcome() for call in waiting] == ["EPIPE"] * 2
        assert flow.completed_so_far() == []
    for call, buffer in zip(waiting, buffers, strict=True):
        if ending == "room":
            call.finish()
            flow.record(call, [buffer], MSG_ZEROCOPY)
    assert sorted(ids(flow.completions())) == list(range(len(flow.sent)))
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="udp")
@pytest.mark.parametrize("segment", [0, 1000], ids=["fragmented", "segmented"])
def test_fault_late_in_a_datagram_uses_no_id(flow, segment):
    """A fault after several fragments or pages frees them all, and sends and reports nothing."""
    flow.socket.set_option(socket.IPPROTO_UDP, abi.UDP_SEGMENT, segment)
    buffer = flow.buffer(10_000, -10_000 % flow.guest.page_size)
    assert flow.try_send(buffer.overrun(1)) == "EFAULT"
    assert flow.completed_so_far() == []
    flow.send(buffer)
    assert flow.completions() == [Completion(0, 0, copied=not segment)]
    assert flow.received() == buffer.data


@on("virtio", protocol="udp")
def test_oversize_datagram_uses_no_id(flow):
    """EMSGSIZE uses no id, alone or on a corked datagram."""
    assert flow.try_send(65528) == "EMSGSIZE"
    flow.send(1000, MSG_ZEROCOPY | socket.MSG_MORE)
    assert flow.try_send(65000, MSG_ZEROCOPY | socket.MSG_MORE) == "EMSGSIZE"
    assert ids(flow.completions()) == [0]
    flow.send(1000)
    assert flow.completions() == [Completion(1, 1, copied=False)]


@on("virtio", protocol="udp")
@pytest.mark.parametrize("cause", ["segment-size", "netfilter"])
def test_datagram_refused_after_the_append_uses_no_id(flow, trial, check, cause):
    """A failed send uses no id, however late it fails."""
    if cause == "netfilter":
        trial.keep(flow.path.firewall(f"udp sport {flow.port} udp length > 2000 drop"))
    # udp_send_skb() refuses more than UDP_MAX_SEGMENTS, and passes on the verdict of netfilter.
    size, error = {"segment-size": (10, "EINVAL"), "netfilter": (1000, "EPERM")}[cause]
    control = [ControlMessage(socket.IPPROTO_UDP, abi.UDP_SEGMENT, struct.pack("H", size))]
    assert flow.try_send(8000, control=control) == error
    check.equal(stray := flow.stray_ids(), [], "the failed send used an id, and reported it")
    flow.send(1000)
    assert flow.completions() == [Completion(len(stray), len(stray), copied=False)]
    assert flow.received() == flow.sent[0]


@on("virtio")
def test_secret_memory_is_refused(flow, trial):
    """Memory that cannot be pinned gives EFAULT; the send does not fall back to copying."""
    agent = flow.guest.agent
    secret = agent.submit("memfd_secret", 0)
    if secret.status() == -errno.ENOSYS:
        pytest.skip("the kernel lacks memfd_secret")
    agent.post("ftruncate", secret, flow.guest.page_size)
    buffer = flow.memory.map(1000, flags=mmap.MAP_SHARED, fd=secret.result())[:1000]
    agent.post("close", secret)
    buffer.write(flow.memory.generate(1000))
    flow.send(buffer, PLAIN)
    assert flow.try_send(buffer) == "EFAULT"
    buffer.unmap()
    flow.send(1000)
    assert flow.completions() == [Completion(0, 0, copied=False)]
    assert flow.received() == b"".join(flow.sent)
