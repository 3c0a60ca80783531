"""Segments, clones and copies of a packet: a send completes when the last of them is gone."""

import enum
import socket
import struct

import pytest

from zcbed.testing import (
    MSG_ZEROCOPY,
    PLAIN,
    Completion,
    Device,
    Lane,
    NetfilterQueue,
    abi,
    ids,
    on,
)
from zcbed.testing.vhost import open_macvtap

pytestmark = on("holders.toml")

TUNSETTXFILTER = 0x400454D1


class Mark(enum.IntEnum):
    MIRROR, DUPLICATE, QUEUE, CHECKSUM, EDIT, MACVTAP = range(1, 7)


def send_marked(flow, payload, mark):
    flow.socket.queue_option(socket.SOL_SOCKET, socket.SO_MARK, mark)
    flow.send(payload)
    flow.socket.set_option(socket.SOL_SOCKET, socket.SO_MARK, 0)


@on("holders.toml", protocol="udp")
@pytest.mark.parametrize("held", [0, 2, 4], ids=["first", "middle", "last"])
def test_every_segment_keeps_the_send_pending(flow, held):
    """After software segmentation, any one segment that is still queued delays the completion."""
    buffer = flow.shaped_buffer("many", count=5)
    buffer[held * 1000 :][:1000].write(b"H" * 1000)
    flow.use_lane(Lane.BYPASS)
    with flow.path.held(device=flow.path.nic_device) as hold:
        hold.also_catch(b"H")
        flow.send(buffer)
        assert len(flow.received(4000)) == 4000
        assert hold.packets() == 1
        assert flow.completed_so_far() == []
    assert flow.completions() == [Completion(0, 0, copied=False)]
    assert flow.received() == b"H" * 1000


@pytest.mark.parametrize("fate", ["release", "drop"])
@pytest.mark.parametrize("mark", [Mark.MIRROR, Mark.DUPLICATE], ids=["skb_clone", "pskb_copy"])
def test_queued_twin_keeps_the_send_pending(flow, mark, fate):
    """A mirrored or duplicated packet shares the pages, and delays the completion until it goes."""
    with flow.path.held(device=Device(flow.path.sender, "dummy0")) as hold:
        send_marked(flow, 1000, mark)
        assert flow.received() == flow.sent[0]
        flow.wait_until_idle()
        assert hold.packets() == 1
        assert flow.completed_so_far() == []
        getattr(hold, fate)()
    assert flow.completions() == [Completion(0, 0, copied=False)]


@pytest.mark.parametrize("mark", [Mark.MIRROR, Mark.DUPLICATE], ids=["skb_clone", "pskb_copy"])
def test_freed_twin_leaves_the_send_pending(flow, mark):
    """The end of a twin completes nothing, and the original still shares the pages."""
    buffer, head = flow.buffer(1000), flow.copied_head()
    with flow.path.held():
        send_marked(flow, buffer, mark)
        assert flow.completed_so_far() == []
        new = buffer.rewrite()
    assert flow.received() == flow.sent[0][:head] + new[head:]
    assert flow.completions() == [Completion(0, 0, copied=False)]


def test_pulling_the_whole_payload_is_a_copy(flow):
    """An action that linearises a packet reports the copy, and lets go of the pages."""
    buffer = flow.buffer(1000)
    with flow.path.held():
        send_marked(flow, buffer, Mark.CHECKSUM)
        early = flow.completed_so_far()
        buffer.rewrite()
    assert flow.received() == flow.sent[0]
    assert bool(early) == (flow.protocol == "udp"), "only TCP's own reference may remain"
    assert early + flow.completions() == [Completion(0, 0, copied=True)]


def test_pulling_a_part_keeps_the_rest_shared(flow):
    """An edit inside the payload changes a copy of its start, and never the sender's buffer."""
    buffer = flow.buffer(b"a" * 1000)
    with flow.path.held():
        send_marked(flow, buffer, Mark.EDIT)
        assert flow.completed_so_far() == []
        buffer[500:].fill(b"b")
    received = flow.received()
    assert (received[:500].count(0), received[500:]) == (1, b"b" * 500)
    assert flow.completions() == [Completion(0, 0, copied=False)]


@on("holders.toml", protocol="udp")
@pytest.mark.parametrize("last", ["verdict", "read", "drop", "close"])
def test_netfilter_queue_keeps_the_send_pending(flow, trial, last):
    """A queued packet and the unread message about it each delay the completion."""
    queue = trial.keep(NetfilterQueue(flow.guest, flow.path.sender, gso=True))
    send_marked(flow, 1000, Mark.QUEUE)
    if last == "read":
        queue.decide(1, accept=True)
        assert flow.received() == flow.sent[0]
    elif last != "close":
        assert queue.read()[1].endswith(flow.sent[0])
    assert flow.completed_so_far() == []
    if last == "read":
        assert queue.read()[1].endswith(flow.sent[0])
    elif last == "close":
        queue.socket.close()
    else:
        queue.decide(1, accept=last == "verdict")
    assert flow.completions() == [Completion(0, 0, copied=False)]
    assert flow.received_so_far() == (flow.sent[0] if last == "verdict" else b"")


