"""Packet captures inside the guest."""

import signal
import socket
import struct
from typing import Self

from zcbed.guest.arguments import Pointer, Struct
from zcbed.guest.command import CommandFailed
from zcbed.guest.guest import Guest
from zcbed.guest.sockets import Socket
from zcbed.net.device import Device

ETH_P_ALL = 3
_SO_ATTACH_FILTER = 26
_BPF_RETURN_ZERO = struct.pack("HBBI", 0x06, 0, 0, 0)


class Tcpdump:
    """A real tcpdump, listening by the time the constructor returns."""

    def __init__(self, guest: Guest, device: Device, *expression: str) -> None:
        guest.require("PACKET")
        self._guest = guest
        options = ("-n", "-p", "-U", "--immediate-mode", "-B", "1024", "-Z", "root", "-w", "-")
        self.command = device.namespace.start("tcpdump", "-i", device.name, *options, *expression)
        guest.timeline.append(f"start tcpdump on {device.name}")
        if not guest.patience.reached(self._listening):
            self.stop()
            raise CommandFailed(f"tcpdump did not start: {self.command.stderr.decode()}")

    def pcap(self) -> bytes:
        """The capture file as written so far."""
        if self.command.status is None:
            self.command.refresh()
        return self.command.stdout

    def wait_for(self, data: bytes) -> None:
        self._guest.patience.until(lambda: data in self.pcap(), "tcpdump did not see the packet")

    def stop(self) -> None:
        self.command.stop(signal.SIGKILL)
        self._guest.timeline.append("stop tcpdump")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _listening(self) -> bool:
        self.command.refresh()
        return b"listening on" in self.command.stderr


def packet_socket(
    guest: Guest, device: Device, protocol: int = ETH_P_ALL, *, reject_all: bool = False
) -> Socket:
    """A packet socket that is bound to one device. Its queue fills until the test reads it."""
    guest.require("PACKET")
    sock = device.namespace.socket(socket.AF_PACKET, socket.SOCK_RAW)
    if reject_all:
        program = Struct("HP", 1, Pointer(_BPF_RETURN_ZERO))
        option = (socket.SOL_SOCKET, _SO_ATTACH_FILTER, program, program.size)
        sock.process.post("setsockopt", sock.fd, *option)
    address = struct.pack("HHi12x", socket.AF_PACKET, socket.htons(protocol), device.index)
    sock.queue_bind(address).result()
    return sock
