"""Netfilter's queue 0, whose packets wait for a verdict from user space."""

import contextlib
import socket
import struct

from zcbed.guest import netlink
from zcbed.guest.guest import Guest
from zcbed.guest.namespace import Namespace

_NETLINK_NETFILTER = 12
_VERDICT, _CONFIG = 0x301, 0x302
_CFG_CMD, _CFG_PARAMS, _CFG_MASK, _CFG_FLAGS = 1, 2, 4, 5
_BIND, _COPY_META, _COPY_PACKET, _F_GSO = 1, 1, 2, 4
_PACKET_HDR, _VERDICT_HDR, _PAYLOAD = 1, 2, 10
_SO_RCVBUFFORCE = 33
_QUEUE_0 = bytes(4)


class NetfilterQueue(contextlib.AbstractContextManager["NetfilterQueue"]):
    def __init__(
        self, guest: Guest, namespace: Namespace, *, gso: bool, content: bool = True
    ) -> None:
        """Without `gso`, the kernel segments and checksums each packet before it queues it.

        Without `content`, its messages only name their packets.
        """
        guest.require("NETFILTER_NETLINK_QUEUE", "NFT_QUEUE")
        self.socket = netlink.open_socket(namespace, _NETLINK_NETFILTER)
        self.socket.queue_option(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 8 << 20)
        settings = {
            _CFG_CMD: struct.pack("B3x", _BIND),
            _CFG_PARAMS: struct.pack("!IB", 0xFFFF, _COPY_PACKET if content else _COPY_META),
            _CFG_MASK: struct.pack("!I", _F_GSO),
            _CFG_FLAGS: struct.pack("!I", _F_GSO if gso else 0),
        }
        netlink.request(self.socket, _CONFIG, _QUEUE_0, settings)

    def read(self) -> tuple[int, bytes]:
        """Take the next message off the socket, and return its packet's number and content."""
        found = netlink.attributes_of(self.socket.next_message(1 << 17).data, len(_QUEUE_0))
        return int.from_bytes(found[_PACKET_HDR][:4]), found.get(_PAYLOAD, b"")

    def decide(self, number: int, *, accept: bool, replacement: bytes | None = None) -> None:
        verdict = {_VERDICT_HDR: struct.pack("!II", accept, number)}
        verdict |= {_PAYLOAD: replacement} if replacement else {}
        self.socket.send(netlink.message(_VERDICT, _QUEUE_0, verdict))

    def __exit__(self, *_: object) -> None:
        self.socket.close()
