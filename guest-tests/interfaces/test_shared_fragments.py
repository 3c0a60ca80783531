"""A packet whose pages belong to its sender: nothing writes into them, and nothing forgets that.

SKBFL_SHARED_FRAG is all that marks spliced pages. The software checksum shows whether a packet
still has the flag, since it copies only such a packet: without it, a later write is transmitted.
"""

import contextlib
import enum
import socket

import pytest

from zcbed.testing import MSS, PLAIN, Device, NetfilterQueue, on
from zcbed.testing.interfaces import SHARING_WAYS, corked, share

slow = pytest.mark.slow
pytestmark = on("writers.toml")
on_tcp = on("writers.toml", protocol="tcp", family="ipv4")
each_splice = pytest.mark.parametrize("way", ["vmsplice", pytest.param("sendfile", marks=slow)])
each_way = pytest.mark.parametrize(
    "way", ["vmsplice", *(pytest.param(way, marks=slow) for way in ("sendfile", "zerocopy"))]
)


class Mark(enum.IntEnum):
    PEDIT, PEDIT_AT, NFT_PAYLOAD, CHECKSUM, QUEUE, DUPLICATE, GRO = range(1, 8)


def set_mark(flow, mark):
    flow.socket.set_option(socket.SOL_SOCKET, socket.SO_MARK, mark)


@contextlib.contextmanager
def marked(flow, mark):
    set_mark(flow, mark)
    try:
        yield
    finally:
        set_mark(flow, 0)


def await_held(hold, flow, packets):
    flow.guest.patience.until(
        lambda: hold.packets() >= packets, f"fewer than {packets} packets reached the hold"
    )


@contextlib.contextmanager
def rewritten_after_the_checksum(flow, buffer, packets=1):
    """Give the bytes that the block must transmit, and overwrite them once they are summed."""
    with flow.path.held(device=flow.path.nic_device) as hold:
        yield buffer.rewrite()
        await_held(hold, flow, packets)
        buffer.rewrite()


def edit_in_each_way(flow, mark):
    with marked(flow, mark):
        for count, way in enumerate(SHARING_WAYS):
            share(way, flow, b"a" * 1000)
            assert flow.on_wire()[count * 1000 :].replace(b"EDIT", b"") == b"a" * 996, way


@on("writers.toml", family="ipv4")
@pytest.mark.parametrize("writer", ["PEDIT", "PEDIT_AT", "NFT_PAYLOAD"], ids=str.lower)
def test_edit_changes_only_the_packet(flow, writer):
    """An edit of the payload reaches the wire, and not the sender's pages or the page cache."""
    edit_in_each_way(flow, Mark[writer])


@slow
@on("writers.toml", family="ipv6")
@pytest.mark.parametrize("writer", ["PEDIT", "PEDIT_AT", "NFT_PAYLOAD"], ids=str.lower)
def test_edit_changes_only_the_ipv6_packet(flow, writer):
    """An edit of an IPv6 payload reaches the wire, and not the sender's pages."""
    edit_in_each_way(flow, Mark[writer])


@slow
@each_splice
def test_checksum_action_copies_spliced_pages(flow, way):
    """A write after act_csum has summed spliced pages changes nothing on the wire."""
    with flow.path.held(), marked(flow, Mark.CHECKSUM):
        share(way, flow, 1000).rewrite()
    assert flow.received() == flow.sent[0]


@slow
@on("writers.toml", protocol="udp")
@pytest.mark.parametrize("way", SHARING_WAYS)
def test_verdict_replaces_only_the_packet(flow, trial, way):
    """A netfilter verdict's new payload reaches the wire, and not the sender's pages."""
    queue = trial.keep(NetfilterQueue(flow.guest, flow.path.sender, gso=True))
    with marked(flow, Mark.QUEUE):
        buffer = share(way, flow, 1000)
    number, packet = queue.read()
    assert packet.endswith(buffer.data)
    queue.decide(number, accept=True, replacement=packet[:-1000] + b"E" * 1000)
    assert flow.on_wire() == b"E" * 1000


