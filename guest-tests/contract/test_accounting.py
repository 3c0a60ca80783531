"""Counters that show an error only when it is repeated many times."""

import socket

import pytest

from zcbed.testing import MSG_ZEROCOPY, MSS, PLAIN, abi, inet_address, on

# Each CPU keeps up to this many pages of TCP's count to itself, either way.
CPU_BATCH = 1 << 20
OPEN_WINDOW = 1 << 22
PACKET, ROUNDS = 32 << 10, 200
PACKETS = {
    "pure": [(PACKET, MSG_ZEROCOPY)],
    "plain-first": [(101, PLAIN), (PACKET, MSG_ZEROCOPY)],
    "plain-last": [(PACKET, MSG_ZEROCOPY), (101, PLAIN)],
}


@on("virtio", protocol="tcp", family="ipv4")
@pytest.mark.parametrize("ending", ["purged", "split", "trimmed"])
@pytest.mark.parametrize("shape", PACKETS)
def test_tcp_memory_returns_to_its_start(trial, cell, shape, ending):
    """However packets are built, split, trimmed or purged, TCP uncharges what it charged."""
    namespace, page = trial.path.sender, trial.guest.page_size
    trial.limit_option_memory(1 << 20)
    peer = trial.scripted(cell.family, window=0)
    before, buffer = namespace.tcp_memory(), peer.buffer(PACKET)
    *leading, last = (flags for _, flags in PACKETS[shape])
    parts = [buffer[:size] for size, _ in PACKETS[shape]]
    peer.send_each(parts * ROUNDS, [*leading, last | socket.MSG_EOR])
    queued = (namespace.tcp_memory() - before) * page
    if shape != "pure" or trial.guest.kernel.version < (5, 16):
        assert queued > ROUNDS * PACKET - 2 * CPU_BATCH, "user pages in mixed packets are charged"
    else:
        assert queued < ROUNDS * page + 2 * CPU_BATCH, "pure zerocopy pages are not charged"
    size = sum(size for size, _ in PACKETS[shape])
    if ending == "split":
        # A window that ends inside each packet in turn.
        steps = [(0, start + MSS + 128) for start in range(0, ROUNDS * size, size)]
        peer.acknowledge_each(steps)
    elif ending == "trimmed":
        # An ACK that ends inside each packet in turn, a few at a time as the window lets them out.
        peer.acknowledge(0, window=OPEN_WINDOW)
        while ends := range(peer.acknowledged + size - 1, peer.transmitted(), size):
            peer.acknowledge_each([(end, OPEN_WINDOW) for end in ends])
    peer.disconnect()
    peer.completions()
    assert abs(namespace.tcp_memory() - before) * page < 2 * CPU_BATCH


@on("loopback", protocol="udp", family="ipv4")
@pytest.mark.parametrize("fate", ["merged", "closed", "aborted", "refused"])
def test_trackers_and_users_are_freed(trial, cell, fate):
    """No end of a send leaks its tracker, or its reference to the user."""
    guest, agent, rounds = trial.guest, trial.guest.agent, 200
    address = inet_address("127.0.0.1", 9)
    before = guest.slab_objects("skbuff_head_cache", "uid_cache")
    guest.limit_locked_memory(0 if fate == "refused" else 1 << 20)
    flags = MSG_ZEROCOPY | (socket.MSG_MORE if fate == "closed" else 0)
    sends = []
    for _ in range(rounds):
        guest.charge_to_new_user()
        with trial.path.sender.socket() as sock:
            sock.queue_option(socket.SOL_SOCKET, abi.SO_ZEROCOPY, 1)
            data = 1 if fate == "aborted" else b"." * 200
            for _ in range(2):
                sends.append(agent.submit("sendto", sock.fd, data, 200, flags, address, 16))
    expected = {"aborted": "EFAULT", "refused": "ENOBUFS"}.get(fate, "ok")
    assert {send.outcome() for send in sends} == {expected}

    def grown():
        after = guest.slab_objects(*before)
        return [name for name in before if after[name] - before[name] > rounds * 3 // 4]

    guest.patience.until(lambda: not grown(), lambda: f"objects leak from {grown()}")
