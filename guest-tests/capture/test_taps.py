"""No packet socket may hold the sender's pages, wherever it stands among a device's listeners."""

import contextlib
import socket

import pytest

from zcbed.testing import PLAIN, Completion, Device, Tap, abi, on

ETHERTYPES = {"ipv4": 0x0800, "ipv6": 0x86DD}
SOL_PACKET, PACKET_IGNORE_OUTGOING = 263, 23


def ee_codes(flow):
    """Send one segment and then several. Each buffer is poisoned as soon as it completes."""
    codes = []
    for segments in ("one", "many"):
        flow.send(buffer := flow.shaped_buffer(segments, count=4, offset=100))
        codes += ["copied" if done.copied else "zerocopy" for done in flow.completions()]
        assert flow.received() == buffer.data
    return codes


@on("virtio")
@pytest.mark.parametrize("kinds", ["queue", "ring", "queue+ring+queue"])
def test_unread_taps_on_the_way_out(flow, trial, kinds):
    """Each tap gets a private copy: the id completes as copied while nobody reads."""
    device = flow.path.device
    taps = [trial.keep(Tap(flow.guest, device, ring=kind == "ring")) for kind in kinds.split("+")]
    assert ee_codes(flow) == ["copied"] * 2
    for tap in taps:
        assert tap.payload(flow.port) == b"".join(flow.sent)


@on("veth")
@pytest.mark.parametrize("listens_to", ["everything", "its protocol"])
def test_unread_tap_on_the_way_in(flow, trial, listens_to):
    """A tap beside a local receiver gets a private copy, before IP's turn or after it."""
    protocol = {"protocol": ETHERTYPES[flow.family]} if listens_to == "its protocol" else {}
    tap = trial.keep(Tap(flow.guest, Device(flow.path.peer, "eth0"), **protocol))
    assert ee_codes(flow) == ["copied"] * 2
    assert tap.payload(flow.port) == b"".join(flow.sent)


@on("veth-bridged", "mirred", "veth-routed", family="ipv4")
def test_unread_tap_on_the_way_through(flow, trial):
    """A tap gets a private copy of a packet that a bridge, tc or IP then passes on."""
    tap = trial.keep(Tap(flow.guest, Device(flow.path.router, "veth0")))
    assert ee_codes(flow) == ["copied"] * 2
    assert tap.payload(flow.port) == b"".join(flow.sent)


@on("virtio", family="ipv6")
def test_tap_copies_every_fragment(flow, trial):
    """The copy for a tap has every byte in place, however the fragments lie in their pages."""
    pieces = flow.memory.scattered(12, 3400)
    buffers = [piece[index * 37 :][: 3400 >> index % 4 * 3] for index, piece in enumerate(pieces)]
    if flow.protocol == "udp":
        flow.socket.set_option(socket.IPPROTO_UDP, abi.UDP_SEGMENT, flow.segment_size())
    tap = trial.keep(Tap(flow.guest, flow.path.device))
    flow.send(buffers)
    assert flow.completions() == [Completion(0, 0, copied=True)]
    assert flow.received() == flow.sent[0]
    assert tap.payload(flow.port) == flow.sent[0]


@on("virtio", protocol="tcp", family="ipv4")
@pytest.mark.parametrize("tapped", ["transmission", "retransmission"])
def test_tap_on_one_of_two_transmissions(flow, tapped, check):
    """A tap's copy completes no TCP send before its ACK, and marks it as copied for good."""

    def tap_if(turn):
        wanted = turn == tapped
        return Tap(flow.guest, flow.path.device) if wanted else contextlib.nullcontext()

    flow.receiver.reject_everything()
    with tap_if("transmission"):
        flow.send(buffer := flow.buffer(1000))
        check.equal(flow.completed_so_far(), [])
    # TCP does not retransmit a packet that the driver has yet to free.
    flow.guest.patience.until(lambda: not flow.socket.memory().wmem_alloc, "the NIC keeps a packet")
    new = buffer.rewrite()
    flow.receiver.reject_everything(False)
    with tap_if("retransmission"):
        flow.send_each([b"."] * 3, PLAIN)  # Their SACKs show the hole.
        assert flow.completions() == [Completion(0, 0, copied=True)]
    assert flow.received() == new + b"..."


@on("veth", "loopback")
def test_unread_local_receiver(flow):
    """A local socket that is never read delays no completion, and keeps the bytes of the send."""
    for id_, segments in enumerate(("one", "many")):
        flow.send(flow.shaped_buffer(segments, count=4))
        assert flow.completions() == [Completion(id_, id_, copied=True)]
    assert flow.received() == b"".join(flow.sent)


@on("virtio")
def test_tap_copies_before_its_filter(flow):
    """A tap on all devices that rejects every packet causes copies, until it is closed."""
    with Tap(flow.guest, Device(flow.path.sender, "any")) as tap:
        tap.reject_everything()
        assert ee_codes(flow) == ["copied"] * 2
    assert ee_codes(flow) == ["zerocopy"] * 2


@on("virtio")
def test_taps_that_see_no_outgoing_packet(flow, trial):
    """A tap on another device, for one protocol or for incoming packets causes no copy."""
    guest, device = flow.guest, flow.path.device
    taps = [
        trial.keep(Tap(guest, Device(flow.path.sender, "lo"))),
        trial.keep(Tap(guest, device, ETHERTYPES[flow.family])),
        trial.keep(Tap(guest, device)),
    ]
    taps[-1].set_option(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
    assert ee_codes(flow) == ["zerocopy"] * 2
    assert [tap.payload(flow.port) for tap in taps] == [b""] * 3


@on("virtio")
def test_tap_opened_while_a_packet_waits(flow, trial):
    """A tap copies a packet as it leaves the qdisc, not before, and marks its id as copied."""
    flow.send(1000)
    assert flow.completions() == [Completion(0, 0, copied=False)]
    with flow.path.held():
        flow.send(buffer := flow.buffer(1000))
        tap = trial.keep(Tap(flow.guest, flow.path.device))
        expected = flow.sent[1][: flow.copied_head()] + buffer.rewrite()[flow.copied_head() :]
        assert flow.completed_so_far() == []
    assert flow.completions() == [Completion(1, 1, copied=True)]
    assert tap.payload(flow.port) == expected
    assert flow.received() == flow.sent[0] + expected
