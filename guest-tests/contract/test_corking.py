"""Several sends in one packet, flagged and plain."""

import itertools
import socket

import pytest

from zcbed.testing import MSG_ZEROCOPY, PLAIN, Completion, abi, ids, on

FLAGS = {"z": MSG_ZEROCOPY, "p": PLAIN}
MIXES = ["".join(mix) for size in (1, 2, 3) for mix in itertools.product("zp", repeat=size)]
MIXES = [mix for mix in MIXES if "z" in mix]


def send_within_the_reserve(flow, check, sends):
    """Make each send, and see by how many pages, begun ones included, any overdraws the socket."""
    lowest = 0
    for kind, payload in sends:
        flow.send(payload, FLAGS[kind])
        lowest = min(lowest, flow.socket.memory().fwd_alloc)
    check.equal(lowest // flow.guest.page_size, 0, "sk_forward_alloc is negative")


@on("virtio", protocol="tcp")
@pytest.mark.parametrize("mix", MIXES)
def test_corked_tcp_shares_only_the_flagged_parts(flow, check, mix):
    """In one segment, flagged parts stay shared, plain parts are copied, and only flagged count."""
    buffers = [flow.buffer(301) for _ in mix]
    with flow.path.held() as hold:
        flow.cork(True)
        send_within_the_reserve(flow, check, zip(mix, buffers, strict=True))
        flow.cork(False)
        assert flow.completed_so_far() == []
        assert hold.packets() == 1
        new = [buffer.rewrite() for buffer in buffers]
    parts = zip(mix, flow.sent, new, strict=True)
    assert flow.received() == b"".join(now if kind == "z" else old for kind, old, now in parts)
    assert flow.completions() == [Completion(0, mix.count("z") - 1, copied=False)]


@on("virtio", protocol="udp")
@pytest.mark.parametrize("segment", [0, 1000], ids=["one", "many"])
@pytest.mark.parametrize("mix", MIXES)
def test_corked_udp_is_one_notification(flow, mix, segment):
    """A corked datagram completes once, when it has left; only an opening GSO append shares."""
    flow.socket.set_option(socket.IPPROTO_UDP, abi.UDP_SEGMENT, segment)
    buffers = [flow.buffer(400) for _ in mix]
    with flow.path.held():
        flow.cork(True)
        for kind, buffer in zip(mix, buffers, strict=True):
            flow.send(buffer, FLAGS[kind])
        assert flow.completed_so_far() == []
        flow.cork(False)
        assert flow.completed_so_far() == []
        new = [buffer.rewrite() for buffer in buffers]
    opening_shares = bool(segment) and mix[0] == "z"
    head = flow.copied_head() if opening_shares else len(new[0])
    assert flow.received() == flow.sent[0][:head] + new[0][head:] + b"".join(flow.sent[1:])
    copied = not opening_shares or mix.count("z") > 1
    assert flow.completions() == [Completion(0, mix.count("z") - 1, copied)]


@on("virtio", "virtio-no-sg", "loopback", protocol="udp")
@pytest.mark.parametrize("size", [300, 2000], ids=["whole", "fragmented"])
@pytest.mark.parametrize("mix", ["zz", "pz", "zp", "zpzz"])
def test_msg_more_is_one_notification(flow, mix, size):
    """Sends joined by MSG_MORE complete together, also across IP fragments."""
    for _ in range(2):
        first = flow.ledger.next_id
        for index, kind in enumerate(mix, 1):
            assert flow.read_completions() == []
            flow.send(size, FLAGS[kind] | (socket.MSG_MORE if index < len(mix) else 0))
        last = flow.ledger.next_id - 1
        assert flow.received() == b"".join(flow.sent[-len(mix) :])
        assert flow.completions() == [Completion(first, last, copied=True)]


@on("loopback", "veth", protocol="udp")
def test_unread_fragments_delay_no_completion(flow, check):
    """A datagram that IP reassembled completes although its local receiver has not read it."""
    flow.send(4000)
    unread = flow.completed_so_far()
    check.equal(ids(unread), [0], "the unread datagram held the notification")
    assert flow.received() == flow.sent[0]
    assert unread + flow.completions() == [Completion(0, 0, copied=True)]


@on("virtio")
def test_corked_sends_share_one_tracker(flow):
    """Sends into one packet take the option memory of one."""
    flow.cork(True)
    flow.send(100)
    one = flow.socket.memory().optmem
    flow.send_each([100] * 9)
    assert flow.socket.memory().optmem == one > 0
    flow.cork(False)
    assert [completion[:2] for completion in flow.completions()] == [(0, 9)]


@on("virtio", protocol="tcp")
def test_large_flagged_send_then_a_plain_one(flow):
    """Plain bytes behind flagged ones are frozen, and the flagged ones are not."""
    flagged, plain = flow.buffer(8192), flow.buffer(100)
    with flow.path.held():
        flow.send(flagged)
        flow.send(plain, PLAIN)
        new = flagged.rewrite()
        plain.rewrite()
        assert flow.completed_so_far() == []
    assert flow.received() == new + flow.sent[1]
    assert flow.completions() == [Completion(0, 0, copied=False)]


@on("virtio", "loopback", protocol="tcp")
def test_long_mixed_stream(flow, check):
    """Flagged and plain sends of any size can alternate under a cork."""
    flow.cork(True)
    sizes = (1, 4097, 17, 70_000, 999, 12_288, 3)
    send_within_the_reserve(flow, check, zip("zpzzppz" * 2 + "pzppzzp", sizes * 3, strict=True))
    flow.cork(False)
    assert sorted(ids(flow.completions())) == list(range(11))
    assert flow.received() == b"".join(flow.sent)
