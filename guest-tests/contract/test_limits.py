"""Locked memory, option memory and the size of one tracker: each limit, and the way back."""

import socket
import struct

import pytest

from zcbed.testing import MSG_ZEROCOPY, PLAIN, Completion, abi, ids, on

pytestmark = on("virtio")

CLONE_NEWUSER = 0x10000000
TRACKER_BYTES, TRACKER_SENDS = 512 << 10, 65534


@on("virtio", "virtio-no-sg")
def test_send_is_charged_its_whole_pages_and_two(flow, trial):
    """A send needs its whole pages plus two of RLIMIT_MEMLOCK, even if it is then copied."""
    page = flow.guest.page_size
    header = 8 if flow.protocol == "udp" else 0
    for size in (1, page - 1 - header, page - header, 3 * page + 1):
        size = min(size, 60_000) if flow.protocol == "udp" else size
        buffer, charge = flow.buffer(size, offset=page - 1), (size + header) // page + 2
        with flow.path.held():
            flow.guest.limit_locked_memory(charge * page - 1)
            assert flow.try_send(buffer) == "ENOBUFS"
            flow.guest.limit_locked_memory(charge * page)
            flow.send(buffer)
            trial.expect_locked(charge)
        flow.completions()
    assert flow.ledger.next_id == 4
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="tcp")
def test_oversize_send_is_refused_whole(new_flow, trial):
    """For an ordinary user a send above the limit is ENOBUFS, not short, and reports nothing."""
    worker = trial.worker()
    flow, page = new_flow(process=worker), trial.guest.page_size
    trial.guest.limit_locked_memory(16 * page, worker)
    worker.become(trial.guest.new_uid())
    assert flow.try_send(64 * page) == "ENOBUFS"
    assert flow.socket.poll() == 0
    flow.send(page)
    assert flow.completions() == [Completion(0, 0, copied=False)]


