"""SO_ZEROCOPY, and the sockets that have it."""

import socket
import struct
from socket import AF_INET, AF_INET6, SOCK_DGRAM, SOCK_RAW, SOCK_STREAM, SOL_SOCKET

import pytest

from zcbed.testing import MSG_ZEROCOPY, PLAIN, Completion, abi, ids, inet_address, on

IPPROTO_MPTCP, SOL_TLS, TLS_TX = 262, 282, 1

REFUSING = {
    "raw-ipv4-udp": (AF_INET, SOCK_RAW, socket.IPPROTO_UDP),
    "raw-ipv4-tcp": (AF_INET, SOCK_RAW, socket.IPPROTO_TCP),
    "raw-ipv6-udp": (AF_INET6, SOCK_RAW, socket.IPPROTO_UDP, "IPV6"),
    "raw-ipv6-tcp": (AF_INET6, SOCK_RAW, socket.IPPROTO_TCP, "IPV6"),
    "ping-ipv4": (AF_INET, SOCK_DGRAM, socket.IPPROTO_ICMP),
    "ping-ipv6": (AF_INET6, SOCK_DGRAM, socket.IPPROTO_ICMPV6, "IPV6"),
    "mptcp-ipv4": (AF_INET, SOCK_STREAM, IPPROTO_MPTCP, "MPTCP"),
    "packet-raw": (socket.AF_PACKET, SOCK_RAW, 0, "PACKET"),
    "packet-dgram": (socket.AF_PACKET, SOCK_DGRAM, 0, "PACKET"),
    "unix-stream": (socket.AF_UNIX, SOCK_STREAM, 0),
    "unix-dgram": (socket.AF_UNIX, SOCK_DGRAM, 0),
    "netlink": (socket.AF_NETLINK, SOCK_RAW, 0),
}


@on("virtio")
@pytest.mark.parametrize("kind", REFUSING)
def test_other_sockets_refuse_the_option(path, trial, check, kind):
    """A socket that cannot report completions refuses SO_ZEROCOPY with EOPNOTSUPP."""
    domain, type_, protocol, *needs = REFUSING[kind]
    trial.guest.require(*needs)
    trial.set_sysctl(path.sender, "net.ipv4.ping_group_range", "0 0")
    with path.sender.socket(domain, type_, protocol) as sock:
        check.equal(sock.try_option(SOL_SOCKET, abi.SO_ZEROCOPY, 1), "EOPNOTSUPP")
        assert sock.option(SOL_SOCKET, abi.SO_ZEROCOPY) == 0


@on("virtio")
def test_option_is_a_boolean(new_flow):
    """The option starts off, takes 0 and 1 only, and reads back as it was last set."""
    sock = new_flow(opt_in=False).socket
    assert sock.option(SOL_SOCKET, abi.SO_ZEROCOPY) == 0
    for value in (1, 0):
        sock.set_option(SOL_SOCKET, abi.SO_ZEROCOPY, value)
        for wrong in (2, -1, 256):
            assert sock.try_option(SOL_SOCKET, abi.SO_ZEROCOPY, wrong) == "EINVAL"
        assert sock.option(SOL_SOCKET, abi.SO_ZEROCOPY) == value


@on("virtio", "loopback")
@pytest.mark.parametrize(
    ("opt_in", "flags"), [(0, MSG_ZEROCOPY), (1, PLAIN)], ids=["flag", "option"]
)
def test_flag_or_option_alone_is_a_plain_send(new_flow, opt_in, flags):
    """Without both the option and the flag, a send copies, uses no id and reports nothing."""
    flow = new_flow(opt_in=bool(opt_in))
    buffer = flow.buffer(1000)
    with flow.path.held():
        flow.send(buffer, flags)
        buffer.rewrite()
    assert flow.received() == flow.sent[0]
    flow.wait_until_idle()
    assert flow.completed_so_far() == []
    flow.opt_in(True)
    flow.send(1000)
    assert ids(flow.completions()) == [0]


