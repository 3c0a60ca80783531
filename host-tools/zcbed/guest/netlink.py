"""Just enough netlink for what is too frequent to start a process for.

A message is a family's fixed header and its attributes. pyroute2 would add a third of a second to
every run for its import, and has no classes for nfqueue, SMC or the `prio` qdisc.
"""

import os
import socket
import struct
from collections.abc import Mapping

from zcbed.guest.namespace import Namespace
from zcbed.guest.process import GuestError
from zcbed.guest.sockets import Socket

Attributes = Mapping[int, bytes]
ACK, ECHO, REPLACE, CREATE = 0x4, 0x8, 0x100, 0x400
_REQUEST, _NLMSG_ERROR = 0x1, 2
_NETLINK_GENERIC, _CONTROLLER, _GET_FAMILY, _FAMILY_ID, _FAMILY_NAME = 16, 16, 3, 1, 2
_HEADER = struct.Struct("IHHII")


def open_socket(namespace: Namespace, family: int = socket.NETLINK_ROUTE) -> Socket:
    return namespace.socket(socket.AF_NETLINK, socket.SOCK_RAW, family)


def pack(attributes: Attributes) -> bytes:
    return b"".join(
        struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)
        for kind, value in attributes.items()
    )


def message(kind: int, header: bytes, attributes: Attributes, flags: int = 0) -> bytes:
    body = header + pack(attributes)
    return _HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 0, 0) + body


def attributes_of(received: bytes, header_size: int) -> Attributes:
    found, data = {}, received[_HEADER.size + header_size : _HEADER.unpack_from(received)[0]]
    while len(data) >= 4:
        size, kind = struct.unpack_from("HH", data)
        found[kind & 0x3FFF] = data[4:size]
        data = data[max(size + -size % 4, 4) :]
    return found


def request(
    sock: Socket, kind: int, header: bytes, attributes: Attributes, flags: int = ACK
) -> Attributes:
    """Send one request and return the attributes of its reply, or raise GuestError."""
    sent = message(kind, header, attributes, flags)
    sock.process.post("sendto", sock.fd, sent, len(sent), socket.MSG_DONTWAIT, None, 0)
    reply = (sock.receive() or sock.next_message()).data
    if _HEADER.unpack_from(reply)[1] != _NLMSG_ERROR:
        return attributes_of(reply, len(header))
    if error := -struct.unpack_from("i", reply, _HEADER.size)[0]:
        raise GuestError(error, os.strerror(error), f"netlink request {kind}")
    return {}


class GenericFamily(Socket):
    """A socket for the commands of one family of generic netlink."""

    def __init__(self, namespace: Namespace, name: str) -> None:
        super().__init__(namespace.agent, open_socket(namespace, _NETLINK_GENERIC).fd)
        self._family = _CONTROLLER
        reply = self.request(_GET_FAMILY, {_FAMILY_NAME: name.encode() + b"\0"})
        self._family = int.from_bytes(reply[_FAMILY_ID], "little")

    def request(self, command: int, attributes: Attributes) -> Attributes:
        """For a command that has a reply."""
        return request(self, self._family, struct.pack("BB2x", command, 1), attributes, 0)
