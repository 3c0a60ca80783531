"""Just enough netlink for what is too frequent to start a process for."""

import os
import socket
import struct

from zcbed.guest.process import GuestError
from zcbed.guest.sockets import Socket

REQUEST, ACK, REPLACE, EXCLUSIVE, CREATE = 0x1, 0x4, 0x100, 0x200, 0x400
HEADER = struct.Struct("IHHII")
_NLMSG_ERROR = 2


def attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def attributes(data: bytes) -> dict[int, bytes]:
    found = {}
    while len(data) >= 4:
        size, kind = struct.unpack_from("HH", data)
        found[kind & 0x3FFF] = data[4:size]
        data = data[max(size + -size % 4, 4) :]
    return found


def request(sock: Socket, kind: int, body: bytes, flags: int = ACK) -> bytes:
    """Send one request and return the body of its reply, or raise GuestError."""
    message = HEADER.pack(HEADER.size + len(body), kind, REQUEST | flags, 0, 0) + body
    sock.process.post("sendto", sock.fd, message, len(message), socket.MSG_DONTWAIT, None, 0)
    reply = sock.receive() or sock.next_message()
    size, reply_kind, *_ = HEADER.unpack_from(reply.data)
    answer = reply.data[HEADER.size : size]
    if reply_kind == _NLMSG_ERROR and (error := -struct.unpack_from("i", answer)[0]):
        raise GuestError(error, os.strerror(error), f"netlink request {kind}")
    return answer
