"""sendfile and vmsplice, which share pages as MSG_ZEROCOPY does but promise less."""

import functools
import mmap
import socket

import pytest

from zcbed.testing import Device, Struct, Tap, ids, on
from zcbed.testing.interfaces import SHARING_WAYS, sendfile, share, vmsplice
from zcbed.testing.vhost import links

SPLICE_F_GIFT = 0x8
TCP_ZEROCOPY_RECEIVE = 35
SPLICES = (sendfile, vmsplice, functools.partial(vmsplice, flags=SPLICE_F_GIFT))


@on("virtio", "virtio-no-csum", protocol="tcp", family="ipv4")
def test_write_after_a_splice_reaches_the_wire(flow):
    """Spliced pages stay shared, with or without SPLICE_F_GIFT, and the checksum stays right."""
    with flow.path.held():
        new = [splice(flow, 1000).rewrite() for splice in SPLICES]
    assert flow.received() == b"".join(new)


@on("virtio", family="ipv6")
def test_splice_is_never_notified(flow):
    """Even with SO_ZEROCOPY a splice gives no notification, and uses no id."""
    buffers = [splice(flow, 1000) for splice in SPLICES]
    assert flow.received() == b"".join(buffer.data for buffer in buffers)
    flow.wait_until_idle()
    assert flow.completed_so_far() == []
    flow.send(1000)
    assert ids(flow.completions()) == [0]


@on("loopback", protocol="tcp", family="ipv4")
def test_an_empty_send_queue_does_not_free_spliced_pages(flow):
    """After the ACK a local receiver still sees writes to spliced pages, unlike MSG_ZEROCOPY's."""
    spliced = [splice(flow, 1000) for splice in SPLICES]
    flow.wait_until_idle()
    flagged = flow.buffer(1000)
    flow.send(flagged)
    flow.wait_until_idle()
    old = flagged.data
    flagged.rewrite()
    assert b"".join(buffer.rewrite() for buffer in spliced) + old == flow.received()


@on("loopback", protocol="tcp", family="ipv4")
@pytest.mark.parametrize("way", SHARING_WAYS)
def test_receiver_never_maps_the_senders_pages(trial, flow, way):
    """TCP_ZEROCOPY_RECEIVE maps the copy of a MSG_ZEROCOPY send, and no page that was spliced."""
    agent, fd, size = flow.guest.agent, flow.receiver.fd, flow.guest.page_size
    if size > 4 * flow.segment_size():
        pytest.skip("a page is larger than a connection's first packet")
    trial.set_sysctl(flow.path.sender, "net.ipv4.tcp_min_tso_segs", 4)
    window = agent.call("mmap", None, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)
    trial.defer(agent.post, "munmap", window, size)
    buffer = share(way, flow, size)
    flow.wait_until_idle()
    request = Struct("QII", window, size, 0)
    option = (socket.IPPROTO_TCP, TCP_ZEROCOPY_RECEIVE, request, Struct("i", request.size))
    agent.call("getsockopt", fd, *option)
    _, mapped, left_to_read = request.values
    if way == "zerocopy":
        assert (mapped, left_to_read) == (size, 0)
        buffer.rewrite()
        assert agent.peek(window, size) == flow.sent[0]
    else:
        assert (mapped, left_to_read) == (0, size)
        assert flow.received() == buffer.data


@on("virtio", protocol="tcp", family="ipv4")
def test_a_capture_shares_spliced_pages_after_the_ack(flow):
    """A packet socket gets no copy of spliced pages, so it reads a write that follows the ACK."""
    with Tap(flow.guest, flow.path.device) as capture:
        buffer = vmsplice(flow, 1000)
        assert flow.received() == buffer.data
        flow.wait_until_idle()
        new = buffer.rewrite()
        assert any(message.data.endswith(new) for message in iter(capture.receive, None))


@on("virtio-no-csum", protocol="tcp", family="ipv4")
def test_software_checksum_copies_spliced_pages(flow):
    """A write after the kernel has summed spliced pages changes nothing on the wire."""
    with flow.device_held():
        sendfile(flow, 1000).rewrite()
    assert flow.received() == b"".join(flow.sent)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1000, 9000], ids=["one", "many"])
def test_every_path_only_reads_spliced_pages(flow, size):
    """Spliced pages arrive intact and stay as they were, in one frame or in several."""
    sent = b"".join(splice(flow, size).data for splice in SPLICES)
    received = flow.received()
    if flow.protocol == "udp":
        # A splice may make several datagrams, and ESP's GRO lets a whole one pass fragmented ones.
        received = b"".join(sorted(flow.arrived, key=sent.find))
    assert received == sent


@pytest.mark.slow
@on("veth", protocol="tcp", family="ipv4")
@pytest.mark.parametrize("generic", [False, True], ids=["native", "generic"])
def test_xdp_writes_into_a_copy(flow, trial, generic):
    """What an XDP program stores reaches the peer, and not the sender's pages."""
    flow.guest.require("BPF_SYSCALL")
    device = Device(flow.path.peer, "eth0")
    links.attach_xdp(device, links.XDP_PASS, generic=generic, store=(500, b"EDIT"))
    trial.defer(functools.partial(links.detach_xdp, device, generic=generic))
    for way in SHARING_WAYS:
        share(way, flow, b"a" * 1000)
        assert flow.received().replace(b"EDIT", b"") == b"a" * 996, way
