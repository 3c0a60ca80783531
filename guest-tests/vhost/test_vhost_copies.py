"""Where the stack copies a frame that vhost-net shared, and where it must not."""

import pytest

from zcbed.testing.vhost import (
    ETHERTYPE,
    GOODCOPY_LEN,
    TCP_HEADERS,
    Frame,
    Header,
    TapMode,
    fragments,
    links,
    only,
    routes,
    tcp_offload,
    zerocopy_on,
)

pytestmark = zerocopy_on


def test_another_tap_copies(vhost, ring):
    """A frame in another tap's queue is a copy: its descriptor is back before anybody reads."""
    ring.send(Frame(9000, cuts=fragments(5, 1000)))
    assert ring.outstanding() == []
    assert vhost.copied_bytes() == [9000]
    assert vhost.backs_off(ring)


@only("macvtap")
def test_another_macvtap_copies(vhost, ring):
    """A frame in the queue of a sibling macvtap is a copy, so one guest cannot stall another."""
    sibling = vhost.new_backend()
    links.set_address(sibling.device, routes.NOWHERE.mac)
    [sent] = ring.send(Frame(to=routes.NOWHERE))
    assert ring.outstanding() == []
    assert sibling.read() == sent.data


def test_late_copy_keeps_every_byte(vhost, ring, guest):
    """A late copy is exact, whichever way the fragments fall on the pages that it fills."""
    page = guest.page_size
    sizes = [GOODCOPY_LEN + n for n in (page - 1, page, page + 1, 2 * page)] + [65000]
    frames = [Frame(size, aligned_at=at) for size in sizes for at in (GOODCOPY_LEN, 129)]
    frames.append(Frame(30000, cuts=fragments(7, 4001)))
    with vhost.hold():
        sent = ring.send(*frames)
        assert ring.outstanding() == sent
    ring.drain()
    assert vhost.copied_bytes() == [frame.size for frame in frames]


@pytest.mark.parametrize("route", [routes.FLOOD, routes.MIRROR, routes.VETH, routes.NO_SG], ids=str)
def test_detour_copies(vhost, ring, route):
    """Cloning, a veth and a device without scatter-gather each copy, which counts as an error."""
    with vhost.hold() as hold:
        ring.send(Frame(3000, route, cuts=fragments(3, 700)))
        vhost.await_held(hold, 1)
        assert ring.outstanding() == []
    assert vhost.copied_bytes() == [3000]
    assert vhost.backs_off(ring)


def test_software_checksum_copies(vhost, ring):
    """A checksum is computed over a copy, so that the guest cannot falsify it afterwards."""
    with vhost.hold():
        [sent] = ring.send(Frame(to=routes.NO_CHECKSUM, header=Header(checksum=(34, 6))))
        assert ring.outstanding() == []
    assert vhost.wire(1)[0][42:] == sent.data[42:]
    assert vhost.backs_off(ring)


@pytest.mark.parametrize(
    "route", [routes.WIRE, routes.FLOOD, routes.MIRROR, routes.VETH, routes.NO_SG], ids=str
)
def test_frame_in_a_huge_page_is_copied_exactly(vhost, ring, trial, route):
    """Guests mostly live in huge pages, where a copy needs more fragments than the frame had."""
    ring.frame_memory = trial.huge_pages(1)
    with vhost.hold() as hold:
        sent = ring.send(Frame(30000, route), Frame(30000, route, cuts=fragments(2, 9000)))
        vhost.await_held(hold, 2)
        assert ring.outstanding() == (sent if route is routes.WIRE else [])
    ring.drain()
    assert vhost.copied_bytes() == [30000] * 2


@pytest.mark.parametrize(
    ("pieces", "huge"), [(1, False), (16, False), (1, True)], ids=["1", "16", "huge-page"]
)
def test_segmentation_copies(vhost, ring, trial, pieces, huge):
    """Software GSO copies first, and cuts the segments from the copy's fragments."""
    ring.frame_memory = trial.huge_pages(1) if huge else None
    cuts = fragments(pieces, 300, TCP_HEADERS)
    with vhost.hold() as hold:
        [sent] = ring.send(
            Frame(TCP_HEADERS + 9500, routes.NO_TSO, tcp_offload(1000), "tcp4", cuts=cuts)
        )
        vhost.await_held(hold, 10)
        assert ring.outstanding() == []
    assert b"".join(frame[TCP_HEADERS:] for frame in vhost.wire(10)) == sent.data[TCP_HEADERS:]
    assert vhost.backs_off(ring)


@pytest.mark.parametrize("version", [4, 6], ids=["ipv4", "ipv6"])
def test_local_delivery_copies(vhost, ring, version):
    """A datagram in a socket of the host is a copy, so an idle reader cannot stall the ring."""
    receiver = vhost.udp_socket(version)
    [sent] = ring.send(Frame(to=routes.LOCAL, protocol=f"udp{version}"))
    assert ring.outstanding() == []
    assert receiver.next_message().data == sent.data[42 if version == 4 else 62 :]
    assert vhost.backs_off(ring)