@slow
@on("writers.toml", protocol="tcp")
def test_nat_helper_changes_only_the_packet(new_flow, trial):
    """The FTP helper's new command reaches the peer, and not the sender's pages."""
    trial.guest.require("NFT_CT", "NFT_NAT", "NF_NAT_FTP")
    if trial.guest.kernel.version < (6, 2):
        trial.guest.require("NFT_OBJREF")
    flow = new_flow(connect=False)
    sender, four = flow.path.sender, flow.family == "ipv4"
    table, match = f"table {'ip' if four else 'ip6'} ftp", f"tcp dport {flow.peer_port}"
    rules = f"""{table} {{
        ct helper ftp {{ type "ftp" protocol tcp; }}
        chain out {{ type filter hook output priority 0; {match} ct helper set "ftp"; }}
        chain post {{ type nat hook postrouting priority 100; {match} snat to :40000-49999; }}
    }}\n"""
    sender.run("nft", "-f", "-", stdin=rules)
    flow.path.spoiled = True  # Connection tracking would reassemble other tests' packets.
    flow.connect()
    flow.send(b"NOOP\r\n", PLAIN)
    assert flow.received() == b"NOOP\r\n"
    command = f"EPRT |{1 if four else 2}|{flow.path.sender_station.address(flow.family)}|"
    for way in SHARING_WAYS:
        # The helper writes the port without its leading zero, and moves what follows.
        port = flow.path.new_port()
        share(way, flow, f"{command}0{port}|\r\n{'x' * 500}\r\n".encode())
        *_, seen_port, rest = receive_lines(flow, 2).split(b"|")
        assert (seen_port, rest) == (b"%d" % port, b"\r\n" + b"x" * 500 + b"\r\n"), way


def receive_lines(flow, count):
    text = b""
    while text.count(b"\n") < count:
        text += flow.receiver.next_message().data
    return text


@on_tcp
@each_way
@pytest.mark.parametrize(
    ("mark", "segments", "packets"),
    [
        pytest.param(0, 1, 1, id="skb_clone", marks=slow),
        pytest.param(0, 3, 3, id="skb_segment"),
        pytest.param(Mark.DUPLICATE, 1, 2, id="pskb_copy"),
        pytest.param(Mark.NFT_PAYLOAD, 1, 1, id="pskb_expand_head"),
        pytest.param(Mark.GRO, 3, 3, id="skb_segment-twice"),
        pytest.param(Mark.GRO, 30, 30, id="frag_list", marks=slow),
    ],
)
def test_pages_stay_marked_as_shared(flow, way, mark, segments, packets):
    """A packet that is cloned, copied, pulled, cut or merged is still copied for its checksum."""
    device = Device(flow.path.sender, "cutter") if mark is Mark.GRO else None
    with flow.path.held(device=device) as first, marked(flow, mark):
        buffer = share(way, flow, segments * flow.segment_size())
        with rewritten_after_the_checksum(flow, buffer, packets) as summed:
            first.release()
    pulled = 200 if mark is Mark.NFT_PAYLOAD else 0
    assert flow.on_wire()[pulled:] == summed[pulled:]


@on_tcp
@each_way
def test_pages_that_join_a_plain_packet_mark_it(flow, way):
    """A packet is marked as shared by the pages that a later send appends to it."""
    with flow.path.held() as first:
        with corked(flow):
            flow.send(100, PLAIN)
            buffer = share(way, flow, 500)
            flow.send(100, PLAIN)
        with rewritten_after_the_checksum(flow, buffer) as summed:
            first.release()
    assert flow.on_wire()[100:600] == summed


@on_tcp
@each_way
def test_pages_that_gro_adds_to_a_plain_packet_mark_it(new_flow, trial, way):
    """A packet is marked as shared by the pages that GRO merges into it."""
    # GRO keeps segments apart whose timestamps differ.
    trial.set_sysctl(trial.path.sender, "net.ipv4.tcp_timestamps", 0)
    flow = new_flow()
    size = flow.segment_size()
    with flow.path.held(device=Device(flow.path.sender, "cutter")) as first, marked(flow, Mark.GRO):
        flow.send(size, PLAIN | socket.MSG_MORE | socket.MSG_EOR)  # No PSH, which ends a batch.
        buffer = share(way, flow, size)
        await_held(first, flow, 2)
        with rewritten_after_the_checksum(flow, buffer, 2) as summed:
            first.release()
    assert flow.on_wire()[size:] == summed


