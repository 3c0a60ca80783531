"""Packet captures inside the guest."""

import io
import mmap
import os
import signal
import socket
import struct
from collections.abc import Iterable
from typing import Self

from zcbed.guest.command import CommandFailed
from zcbed.guest.guest import Guest
from zcbed.guest.sockets import Socket
from zcbed.net.device import Device
from zcbed.net.wire import load_scapy, payload_of

ETH_P_ALL = 3
_SOL_PACKET, _PACKET_RX_RING = 263, 5
_RING_SIZE, _SLOT_SIZE, _TP_STATUS_USER = 128 << 10, 8 << 10, 1
_SLOT_HEADER = struct.Struct("LIIH")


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


class Tap(Socket):
    """A packet socket on one device. Its queue, or its mapped ring, fills until it is read."""

    def __init__(
        self, guest: Guest, device: Device, protocol: int = ETH_P_ALL, *, ring: bool = False
    ) -> None:
        guest.require("PACKET")
        index = 0 if device.name == "any" else device.index
        super().__init__(guest.agent, device.namespace.socket(socket.AF_PACKET, socket.SOCK_RAW).fd)
        address = struct.pack("HHi12x", socket.AF_PACKET, socket.htons(protocol), index)
        self.queue_bind(address).result()
        self._ring = self._map_ring() if ring else None
        self._frames: list[bytes] = []

    def frames(self) -> list[bytes]:
        """All that was captured so far."""
        if self._ring is None:
            self._frames += (message.data for message in iter(self.receive, None))
            return list(self._frames)
        ring, frames = self.process.peek(self._ring, _RING_SIZE), []
        for slot in range(0, _RING_SIZE, _SLOT_SIZE):
            status, _, size, start = _SLOT_HEADER.unpack_from(ring, slot)
            if status & _TP_STATUS_USER:
                frames.append(ring[slot + start :][:size])
        return frames

    def payload(self, source_port: int) -> bytes:
        return captured_payload(self.frames(), source_port)

    def close(self) -> None:
        if self._ring is not None and not self.closed:
            self.process.post("munmap", self._ring, _RING_SIZE)
        super().close()

    def _map_ring(self) -> int:
        request = struct.pack("4I", _RING_SIZE, 1, _SLOT_SIZE, _RING_SIZE // _SLOT_SIZE)
        self.queue_option(_SOL_PACKET, _PACKET_RX_RING, request)
        return self.process.call("mmap", 0, _RING_SIZE, mmap.PROT_READ, mmap.MAP_SHARED, self.fd, 0)


def captured_payload(frames: Iterable[bytes], source_port: int) -> bytes:
    """What the TCP or UDP packets from a port carry, in the order of the capture."""
    layers = (layer for frame in frames for layer in load_scapy()(frame).iterpayloads())
    transport = (layer for layer in layers if layer.name in ("TCP", "UDP"))
    return b"".join(payload_of(layer) for layer in transport if layer.sport == source_port)