DATAGRAM, IP_HEADERS, FIRST_PART = Frame(1400, routes.LOCAL, protocol="udp4"), 34, 64


class Fragment(Frame):
    """The DATAGRAM's first IP fragment if it is short, and otherwise the rest."""

    def content(self, serial):
        from scapy.layers.inet import IP

        whole, first = DATAGRAM.content(0), self.size == IP_HEADERS + FIRST_PART
        header = IP(whole[14:IP_HEADERS])
        header.flags, header.frag = ("MF", 0) if first else (0, FIRST_PART // 8)
        header.len = header.chksum = None
        part = whole[IP_HEADERS:][:FIRST_PART] if first else whole[IP_HEADERS + FIRST_PART :]
        return whole[:14] + bytes(header / part)


def test_reassembly_takes_no_pages_from_a_returned_frame(vhost, ring):
    """A shared IP fragment that joins a copied one is copied too, or keeps its descriptor."""
    receiver = vhost.udp_socket()
    # The fragment that comes last is cloned, and one with a linear payload is never merged.
    ring.send(
        Fragment(DATAGRAM.size - FIRST_PART, routes.LOCAL, Header(hdr_len=IP_HEADERS)),
        Fragment(IP_HEADERS + FIRST_PART, routes.LOCAL),
    )
    ring.outstanding()  # This overwrites what is returned.
    assert receiver.next_message().data == DATAGRAM.content(0)[42:]


def test_unread_protocol_socket_pins_nothing(vhost, ring):
    """A packet socket that is a frame's only receiver gets a copy."""
    receiver = vhost.packet_socket(vhost.network.local, ETHERTYPE)
    [sent] = ring.send(Frame(to=routes.LOCAL))
    pinned = ring.outstanding()
    ring.rewrite()
    late = len(sent.data) - sent.copied_bytes(receiver.next_message().data)
    assert not (pinned or late), f"an unread socket pinned {pinned} and read {late} rewritten bytes"


@pytest.mark.parametrize("readers", [1, 2])
@pytest.mark.parametrize("place", ["backend", "egress"])
def test_packet_tap_copies(vhost, ring, place, readers):
    """Each ETH_P_ALL socket gets a copy, on the backend's device and on the last one."""
    device = vhost.backend.device if place == "backend" else vhost.network.device(routes.SINK.name)
    sockets = [vhost.packet_socket(device) for _ in range(readers)]
    [sent] = ring.send(Frame(to=routes.SINK))
    assert ring.outstanding() == []
    for sock in sockets:
        with sock:
            assert sock.next_message().data == sent.data
    assert vhost.backs_off(ring)


@only("tap")
def test_routing_copies_before_6_17(vhost, ring, kernel):
    """A routed frame is copied on receipt, until 6.17 moved that copy to local delivery."""
    shares = kernel.version >= (6, 17)
    with vhost.hold() as hold:
        [sent] = ring.send(Frame(to=routes.LOCAL, protocol="routed"))
        vhost.await_held(hold, 1)
        ring.rewrite()
        assert sent.returned != shares
    assert vhost.wire(1)[0][GOODCOPY_LEN:] == (sent.new_data if shares else sent.data)[128:]


@only("tap")
def test_duplicate_copies(vhost, ring, trial):
    """pskb_copy() copies a frame first, so that neither it nor its twin keeps the descriptor."""
    trial.guest.require("NF_TABLES", "NFT_DUP_IPV4")
    run = vhost.network.namespace.run
    rule = f"type filter hook forward priority 0; dup to {routes.BEYOND};"
    run("nft", f"table ip twins {{ chain routed {{ {rule} }}; }}")
    trial.defer(run, "nft", "delete table ip twins")
    with vhost.hold() as hold:
        [sent] = ring.send(Frame(to=routes.LOCAL, protocol="routed"))
        vhost.await_held(hold, 2)
        assert ring.outstanding() == []
    assert [frame[GOODCOPY_LEN:] for frame in vhost.wire(2)] == [sent.data[GOODCOPY_LEN:]] * 2


def test_vlan_stays_shared(vhost, ring):
    """A VLAN device passes the guest's pages on."""
    with vhost.hold():
        sent = ring.send(Frame(to=routes.VLAN))
        ring.rewrite()
        assert ring.outstanding() == sent
    assert vhost.copied_bytes() == [GOODCOPY_LEN]


@only("tap")
def test_tunnel_stays_shared(vhost, ring):
    """VXLAN gives a frame a larger head for its outer headers, and passes the guest's pages on."""
    with vhost.hold() as hold:
        [sent] = ring.send(Frame(to=routes.VXLAN))
        vhost.await_held(hold, 1)
        ring.rewrite()
    assert sent.copied_bytes(vhost.wire(1)[0][-len(sent.data) :]) == GOODCOPY_LEN


@only("tap")
def test_ingress_redirect_stays_shared(vhost, guest):
    """A tc redirect from the tap's ingress passes the guest's pages on."""
    guest.require(*routes.MIRRED)
    backend = vhost.new_backend()
    vhost.network.namespace.configure(routes.redirect_to_wire(backend.device.name))
    ring = vhost.ring(backend)
    with vhost.hold():
        [sent] = ring.send(Frame(to=routes.NOWHERE))
        ring.rewrite()
    assert sent.copied_bytes(vhost.wire(1)[0]) == GOODCOPY_LEN


def test_offloaded_tcp_stays_shared(vhost, ring):
    """A device with TSO and checksum offload gets the guest's pages, and no error is counted."""
    frames = [
        Frame(size, routes.SINK, tcp_offload(mss), "tcp4")
        for size, mss in ((999, 0), (60000, 1448))
    ]
    assert vhost.shared(ring, frames) == [0, 1]
    assert not vhost.backs_off(ring)


def test_frame_that_a_tap_filters_is_no_error(vhost, ring):
    """A tap that drops a frame before its copy returns the pages once, as if sent."""
    vhost.network.wire.drop_egress(True)
    assert vhost.shared(ring, [Frame(to=routes.WIRE, lost=True)] * 2) == [0, 1]
    assert not vhost.backs_off(ring)


@only("tap")
def test_gro_does_not_merge_shared_frames(vhost, guest, check):
    """GRO merges a shared frame with no other, since it would be returned with its pages out."""
    ring = vhost.ring(vhost.new_backend(mode=TapMode.NAPI))
    copied = fragments(guest.max_skb_frags + 1, 10)
    segments = [
        Frame(1054, routes.WIRE, tcp_offload(), "tcp4", sequence=1000 * n, cuts=cuts)
        for n, cuts in enumerate([(), (), copied, ()])
    ]
    with vhost.hold() as hold:
        ring.send(*segments)
        vhost.guest.patience.until(hold.packets, "NAPI never passed the frames on")
        check.equal(hold.packets(), 4, "GRO merged frames that vhost shares")
        check.equal(len(ring.outstanding()), 4, "vhost returned frames that are held")


@pytest.mark.slow
@only("tap")
def test_segmentation_copies_each_frame_of_a_gro_list(vhost, guest):
    """skb_segment() copies the frames in a list, as it does the list's head."""
    guest.require(*routes.MIRRED, "NET_ACT_PEDIT")
    backend = vhost.new_backend(mode=TapMode.NAPI)
    name = backend.device.name
    backend.device.set_offloads(**{"rx-gro-list": True})
    # A pull into the second frame, after which the list cannot simply be taken apart.
    pull = "matchall action pedit munge offset 1500 u8 preserve"
    backend.device.namespace.configure(
        [f"tc qdisc add dev {name} ingress", f"tc filter add dev {name} ingress {pull}"]
    )
    ring = vhost.ring(backend)
    frames = [Frame(1054, routes.NO_TSO, tcp_offload(), "tcp4", 1000 * n) for n in range(4)]
    with vhost.hold() as hold:
        with vhost.hold(routes.NO_TSO) as before:
            sent = ring.send(*frames)
            guest.patience.until(before.packets, "NAPI never passed the frames on")
            if before.packets() > 1:
                pytest.skip("GRO makes no list of TCP segments (6.10)")
        vhost.await_held(hold, len(frames))
        assert ring.outstanding() == []
    assert [f[TCP_HEADERS:] for f in vhost.wire(4)] == [s.data[TCP_HEADERS:] for s in sent]


@only("tap")
def test_gro_merges_a_batch_of_copied_frames(vhost):
    """vhost tells a tap that more frames follow, so that GRO gets them together."""
    ring = vhost.ring(vhost.new_backend(mode=TapMode.NAPI))
    segments = [
        Frame(TCP_HEADERS + 100, routes.WIRE, tcp_offload(), "tcp4", sequence=100 * n)
        for n in range(4)
    ]
    with vhost.hold() as hold:
        ring.send(*segments)
        vhost.guest.patience.until(hold.packets, "NAPI never passed the frames on")
        assert hold.packets() == 1


@only("tap")
def test_xdp_works_on_a_copy(vhost, guest):
    """An XDP program on the tap gets a copy, and the descriptor is returned at once."""
    guest.require("BPF_SYSCALL")
    backend = vhost.new_backend()
    links.attach_xdp(backend.device, links.XDP_PASS)
    assert vhost.shared(vhost.ring(backend), [Frame(), Frame(9000)]) == []


@only("tap")
def test_path_that_always_copies_is_tried_once_in_64(vhost, ring):
    """Of 130 frames to a local socket all arrive, and only every 64th is tried as zerocopy."""
    receiver, frame = vhost.udp_socket(), Frame(to=routes.CONTAINER, protocol="udp4")
    attempts = []
    with vhost.hold(routes.CONTAINER) as hold:
        for number in range(130):
            sent = ring.send(frame)
            if not sent[0].returned:
                attempts.append(number)
            hold.mark()
            hold.release_marked()
            ring.wait_for(sent)
    assert attempts == [0, 64, 128]
    reads = [receiver.queue_receive(frame.size) for _ in range(130)]
    assert [read.get().data for read in reads] == [sent.data[42:] for sent in ring.returned]
