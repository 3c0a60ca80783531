"""A network device in the guest, through the ioctls that are cheap enough for every test."""

import contextlib
import struct
from collections.abc import Iterator

from zcbed.errors import MissingFeature
from zcbed.guest import netlink
from zcbed.guest.arguments import Pointer, Struct
from zcbed.guest.namespace import Namespace

_SIOCGIFINDEX, _SIOCETHTOOL = 0x8933, 0x8946
_ETHTOOL_GRINGPARAM, _ETHTOOL_GCHANNELS = 0x10, 0x3C
_RTM_NEWLINK, _RTM_DELLINK, _RTM_GETLINK = 16, 17, 18
_IFLA_GSO_MAX_SIZE, _IFLA_GSO_IPV4_MAX_SIZE = 41, 63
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
    def big_tcp(self, size: int) -> Iterator[None]:
        """Allow GSO packets above 64 KiB. Debian 12's `ip` cannot ask for that for IPv4."""
        limits = (_IFLA_GSO_MAX_SIZE, _IFLA_GSO_IPV4_MAX_SIZE)
        # A kernel would ignore a limit that it does not know, but it reports all that it does.
        before = self._request(_RTM_GETLINK, {})
        if _IFLA_GSO_IPV4_MAX_SIZE not in before:
            raise MissingFeature("the kernel lacks BIG TCP for IPv4")
        self.change(dict.fromkeys(limits, struct.pack("I", size)))
        try:
            yield
        finally:
            self.change({limit: before[limit] for limit in limits})

    def change(self, attributes: netlink.Attributes, flags: int = 0, mask: int = 0) -> None:
        """Set IFLA_* attributes, and those IFF_* flags that are in the mask."""
        self._request(_RTM_NEWLINK, attributes, flags, mask)

    def delete(self) -> None:
        self._request(_RTM_DELLINK, {})

    def tx_ring_size(self) -> int:
        return self._ethtool(_ETHTOOL_GRINGPARAM, 8)[7]

    def channels(self) -> int:
        return self._ethtool(_ETHTOOL_GCHANNELS, 8)[7]

    def _request(
        self, kind: int, attributes: netlink.Attributes, flags: int = 0, mask: int = 0
    ) -> netlink.Attributes:
        link = struct.pack("4xiII", self.index, flags, mask)
        with netlink.open_socket(self.namespace) as sock:
            return netlink.request(sock, kind, link, attributes)

    def _ethtool(self, command: int, words: int) -> tuple[int, ...]:
        answer = Struct(f"I{words * 4}s", command, b"")
        with self.namespace.socket() as sock:
            sock.ioctl(_SIOCETHTOOL, Struct("16sP16x", self.name.encode(), Pointer(answer)))
        return struct.unpack(f"{words}I", answer.values[1])
