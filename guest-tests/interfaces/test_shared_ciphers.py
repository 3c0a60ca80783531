"""Ciphers that work in place, on packets whose pages belong to a sender on the same machine.

A kernel encrypts what it sends into pages of its own. So for the receiver to decrypt the sender's
very pages, the sender has to send data that is encrypted already, as a relay does.
"""

import socket
import struct

import pytest

from zcbed.testing import PLAIN, abi, inet_address, on
from zcbed.testing.interfaces import SHARING_WAYS, corked, share

ESP_IN_UDP = 2
FIRST_FRAGMENT = {"ipv4": 1472, "ipv6": 1440}
"""Its payload. One plain byte more, and skb_try_coalesce() would refuse the next fragment."""
SOL_TLS, TLS_TX, TLS_RX, TLS_TX_ZEROCOPY_RO, AES_GCM_128 = 282, 1, 2, 3, 51
TLS_VERSIONS = {"1.2": (0x0303, 29), "1.3": (0x0304, 22)}
"""Each one's number, and the bytes that it adds to a record."""


class Tunnel:
    """ESP in UDP: what `outer` carries is decrypted for the peer of `inner`."""

    def __init__(self, trial, inner, outer):
        trial.guest.require("XFRM_USER", "INET_ESP" if inner.family == "ipv4" else "INET6_ESP")
        self.inner, self.outer, path = inner, outer, inner.path
        source, target = (s.address(inner.family) for s in (path.sender_station, path.peer_station))
        ends = f"src {source} dst {target}"
        state = f"{ends} proto esp spi 256"
        policy = f"{ends} proto {socket.IPPROTO_UDP} dport {inner.peer_port} dir out"
        # The key protects nothing: it is a test pattern.
        cipher = f"aead rfc4106(gcm(aes)) 0x{bytes(range(20)).hex()} 128"
        ports = f"encap espinudp {outer.port} {outer.peer_port} {source}"
        for namespace in {path.sender, path.peer}:
            add, delete = [f"state add {state} {cipher} {ports}"], [f"state delete {state}"]
            if namespace is path.sender:
                add.append(f"policy add {policy} tmpl {ends} proto esp")
                delete.append(f"policy delete {policy}")
            namespace.configure(f"ip xfrm {line}" for line in add)
            trial.defer(namespace.configure, [f"ip xfrm {line}" for line in delete])

    def encrypt(self, size):
        """Return new bytes, and the ESP packet that the sender's kernel makes of them."""
        self.outer.receiver.set_option(socket.IPPROTO_UDP, abi.UDP_ENCAP, 0)
        self.inner.send(size, PLAIN)
        packet = self.outer.receiver.next_message().data
        self.outer.receiver.set_option(socket.IPPROTO_UDP, abi.UDP_ENCAP, ESP_IN_UDP)
        return self.inner.sent[-1], packet


def send_whole(tunnel, way):
    text, packet = tunnel.encrypt(1000)
    share(way, tunnel.outer, packet)
    return text


def send_appended(tunnel, way, size=1000, plain=100):
    text, packet = tunnel.encrypt(size)
    with corked(tunnel.outer):
        tunnel.outer.send(packet[:plain], PLAIN)
        share(way, tunnel.outer, packet[plain:])
    return text


def send_fragmented(tunnel, way):
    """The first fragment is plain, and reassembly moves the others' pages into it."""
    return send_appended(tunnel, way, 5000, FIRST_FRAGMENT[tunnel.outer.family])


def send_segmented(tunnel, way):
    texts, packets = zip(*(tunnel.encrypt(1000) for _ in range(2)), strict=True)
    tunnel.outer.socket.set_option(socket.IPPROTO_UDP, abi.UDP_SEGMENT, len(packets[0]))
    share(way, tunnel.outer, b"".join(packets))
    tunnel.outer.socket.set_option(socket.IPPROTO_UDP, abi.UDP_SEGMENT, 0)
    return b"".join(texts)


def decrypt_each_shape(trial, new_flow, check, ways):
    tunnel = Tunnel(trial, new_flow(), new_flow())
    for way in ways:
        for send in (send_whole, send_appended, send_fragmented, send_segmented):
            text = send(tunnel, way)
            check.equal(tunnel.inner.received(), text, f"{send.__name__} by {way}")


@on("veth", protocol="udp")
def test_esp_decrypts_a_copy_of_spliced_pages(trial, new_flow, check):
    """ESP in UDP leaves the page cache alone, in whole, corked, reassembled and cut datagrams."""
    decrypt_each_shape(trial, new_flow, check, ["sendfile"])


@pytest.mark.slow
@on("veth", "veth-gro", protocol="udp")
def test_esp_decrypts_a_copy_of_any_shared_pages(trial, new_flow, check):
    """With or without GRO, ESP in UDP leaves the sender's pages alone, however they were sent."""
    decrypt_each_shape(trial, new_flow, check, SHARING_WAYS)


@on("ipsec-transport", protocol="udp")
def test_esp_encrypts_into_a_copy_of_spliced_pages(flow):
    """ESP leaves the page cache alone when it encrypts a datagram."""
    share("sendfile", flow, 1000)
    with corked(flow):  # The append sums these pages, so no checksum copies them before ESP.
        share("sendfile", flow, 1000)
    assert flow.received() == b"".join(flow.sent)


