"""A network device in the guest, through the ioctls that are cheap enough for every test."""

import struct

from zcbed.guest.arguments import Pointer, Struct
from zcbed.guest.namespace import Namespace

_SIOCGIFINDEX, _SIOCETHTOOL = 0x8933, 0x8946
_ETHTOOL_GRINGPARAM, _ETHTOOL_GCHANNELS = 0x10, 0x3C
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

    def tx_ring_size(self) -> int:
        return self._ethtool(_ETHTOOL_GRINGPARAM, 8)[7]

    def channels(self) -> int:
        return self._ethtool(_ETHTOOL_GCHANNELS, 8)[7]

    def _ethtool(self, command: int, words: int) -> tuple[int, ...]:
        answer = Struct(f"I{words * 4}s", command, b"")
        with self.namespace.socket() as sock:
            sock.ioctl(_SIOCETHTOOL, Struct("16sP16x", self.name.encode(), Pointer(answer)))
        return struct.unpack(f"{words}I", answer.values[1])
