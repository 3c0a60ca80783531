"""Where UDP shares pages, and where it copies inside send()."""

import socket
import struct

import pytest

from zcbed.testing import PLAIN, Completion, ControlMessage, abi, ids, inet_address, on

FULL_FRAME = {"ipv4": 1472, "ipv6": 1452}
LARGEST = {"ipv4": 65507, "ipv6": 65527}


def assert_shared(flow, buffer, shared, **options):
    """Send under a hold, rewrite, and check both the peer's bytes and the flag."""
    id_, old = flow.ledger.next_id, buffer.data
    with flow.path.held():
        flow.send(buffer, **options)
        assert flow.completed_so_far() == []
        new = buffer.rewrite()
    head = flow.copied_head() if shared else len(old)
    assert flow.received() == old[:head] + new[head:]
    assert flow.completions() == [Completion(id_, id_, copied=not shared)]


@on("virtio", protocol="udp")
def test_datagram_is_shared_up_to_the_mtu(flow):
    """A datagram that fits the MTU is zerocopy, and one byte more is copied into fragments."""
    least, full, largest = flow.path.least_shared, FULL_FRAME[flow.family], LARGEST[flow.family]
    for size in (least, least + 1, 255, full - 8, full - 1, full, full + 1, 3 * full, largest):
        assert_shared(flow, flow.buffer(size), shared=size <= full)


@on("loopback", protocol="udp")
def test_jumbo_datagram_is_shared_until_it_is_delivered(new_flow, trial):
    """Where the MTU allows it, an unsegmented datagram of many pages is not copied in the send."""
    trial.set_mtu(65536)
    flow = new_flow()
    for size in (9000, 20_000, 60_000):
        buffer, head = flow.buffer(size, offset=7), flow.copied_head()
        with flow.path.held():
            flow.send(buffer)
            assert flow.completed_so_far() == []
            new = buffer.rewrite()
        assert flow.received() == flow.sent[-1][:head] + new[head:]
        flow.completions()


@on("virtio", "virtio-no-tso", protocol="udp")
@pytest.mark.parametrize("size", [999, 1000, 1001, 2000, 40_500])
def test_segmented_datagram_is_shared(flow, size):
    """UDP_SEGMENT as a control message is zerocopy, and cuts at the requested size."""
    control = [ControlMessage(socket.IPPROTO_UDP, abi.UDP_SEGMENT, struct.pack("H", 1000))]
    size = 1000 + flow.path.least_shared if size == 1001 else size
    assert_shared(flow, flow.buffer(size, offset=7), shared=True, control=control)
    assert list(map(len, flow.arrived)) == [min(size - at, 1000) for at in range(0, size, 1000)]


@on("virtio", protocol="udp")
def test_unconnected_socket_is_zerocopy(new_flow):
    """A destination given with the send changes nothing."""
    flow = new_flow(connect=False)
    assert_shared(flow, flow.buffer(1000), shared=True, address=flow.peer_address)


@on("virtio", protocol="udp", family="ipv4")
def test_ipv4_options_and_no_checksum_stay_zerocopy(flow):
    """Neither IP options nor SO_NO_CHECK make IPv4 copy."""
    flow.socket.set_option(socket.IPPROTO_IP, socket.IP_OPTIONS, b"\1\1\1\0")
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_NO_CHECK, 1)
    flow.send(1000)
    assert flow.completions() == [Completion(0, 0, copied=False)]
    assert flow.received() == flow.sent[0]


@on("virtio", protocol="udp", family="ipv6")
def test_extension_header_means_a_copy(flow):
    """With an IPv6 extension header there is no checksum offload, so the send copies."""
    padding = bytes([0, 0, 1, 4, 0, 0, 0, 0])
    flow.set_stored_option(socket.IPPROTO_IPV6, socket.IPV6_DSTOPTS, padding)
    assert_shared(flow, flow.buffer(1000), shared=False)


@on("virtio", protocol="udp")
def test_one_fragment_too_many_is_refused(flow):
    """MAX_SKB_FRAGS separate pages are zerocopy; one more gives EMSGSIZE and uses no id."""
    limit = flow.guest.max_skb_frags
    flow.socket.set_option(socket.IPPROTO_UDP, abi.UDP_SEGMENT, 1000)
    buffers = flow.memory.scattered(limit + 1, 1000)
    assert flow.try_send(buffers) == "EMSGSIZE"
    assert flow.completed_so_far() == []
    assert flow.received_so_far() == b""
    flow.send(buffers, PLAIN)
    flow.send(buffers[:limit])
    assert flow.completions() == [Completion(0, 0, copied=False)]
    assert flow.received() == b"".join(flow.sent)


@on("virtio", "virtio-no-sg", protocol="udp")
def test_dropped_datagram_completes(flow):
    """A datagram that a qdisc drops completes, with the flag that it had."""
    with flow.path.held() as hold:
        flow.send_each([1000] * 3)
        hold.drop()
    completions = flow.completions()
    assert ids(completions) == [0, 1, 2]
    assert {completion.copied for completion in completions} == {flow.expected().copied}
    assert flow.received_so_far() == b""


@on("virtio", "loopback", protocol="udp")
def test_sendmmsg_counts_each_message(flow):
    """Each message of a sendmmsg has an id of its own."""
    flow.send_batch([flow.buffer(size) for size in (1000, 1, 500)])
    assert ids(flow.completions()) == [0, 1, 2]
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="udp")
@pytest.mark.parametrize("looped", [True, False], ids=["looped", "not-looped"])
def test_multicast_copies_only_for_a_local_member(flow, trial, looped):
    """A multicast that loops back is copied for the local member, and leaves shared either way."""
    path, port, head = flow.path, flow.path.new_port(), flow.copied_head()
    if flow.family == "ipv4":
        domain, group, anywhere = socket.AF_INET, "224.0.0.1", "0.0.0.0"
        flow.socket.set_option(socket.IPPROTO_IP, socket.IP_MULTICAST_LOOP, looped)
    else:
        domain, group, anywhere = socket.AF_INET6, "ff02::1", "::"
        flow.socket.set_option(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_LOOP, looped)
        flow.socket.set_option(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_IF, path.device.index)
    local, remote = (trial.keep(side.socket(domain)) for side in (path.sender, path.peer))
    for member in (local, remote):
        member.queue_bind(inet_address(anywhere, port))
    buffer = flow.buffer(1000)
    with path.held():
        flow.send(buffer, address=inet_address(group, port))
        assert flow.completed_so_far() == []
        new = buffer.rewrite()
    assert flow.completions() == [Completion(0, 0, copied=looped)]
    assert remote.next_message().data == flow.sent[0][:head] + new[head:]
    if looped:
        assert local.next_message().data == flow.sent[0]