@on("virtio", protocol="tcp", family="ipv4")
def test_large_send_is_charged_for_all_that_it_offers(flow, trial):
    """A send is charged by its full length, even if it is cut short, and refunded as much."""
    page, size = flow.guest.page_size, 5 << 20
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_SNDBUFFORCE, 16 << 10)
    buffer = flow.memory.map(size)
    with flow.path.held():
        flow.guest.limit_locked_memory(size + page)
        assert flow.try_send(buffer) == "ENOBUFS"
        flow.guest.limit_locked_memory(size + 2 * page)
        assert flow.send(buffer, partial=True) < size
        trial.expect_locked(size // page + 2)
    assert flow.completions() == [Completion(0, 0, copied=False)]


@on("virtio", protocol="udp", family="ipv4")
def test_limit_beyond_32_bits_is_not_truncated(flow):
    """A limit whose low 32 bits are zero, in bytes or in pages, is a large one."""
    for limit in (1 << 32, flow.guest.page_size << 32):
        flow.guest.limit_locked_memory(limit)
        assert flow.try_send(1000) == "sent"


def test_limit_spans_a_users_sockets_and_recovers(new_flow):
    """All of a user's sockets share the limit, and a completion refunds before it is read."""
    first, second = new_flow(), new_flow()
    first.guest.limit_locked_memory(4 * first.guest.page_size)
    with first.path.held():
        first.send(1000)
        second.send(1000)
        assert [first.try_send(1000), second.try_send(1000)] == ["ENOBUFS"] * 2
        second.send(1000, PLAIN)
    for flow in (first, second):
        flow.wait_until_idle()
    with first.path.held():
        second.send_each([1000] * 2)
    assert ids(second.completions()) == [0, 1, 2]


def test_charge_stays_with_the_user_who_sent(flow, trial):
    """Another user has a limit of their own, and the refund goes to the one who was charged."""
    sender = flow.guest.agent.call("getuid")
    with flow.path.held():
        flow.send(1000)
        flow.guest.charge_to_new_user()
        trial.expect_locked(0)
    flow.completions()
    trial.expect_locked(0)
    flow.guest.agent.call("setresuid", sender, 0, 0)


def test_append_is_charged_to_the_packets_first_user(flow, trial):
    """Sends that share a tracker are charged to one user, so that its one refund is right."""
    sender = flow.guest.agent.call("getuid")
    flow.cork(True)
    flow.send(100)
    flow.guest.charge_to_new_user()
    flow.send(100)
    trial.expect_locked(0)
    flow.guest.agent.call("setresuid", sender, 0, 0)
    trial.expect_locked(4)
    flow.cork(False)


def test_append_is_charged_and_refused_like_any_send(flow, trial):
    """Each send into a corked packet is charged, and a refused one harms none before it."""
    page = flow.guest.page_size
    flow.cork(True)
    flow.send_each([100] * 3)
    trial.expect_locked(6)
    flow.guest.limit_locked_memory(7 * page)
    assert flow.try_send(100) == "ENOBUFS"
    flow.cork(False)
    assert [completion[:2] for completion in flow.completions()] == [(0, 2)]
    flow.send(1000)
    assert flow.completions() == [Completion(3, 3, copied=False)]


@pytest.mark.parametrize("who", ["capable", "capable-in-own-namespace", "unlimited"])
def test_who_is_exempt(new_flow, trial, who):
    """CAP_IPC_LOCK of the initial user namespace, or no limit, exempts; nothing else does."""
    guest, worker = trial.guest, trial.worker()
    flow = new_flow(process=worker)
    guest.limit_locked_memory(None if who == "unlimited" else 0, worker)
    if who == "capable":
        guest.set_lock_capability(True, worker)
    elif who == "capable-in-own-namespace":
        guest.require("USER_NS")
        worker.call("unshare", CLONE_NEWUSER)
    assert flow.try_send(1000) == ("ENOBUFS" if who == "capable-in-own-namespace" else "sent")


@on("virtio", family="ipv4")
@pytest.mark.parametrize("mix", ["ec", "ce", "cec"])
def test_exempt_send_is_neither_charged_nor_refunded(flow, trial, mix):
    """Of the sends in one packet, those made with CAP_IPC_LOCK cost nothing and return nothing."""
    trial.defer(flow.guest.set_lock_capability, False)
    flow.cork(True)
    for count, kind in enumerate(mix, 1):
        flow.guest.set_lock_capability(kind == "e")
        flow.send(100)
        flow.guest.set_lock_capability(False)
        trial.expect_locked(2 * mix[:count].count("c"))
    flow.cork(False)


@on("virtio", protocol="udp")
def test_option_memory_bounds_sends_in_flight(flow, trial):
    """Trackers are charged to optmem_max: ENOBUFS at the limit, and no gap in the ids after it."""
    with flow.path.held():
        flow.send(100)
        each = flow.socket.memory().optmem
        assert each > 0
        # The kernel asks for room for a little less than it then charges.
        trial.limit_option_memory(3 * each + each // 4)
        assert [flow.try_send(100) for _ in range(3)] == ["sent", "sent", "ENOBUFS"]
        assert flow.socket.memory().optmem == 3 * each
        trial.expect_locked(6)
        flow.send(100, PLAIN)
    flow.wait_until_idle()
    assert flow.socket.memory().optmem == each, "merged notifications stay charged"
    flow.send(100)
    assert ids(flow.completions()) == [0, 1, 2, 3]


@on("virtio", protocol="tcp")
def test_option_memory_bounds_unacknowledged_sends(trial, cell):
    """TCP gives ENOBUFS when its trackers fill optmem_max, and takes sends again after an ACK."""
    peer = trial.scripted(cell.family)
    peer.send_apart([100])
    each = peer.socket.memory().optmem
    trial.limit_option_memory(3 * each + each // 4)
    peer.send_apart([100, 100])
    assert peer.try_send(100) == "ENOBUFS"
    assert peer.socket.memory().optmem == 3 * each > 0
    trial.expect_locked(6)
    peer.send(100, PLAIN)
    peer.acknowledge(400)
    assert peer.socket.memory().optmem == each, "merged notifications stay charged"
    peer.send(100)
    peer.acknowledge(500)
    assert ids(peer.completions()) == [0, 1, 2, 3]


@on("virtio", protocol="udp")
def test_unread_notifications_stay_charged(flow, trial):
    """Unmerged notifications count against optmem_max until they are read; merged ones do not."""
    flow.queue_unmerged(4)
    trial.limit_option_memory(flow.socket.memory().optmem)
    assert flow.try_send(1000) == "ENOBUFS"
    assert sorted(ids(flow.completions())) == [0, 1, 2, 3]
    for _ in range(12):
        flow.send(1000)
        flow.wait_until_idle()
    assert flow.completions() == [Completion(4, 15, copied=False)]


@on("virtio", protocol="tcp")
@pytest.mark.parametrize("sizes", [(0,), (1,), (-100, 100), (-100, 101)], ids=str)
def test_tracker_grows_to_512_kib(trial, cell, sizes):
    """Queued sends share a tracker up to 512 KiB; past that they complete on their own."""
    peer = trial.scripted(cell.family, window=0)
    peer.send(1000)
    each = peer.socket.memory().optmem
    peer.send_each([TRACKER_BYTES - 1000 + sizes[0], *sizes[1:]])
    last, total = peer.ledger.next_id - 1, TRACKER_BYTES + sum(sizes)
    shared = total == TRACKER_BYTES
    assert peer.socket.memory().optmem == (1 if shared else 2) * each
    peer.acknowledge_up_to(total - 1)
    peer.expect_completed(*range(0 if shared else last))
    peer.acknowledge(total)
    assert ids(peer.completions()) == list(range(0 if shared else last, last + 1))


def send_single_bytes(peer, count):
    """Make `count` zerocopy sends of one byte, a thousand to a system call."""
    size = min(count, 1024)
    data = peer.buffer(size)
    vectors = peer.buffer(b"".join(struct.pack("PN", data.address + i, 1) for i in range(size)))
    places = range(vectors.address, vectors.address + len(vectors), 16)
    table = peer.buffer(b"".join(struct.pack(abi.MMSGHDR, 0, 0, p, 1, 0, 0, 0, 0) for p in places))
    agent, flags = peer.guest.agent, MSG_ZEROCOPY | socket.MSG_DONTWAIT
    for done in range(0, count, size):
        wanted = min(size, count - done)
        taken = agent.call("sendmmsg", peer.socket.fd, table.address, wanted, flags)
        peer.sent.append(data.data[:taken])
        for _ in range(taken):
            peer.ledger.issue()
        assert taken == wanted, f"the send with id {peer.ledger.next_id} failed"


@on("virtio", protocol="tcp", family="ipv4")
def test_tracker_covers_at_most_65534_sends(trial, cell):
    """More sends than a tracker can count start a new one, and ids pass 16 bits."""
    peer = trial.scripted(cell.family, window=0)
    trial.guest.limit_locked_memory(None)
    # Before 5.16 each of these bytes takes a page of TCP's memory.
    trial.set_sysctl(trial.guest.initial_namespace, "net.ipv4.tcp_mem", "1000000 " * 3)
    send_single_bytes(peer, TRACKER_SENDS)
    each = peer.socket.memory().optmem
    send_single_bytes(peer, 1)
    assert peer.socket.memory().optmem == 2 * each
    send_single_bytes(peer, 10)
    peer.send(TRACKER_BYTES)
    peer.disconnect()
    assert peer.completions() == [Completion(0, TRACKER_SENDS + 11, copied=False)]