@on("holders.toml", protocol="udp")
@pytest.mark.parametrize("segments", ["one", "many"])
def test_netfilter_queue_without_gso_copies(flow, trial, segments):
    """A queue that takes no offloaded packets copies them; only the checksum's copy is reported."""
    queue = trial.keep(NetfilterQueue(flow.guest, flow.path.sender, gso=False))
    send_marked(flow, flow.shaped_buffer(segments, count=2), Mark.QUEUE)
    assert flow.completions() == [Completion(0, 0, copied=segments == "one")]
    for _ in range(1 if segments == "one" else 2):
        queue.decide(queue.read()[0], accept=True)
    assert flow.received() == flow.sent[0]


@on("holders.toml", protocol="udp")
def test_mangled_packet_leaves_the_buffer_alone(flow, trial):
    """A verdict that replaces the payload writes to a copy."""
    queue = trial.keep(NetfilterQueue(flow.guest, flow.path.sender, gso=True))
    send_marked(flow, 1000, Mark.QUEUE)
    number, packet = queue.read()
    queue.decide(number, accept=True, replacement=packet[:-1000] + bytes(1000))
    assert flow.completions() == [Completion(0, 0, copied=True)]


@on("holders.toml", protocol="udp", family="ipv4")
def test_unread_macvtap_delays_no_completion(flow, check):
    """A macvtap's reader, like a tap's, gets a copy and cannot keep the sender waiting."""
    with open_macvtap(Device(flow.path.sender, "macvtap0")) as reader:
        reader.accept_offloads()
        send_marked(flow, 1000, Mark.MACVTAP)
        assert flow.received() == flow.sent[0]
        flow.wait_until_idle()
        unread = flow.completed_so_far()
    check.equal(ids(unread), [0], "the unread macvtap held the pages")
    # It completes as copied, unless it has just been found to have kept the pages.
    assert unread + flow.completions() == [Completion(0, 0, copied=bool(unread))]


@on("tun")
def test_tap_that_drops_a_packet_completes_only_its_own_share(flow, check):
    """A refused datagram completes at once, and a refused clone leaves TCP's data pending."""

    def refuse(refusing):
        unused_address = struct.pack("HH6s", 0, refusing, b"\x02")
        flow.guest.agent.call("ioctl", flow.path.tap_files[0], TUNSETTXFILTER, unused_address)

    refuse(True)
    flow.send(1000)
    early = flow.read_completions()
    refuse(False)
    if flow.protocol == "tcp":
        check.equal(ids(early), [], "TCP still needed the pages")
    else:
        check.equal(ids(early), [0], "the refused datagram kept the pages")
    assert flow.received_so_far() == b""
    flow.disconnect()
    # tun_net_xmit() applies its filter before it copies.
    assert early + flow.completions() == [Completion(0, 0, copied=False)]


@on("veth-gro")
@pytest.mark.parametrize("mix", ["zzz", "pzz", "zpz"])
def test_gro_merges_no_shared_pages(flow, mix):
    """Packets that arrive in one batch are each copied, and none completes for another."""
    size, more = flow.segment_size(), 0
    if flow.protocol == "udp":
        flow.receiver.set_option(socket.IPPROTO_UDP, abi.UDP_GRO, 1)
    else:
        more = socket.MSG_MORE | socket.MSG_EOR  # No PSH, which would end the batch.
    with flow.path.held():
        for kind in mix:
            flow.send(size, (MSG_ZEROCOPY if kind == "z" else PLAIN) | more)
        flow.send(size, PLAIN)
    flow.wait_until_idle()
    assert flow.completions() == [Completion(0, mix.count("z") - 1, copied=True)]
    assert flow.received() == b"".join(flow.sent)


@pytest.mark.slow
@on("veth-gro", protocol="udp")
@pytest.mark.parametrize("mix", ["zzz", "pzz"])
def test_unread_gro_list_delays_no_completion(flow, trial, check, mix):
    """Datagrams that GRO has chained complete although their local receiver has not read them."""
    device = Device(flow.path.peer, "eth0")
    device.set_offloads(**{"rx-gro-list": True})
    trial.defer(lambda: device.set_offloads(**{"rx-gro-list": False}))
    with flow.path.held():
        flow.send_each([1000] * 3, [MSG_ZEROCOPY if kind == "z" else PLAIN for kind in mix])
    unread, all_ids = ids(flow.completed_so_far()), list(range(mix.count("z")))
    check.equal(unread, all_ids, "the unread datagrams held their notifications")
    assert flow.received() == b"".join(flow.sent)
    assert sorted(unread + ids(flow.completions())) == all_ids
