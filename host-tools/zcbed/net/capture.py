"""Packet captures inside the guest."""

import io
import mmap
import os
import signal
import socket
import struct
from collections.abc import Iterable, Iterator
from typing import Self

from zcbed.guest.arguments import Pointer, Struct
from zcbed.guest.command import CommandFailed
from zcbed.guest.guest import Guest
from zcbed.guest.sockets import Socket
from zcbed.net.device import Device
from zcbed.net.wire import load_scapy, payload_of

ETH_P_ALL = 3
ANY_DEVICE = "any"
"""As a device's name: capture on all devices of its namespace."""

_SO_ATTACH_FILTER, _SO_DETACH_FILTER = 26, 27
_SOL_PACKET, _PACKET_RX_RING, _PACKET_IGNORE_OUTGOING = 263, 5, 23
_RING_SIZE, _SLOT_SIZE, _TP_STATUS_USER = 128 << 10, 8 << 10, 1
_SLOT_HEADER = struct.Struct("LIIH")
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

    def frames(self) -> list[bytes]:
        return read_pcap(self.pcap())

    def wait_for(self, data: bytes) -> None:
        self._guest.patience.until(lambda: data in self.pcap(), "tcpdump did not see the packet")

    def suspend(self) -> None:
        """Keep the capture open, with nobody reading it."""
        self._guest.agent.post("kill", self.command.pid, signal.SIGSTOP)
        self._guest.agent.call("wait4", self.command.pid, None, os.WUNTRACED, None)
        self._guest.timeline.append("suspend tcpdump")

    def resume(self) -> None:
        self._guest.agent.call("kill", self.command.pid, signal.SIGCONT)
        self._guest.timeline.append("resume tcpdump")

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


def read_pcap(content: bytes) -> list[bytes]:
    from scapy.utils import RawPcapReader

    return [frame for frame, _ in RawPcapReader(io.BytesIO(content))] if content else []


def reject_everything(sock: Socket) -> None:
    """Attach a socket filter that drops each packet."""
    program = Struct("HP", 1, Pointer(_BPF_RETURN_ZERO))
    option = (socket.SOL_SOCKET, _SO_ATTACH_FILTER, program, program.size)
    sock.process.call("setsockopt", sock.fd, *option)


def remove_filter(sock: Socket) -> None:
    sock.set_option(socket.SOL_SOCKET, _SO_DETACH_FILTER, 0)


def packet_socket(
    guest: Guest, device: Device, protocol: int = ETH_P_ALL, *, reject_all: bool = False
) -> Socket:
    """A packet socket that is bound to one device. Its queue fills until the test reads it."""
    guest.require("PACKET")
    index = 0 if device.name == ANY_DEVICE else device.index
    sock = device.namespace.socket(socket.AF_PACKET, socket.SOCK_RAW)
    if reject_all:
        reject_everything(sock)
    address = struct.pack("HHi12x", socket.AF_PACKET, socket.htons(protocol), index)
    sock.queue_bind(address).result()
    return sock


class Tap:
    """A packet socket that is read only on demand, from its queue or from a mapped ring."""

    def __init__(
        self, guest: Guest, device: Device, protocol: int = ETH_P_ALL, *, ring: bool = False
    ) -> None:
        self.socket = packet_socket(guest, device, protocol)
        self._agent = guest.agent
        self._ring = self._map_ring() if ring else None
        self._frames: list[bytes] = []

    def ignore_outgoing(self) -> None:
        self.socket.set_option(_SOL_PACKET, _PACKET_IGNORE_OUTGOING, 1)

    def frames(self) -> list[bytes]:
        """All that was captured so far."""
        if self._ring is not None:
            return list(_ring_frames(self._agent.peek(self._ring, _RING_SIZE)))
        while True:
            reads = [self.socket.queue_receive() for _ in range(8)]
            messages = [read.get() for read in reads]
            self._frames += (message.data for message in messages if message)
            if messages[-1] is None:
                return list(self._frames)

    def payload(self, source_port: int) -> bytes:
        return captured_payload(self.frames(), source_port)

    def close(self) -> None:
        if self._ring is not None:
            self._agent.post("munmap", self._ring, _RING_SIZE)
            self._ring = None
        self.socket.close()
        self._agent.sync()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _map_ring(self) -> int:
        request = struct.pack("4I", _RING_SIZE, 1, _SLOT_SIZE, _RING_SIZE // _SLOT_SIZE)
        self.socket.queue_option(_SOL_PACKET, _PACKET_RX_RING, request)
        fd = self.socket.fd
        return self._agent.call("mmap", 0, _RING_SIZE, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)


def captured_payload(frames: Iterable[bytes], source_port: int) -> bytes:
    """What the TCP or UDP packets from a port carry, in the order of the capture."""
    layers = (layer for frame in frames for layer in load_scapy()(frame).iterpayloads())
    transport = (layer for layer in layers if layer.name in ("TCP", "UDP"))
    return b"".join(payload_of(layer) for layer in transport if layer.sport == source_port)


def _ring_frames(ring: bytes) -> Iterator[bytes]:
    for slot in range(0, len(ring), _SLOT_SIZE):
        status, _, size, start = _SLOT_HEADER.unpack_from(ring, slot)
        if status & _TP_STATUS_USER:
            yield ring[slot + start :][:size]
