"""Abort a TCP connection from outside, as `ss --kill` does."""

import socket
import struct

from zcbed.guest import netlink
from zcbed.guest.arguments import Out, Struct
from zcbed.guest.guest import Guest
from zcbed.guest.namespace import Namespace
from zcbed.guest.sockets import Socket

_NETLINK_SOCK_DIAG, _SOCK_DESTROY = 4, 21
_ANY = 0xFFFFFFFF


def destroy_socket(guest: Guest, namespace: Namespace, sock: Socket) -> None:
    guest.require("INET_DIAG", "INET_TCP_DIAG", "INET_DIAG_DESTROY")
    ends = Out(28), Out(28)
    for name, end in zip(("getsockname", "getpeername"), ends, strict=True):
        sock.process.call(name, sock.fd, end, Struct("i", end.size))
    family = struct.unpack_from("H", ends[0].data)[0]
    host = slice(4, 8) if family == socket.AF_INET else slice(8, 24)
    ports, hosts = (end.data[2:4] for end in ends), (end.data[host] for end in ends)
    request = struct.pack(
        "BB2xI2s2s16s16s4xII", family, socket.IPPROTO_TCP, _ANY, *ports, *hosts, _ANY, _ANY
    )
    with netlink.open_socket(namespace, _NETLINK_SOCK_DIAG) as diag:
        netlink.request(diag, _SOCK_DESTROY, request, {})
    guest.timeline.append("destroy the socket")
