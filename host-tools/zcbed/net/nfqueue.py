"""Netfilter's queue 0, whose packets wait for a verdict from user space."""

import socket
import struct
from typing import Self

from zcbed.guest import netlink
from zcbed.guest.guest import Guest
from zcbed.guest.namespace import Namespace

_NETLINK_NETFILTER = 12
_VERDICT, _CONFIG = 0x301, 0x302
_CFG_CMD, _CFG_PARAMS, _CFG_MASK, _CFG_FLAGS = 1, 2, 4, 5
_BIND, _COPY_PACKET, _F_GSO = 1, 2, 4
_PACKET_HDR, _VERDICT_HDR, _PAYLOAD = 1, 2, 10
_SO_RCVBUFFORCE = 33
_QUEUE_0 = bytes(4)


class NetfilterQueue:
    def __init__(self, guest: Guest, namespace: Namespace, *, gso: bool) -> None:
        """Without `gso`, the kernel segments and checksums each packet before it queues it."""
        guest.require("NETFILTER_NETLINK_QUEUE", "NFT_QUEUE")
        self.socket = namespace.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
        self.socket.queue_option(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 8 << 20)
        settings = {
            _CFG_CMD: struct.pack("B3x", _BIND),
            _CFG_PARAMS: struct.pack("!IB", 0xFFFF, _COPY_PACKET),
            _CFG_MASK: struct.pack("!I", _F_GSO),
            _CFG_FLAGS: struct.pack("!I", _F_GSO * gso),
        }
        body = b"".join(netlink.attribute(*setting) for setting in settings.items())
        netlink.request(self.socket, _CONFIG, _QUEUE_0 + body)

    def read(self) -> tuple[int, bytes]:
        """Take the next message off the socket, and return its packet's number and content."""
        message = self.socket.next_message(1 << 17).data
        found = netlink.attributes(message[netlink.HEADER.size + len(_QUEUE_0) :])
        return int.from_bytes(found[_PACKET_HDR][:4]), found[_PAYLOAD]

    def decide(self, number: int, *, accept: bool, replacement: bytes | None = None) -> None:
        body = _QUEUE_0 + netlink.attribute(_VERDICT_HDR, struct.pack("!II", accept, number))
        body += netlink.attribute(_PAYLOAD, replacement) if replacement else b""
        size = netlink.HEADER.size + len(body)
        self.socket.send(netlink.HEADER.pack(size, _VERDICT, netlink.REQUEST, 0, 0) + body)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()
