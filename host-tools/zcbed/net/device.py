"""A network device in the guest, through the ioctls that are cheap enough for every test."""

import contextlib
import socket
import struct
from collections.abc import Iterator

from zcbed.errors import MissingFeature
from zcbed.guest import netlink
from zcbed.guest.arguments import Pointer, Struct
from zcbed.guest.guest import Guest
from zcbed.guest.namespace import Namespace

_SIOCGIFINDEX, _SIOCETHTOOL = 0x8933, 0x8946
_ETHTOOL_GRINGPARAM, _ETHTOOL_GCHANNELS = 0x10, 0x3C
_RTM_SETLINK, _IFLA_GSO_MAX_SIZE, _IFLA_GSO_IPV4_MAX_SIZE = 19, 41, 63
_GET_OFFLOAD = {"tx": 0x16, "sg": 0x18, "tso": 0x1E, "gso": 0x23, "gro": 0x2B}


class Device:
    def __init__(self, namespace: Namespace, name: str) -> None:
        self.namespace = namespace
        self.name = name

    @property
    def index(self) -> int:
        request = Struct("16si20x", self.name.encode(), 0)
        with self.namespace.socket() as sock:
            sock.ioctl(_SIOCGIFINDEX, request)
        return int(request.values[1])

    @property
    def sysfs(self) -> str:
        return f"{self.namespace.sysfs()}/class/net/{self.name}"

    def offload(self, name: str) -> bool:
        """Read one of the offloads `sg`, `tx`, `tso`, `gso` and `gro`."""
        return bool(self._ethtool(_GET_OFFLOAD[name], 1)[0])

    def set_offloads(self, **wanted: bool) -> None:
        words = (word for name, on in wanted.items() for word in (name, "on" if on else "off"))
        self.namespace.run("ethtool", "-K", self.name, *words)

    @contextlib.contextmanager
    def big_tcp(self, guest: Guest, size: int) -> Iterator[None]:
        """Allow GSO packets above 64 KiB. Debian 12's `ip` cannot ask for that for IPv4."""
        if guest.kernel.version < (6, 3):
            raise MissingFeature("BIG TCP for both families needs Linux 6.3")
        self._set_gso_size(size)
        try:
            yield
        finally:
            self._set_gso_size(65536)

    def tx_ring_size(self) -> int:
        return self._ethtool(_ETHTOOL_GRINGPARAM, 8)[7]

    def channels(self) -> int:
        return self._ethtool(_ETHTOOL_GCHANNELS, 8)[7]

    def _set_gso_size(self, size: int) -> None:
        body = struct.pack("4xi8x", self.index)
        for limit in (_IFLA_GSO_MAX_SIZE, _IFLA_GSO_IPV4_MAX_SIZE):
            body += netlink.attribute(limit, struct.pack("I", size))
        with self.namespace.socket(socket.AF_NETLINK, socket.SOCK_RAW) as sock:
            netlink.request(sock, _RTM_SETLINK, body)

    def _ethtool(self, command: int, words: int) -> tuple[int, ...]:
        answer = Struct(f"I{words * 4}s", command, b"")
        with self.namespace.socket() as sock:
            sock.ioctl(_SIOCETHTOOL, Struct("16sP16x", self.name.encode(), Pointer(answer)))
        return struct.unpack(f"{words}I", answer.values[1])