@on("ipsec-transport", protocol="udp", family="ipv4")
def test_esp_takes_a_datagram_that_was_built_for_a_plain_route(flow, uring):
    """A shared datagram that netfilter reroutes into ESP keeps its pages' content and counts."""
    flow.socket.queue_option(socket.SOL_SOCKET, abi.SO_NO_CHECK, 1)  # A checksum would copy it.
    sender, peer, elsewhere = flow.path.sender, flow.path.peer_station.ipv4, "192.0.2.100"
    # A tunnel's headroom has space for ESP's header, so no pskb_expand_head() comes first.
    flow.guest.require("VXLAN")
    tunnel = "ip link add roomy up type vxlan id 1 dstport 4789"
    sender.configure([tunnel, f"ip route add {elsewhere} dev roomy"])
    address = inet_address(elsewhere, flow.peer_port)
    try:
        with flow.path.firewall(f"ip daddr {elsewhere} ip daddr set {peer}", kind="route"):
            # Several pages, since the audit can miss a single one that is freed too early.
            ways = ["send", "sendmsg", *["fixed"] * 16]
            requests = uring.finish(*(uring.prepare(flow, 1000, w, address=address) for w in ways))
            flow.send(1000, address=address)
    finally:
        # Not deferred: a new process could take a wrongly freed page before the audit sees it.
        sender.configure(["ip link delete roomy"])
    assert [request.result for request in requests] == [1000] * len(ways)
    assert flow.received() == b"".join(flow.sent)


def start_tls(flow, sock, direction, version):
    flow.guest.require("TLS")
    sock.set_option(socket.IPPROTO_TCP, abi.TCP_ULP, b"tls")
    settings = struct.pack("HH36x", TLS_VERSIONS[version][0], AES_GCM_128)
    sock.set_option(SOL_TLS, direction, settings)


@on("virtio", protocol="tcp", family="ipv4")
def test_tls_has_the_callers_pages_only_during_the_send(flow):
    """kTLS encrypts a plain send straight from its pages, and lets go of them even on a fault."""
    start_tls(flow, flow.socket, TLS_TX, "1.3")
    start_tls(flow, flow.receiver, TLS_RX, "1.3")
    buffer = flow.buffer(20_000, offset=-20_000 % flow.guest.page_size)  # Two records.
    with flow.path.held():
        assert flow.try_send(buffer[-100:].overrun(1), PLAIN) == "EFAULT"
        flow.send(buffer, PLAIN)
        buffer.rewrite()
    assert flow.received() == flow.sent[0]


@pytest.mark.slow
@on("virtio", protocol="tcp", family="ipv4")
def test_tls_zerocopy_option_shares_nothing_in_software(flow):
    """TLS_TX_ZEROCOPY_RO reads back as it was set, and without a NIC's cipher changes nothing."""
    start_tls(flow, flow.socket, TLS_TX, "1.3")
    start_tls(flow, flow.receiver, TLS_RX, "1.3")
    if flow.socket.try_option(SOL_TLS, TLS_TX_ZEROCOPY_RO, 0) == "ENOPROTOOPT":
        pytest.skip("the kernel lacks TLS_TX_ZEROCOPY_RO (5.19)")
    for value in (1, 0):
        flow.socket.set_option(SOL_TLS, TLS_TX_ZEROCOPY_RO, value)
        assert flow.socket.try_option(SOL_TLS, TLS_TX_ZEROCOPY_RO, 2) == "EINVAL"
        assert flow.socket.option(SOL_TLS, TLS_TX_ZEROCOPY_RO) == value
        with flow.path.held() as hold:
            buffer = share("sendfile", flow, 1000)
            flow.guest.patience.until(lambda: hold.packets() > 0, "no record reached the hold")
            buffer.rewrite()
        assert flow.received() == flow.sent[-1]


@pytest.mark.slow
@on("loopback", "veth", protocol="tcp", family="ipv4")
@pytest.mark.parametrize("version", TLS_VERSIONS)
@pytest.mark.parametrize("way", SHARING_WAYS)
def test_tls_leaves_shared_pages_alone(new_flow, way, version):
    """kTLS encrypts and decrypts into pages of its own, whether a read takes a record or a part."""
    source, relay, size = new_flow(), new_flow(), 6000
    start_tls(source, source.socket, TLS_TX, version)
    start_tls(relay, relay.receiver, TLS_RX, version)
    for first_read in (size, 100):
        # kTLS refuses MSG_ZEROCOPY.
        text = share("sendfile" if way == "zerocopy" else way, source, size).data
        share(way, relay, source.received(size + TLS_VERSIONS[version][1]))
        read = relay.receiver.next_message(first_read).data
        assert read + (relay.receiver.next_message().data if first_read < size else b"") == text


@pytest.mark.slow
@on("macsec.toml")
def test_macsec_encrypts_a_copy(flow):
    """MACsec leaves the sender's pages and the page cache alone."""
    sent = [share(way, flow, size).data for way in SHARING_WAYS for size in (1000, 5000)]
    assert flow.received() == b"".join(sent)