@on("virtio")
def test_switching_the_option_keeps_ids(flow):
    """A send in flight completes although the option is off, and the counter goes on."""
    with flow.path.held():
        flow.send(1000)
        flow.opt_in(False)
        flow.send(1000)
    assert flow.completions() == [Completion(0, 0, copied=False)]
    flow.opt_in(True)
    flow.send(1000)
    assert flow.completions() == [Completion(1, 1, copied=False)]


@on("virtio")
def test_each_socket_counts_for_itself(new_flow):
    """Ids and notifications belong to one socket."""
    first, second = new_flow(), new_flow()
    with first.path.held():
        for flow in (first, second, first, first, second):
            flow.send(1000)
    assert ids(second.completions()) == [0, 1]
    assert ids(first.completions()) == [0, 1, 2]


@on("virtio", protocol="tcp")
@pytest.mark.parametrize("inherited", [True, False], ids=["on", "off"])
def test_accepted_socket_starts_afresh(new_flow, trial, inherited):
    """An accepted socket inherits the listener's option, and has ids of its own."""
    flow = new_flow(opt_in=inherited, connect=False)
    flow.socket.queue_listen()
    path, domain = flow.path, flow.socket.option(SOL_SOCKET, socket.SO_DOMAIN)
    for _ in range(2):
        client = trial.keep(path.peer.socket(domain, SOCK_STREAM))
        client.queue_connect(flow.own_address)
        accepted = trial.sender(flow.socket.queue_accept(), opt_in=False)
        assert accepted.socket.option(SOL_SOCKET, abi.SO_ZEROCOPY) == inherited
        accepted.opted_in = inherited
        accepted.send(1000)
        assert accepted.completions() == ([Completion(0, 0, copied=False)] if inherited else [])
        assert client.next_message().data == accepted.sent[0]


@on("virtio", protocol="tcp", family="ipv4")
def test_listener_hands_down_no_ids_of_its_own(flow, trial):
    """A listener keeps the counter and the notifications of its earlier connection to itself."""
    flow.send(1000)
    flow.wait_until_idle()
    flow.disconnect()
    flow.socket.pending_error()
    if flow.guest.agent.submit("listen", flow.socket.fd, 1).outcome() == "EINVAL":
        pytest.skip("the kernel lets no socket listen that was once connected")
    trial.keep(flow.path.peer.socket(AF_INET, SOCK_STREAM)).queue_connect(flow.own_address)
    accepted = trial.sender(flow.socket.queue_accept())
    accepted.send(1000)
    assert accepted.completions() == flow.completions() == [Completion(0, 0, copied=False)]


@on("virtio", protocol="udp")
def test_raw_socket_ignores_the_flag(flow, trial):
    """The shared append code copies for a raw socket, whatever the flags."""
    path, domain = flow.path, flow.socket.option(SOL_SOCKET, socket.SO_DOMAIN)
    receiver = trial.keep(path.peer.socket(domain, SOCK_RAW, 253))
    raw = trial.sender(path.sender.socket(domain, SOCK_RAW, 253), opt_in=False)
    buffer = raw.buffer(1000)
    with path.held():
        raw.send(buffer, address=inet_address(path.peer_station.address(flow.family), 0))
        buffer.rewrite()
    assert receiver.next_message().data.endswith(raw.sent[0])


@on("virtio", protocol="tcp", family="ipv4")
def test_software_tls_refuses_the_flag(flow):
    """Software kTLS refuses MSG_ZEROCOPY with EOPNOTSUPP, and uses no id."""
    flow.guest.require("TLS")
    flow.socket.set_option(socket.IPPROTO_TCP, abi.TCP_ULP, b"tls")
    tls_1_2, aes_gcm_128 = 0x0303, 51
    flow.socket.set_option(SOL_TLS, TLS_TX, struct.pack("HH36x", tls_1_2, aes_gcm_128))
    assert flow.try_send(1000) == "EOPNOTSUPP"
    assert flow.completed_so_far() == []
