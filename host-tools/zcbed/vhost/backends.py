"""The sockets that vhost-net can send to: a tap, a macvtap, or a packet socket."""

import enum
import os
import stat
import struct

from zcbed.guest.arguments import Out
from zcbed.guest.process import AT_FDCWD
from zcbed.guest.sockets import Descriptor
from zcbed.net.device import Device

UNLIMITED = 2**31 - 1
"""The send buffer that QEMU sets by default, and the only one with which vhost batches."""

_TUNSETIFF, _TUNSETOFFLOAD, _TUNSETTXFILTER = 0x400454CA, 0x400454D0, 0x400454D1
_TUNSETSNDBUF, _TUNSETVNETHDRSZ = 0x400454D4, 0x400454D8
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x1000, 0x4000
_CHECKSUM_AND_TSO = 0x7


class TapMode(enum.IntEnum):
    PLAIN = 0
    NAPI = 0x10
    NAPI_FRAGS = 0x30


class Backend(Descriptor):
    def __init__(self, device: Device, fd: int, header_size: int) -> None:
        super().__init__(device.namespace.agent, fd)
        self.device = device
        self.header_size = header_size
        """Of the virtio header that the backend takes. With 0, vhost has to strip it."""

    def set_send_buffer(self, size: int) -> None:
        self.process.post("ioctl", self.fd, _TUNSETSNDBUF, struct.pack("i", size))

    def accept_offloads(self) -> None:
        self.process.post("ioctl", self.fd, _TUNSETOFFLOAD, _CHECKSUM_AND_TSO)

    def drop_egress(self, drop: bool) -> None:
        """Have a tap refuse what the kernel sends to it, with a filter for an unused address."""
        self.process.post("ioctl", self.fd, _TUNSETTXFILTER, struct.pack("HH6s", 0, drop, b"\x02"))

    def read(self) -> bytes:
        """Take the next frame that the kernel has sent to this backend."""
        frame = Out(1 << 17, counted=True)
        self.process.call("read", self.fd, frame, frame.size)
        return frame.data[self.header_size :]


def open_macvtap(device: Device, header_size: int = 12) -> Backend:
    # The nodes in /dev are named by interface index, which namespaces share.
    agent, node = device.namespace.agent, "/tmp/macvtap"
    major, minor = agent.read_file(f"{device.sysfs}/macvtap/tap{device.index}/dev").split(":")
    agent.post("mknodat", AT_FDCWD, node, stat.S_IFCHR | 0o600, os.makedev(int(major), int(minor)))
    backend = open_tap(device, header_size, node=node)
    agent.post("unlinkat", AT_FDCWD, node, 0)
    return backend


def open_tap(
    device: Device, header_size: int, mode: TapMode = TapMode.PLAIN, node: str = "/dev/net/tun"
) -> Backend:
    """With the default node, this makes a tap that lasts as long as its file."""
    agent = device.namespace.enter()
    file = agent.open(node, os.O_RDWR | os.O_NONBLOCK)
    flags = _IFF_TAP | _IFF_NO_PI | mode | (_IFF_VNET_HDR if header_size else 0)
    agent.post("ioctl", file, _TUNSETIFF, struct.pack("16sH22x", device.name.encode(), flags))
    if header_size:
        agent.post("ioctl", file, _TUNSETVNETHDRSZ, struct.pack("i", header_size))
    backend = Backend(device, int(file), header_size)
    backend.set_send_buffer(UNLIMITED)
    return backend