@slow
@on_tcp
@pytest.mark.parametrize("plain", [0, 20], ids=["entered", "merged"])
def test_pages_in_a_frag_list_have_a_mark_of_their_own(new_flow, trial, plain):
    """pskb_copy() of a head without pages drops its mark, and the list's are still copied."""
    path = trial.path
    if Device(path.sender, "cutter").offload("gro"):
        pytest.skip("veth has GRO on by default, where that does nothing (before 5.13)")
    path.spoiled = True
    trial.set_sysctl(path.sender, "net.ipv4.tcp_timestamps", 0)
    flow, peer = new_flow(), path.peer_station
    size, segments = flow.segment_size(), 24
    pulled = 19 * size + 100  # Past all that the head can hold.
    edit = f"pedit munge offset {40 + pulled - 4} u32 set 0x45444954 pass"
    copy = f"type filter hook prerouting priority 0; iif merger dup to {peer.ipv4} device br0 drop"
    path.sender.configure(
        [
            f"ip link set merger address {peer.mac}",
            f"ip neighbor replace {peer.ipv4} lladdr {peer.mac} dev br0",
            f"tc filter add dev merger ingress pref 1 matchall action {edit}",
            f"nft 'table ip copy {{ chain in {{ {copy}; }}; }}'",
        ]
    )
    with path.held(device=Device(path.sender, "cutter")) as first, marked(flow, Mark.GRO):
        flow.send_each([size] * plain, PLAIN | socket.MSG_MORE | socket.MSG_EOR)
        buffer = share("sendfile", flow, (segments - plain) * size)
        with rewritten_after_the_checksum(flow, buffer, segments) as summed:
            first.release()
    sent = b"".join(flow.sent)[: plain * size] + summed
    assert flow.on_wire()[pulled - 4 :] == b"EDIT" + sent[pulled:]


@on_tcp
@each_way
def test_both_halves_of_a_split_stay_marked(trial, cell, way):
    """What TCP trims or splits off a packet to send it again is still copied for its checksum."""
    peer = trial.scripted(cell.family)
    buffer = share(way, peer, 8 * MSS)
    peer.path.barrier()
    with rewritten_after_the_checksum(peer, buffer, 2) as summed:
        peer.acknowledge(10, sack=[(3 * MSS, 8 * MSS), (MSS, 2 * MSS)])
    assert peer.retransmission(10) == summed[10:MSS]
    assert peer.retransmission(2 * MSS) == summed[2 * MSS : 3 * MSS]


@on_tcp
@each_splice
def test_pages_that_collapse_into_a_plain_packet_mark_it(trial, cell, way):
    """A retransmission is marked as shared by the pages that skb_shift() moves into it."""
    peer = trial.scripted(cell.family)
    peer.send(200, PLAIN)
    buffer = share(way, peer, 200)
    peer.send(4 * MSS, PLAIN)
    peer.path.barrier()
    with rewritten_after_the_checksum(peer, buffer) as summed:
        peer.acknowledge(0, sack=[(400, 400 + 4 * MSS)])
    assert peer.retransmission(0)[200:] == summed


@on_tcp
@each_splice
def test_pages_in_an_mtu_probe_mark_it(trial, cell, way):
    """A path MTU probe is marked as shared by the pages that TCP gathers into it."""
    trial.set_sysctl(trial.path.sender, "net.ipv4.tcp_mtu_probing", 2)
    peer = trial.scripted(cell.family, window=0, mss=1400)
    buffer = share(way, peer, 500)
    peer.send(100_000, PLAIN)
    with rewritten_after_the_checksum(peer, buffer) as summed:
        peer.acknowledge(0, window=1 << 16)
    probe, following, *_ = (data for _, data in peer.segments())
    assert len(probe) > len(following), "TCP sent no probe"
    assert probe[:500] == summed
