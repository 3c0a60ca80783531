"""The frames between the guest's NICs, seen from the host, where looking disturbs nothing."""

import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from zcbed.guest.patience import Patience
from zcbed.machine.fabric import Fabric


class Frame(NamedTuple):
    time: float
    data: bytes


def load_scapy() -> Any:
    """Return `Ether`, knowing the layers that paths use. The import is slow, so it is late."""
    from scapy.config import conf

    conf.route_autoload = conf.route6_autoload = False
    import scapy.layers.inet6
    import scapy.layers.ipsec
    import scapy.layers.vxlan

    return scapy.layers.l2.Ether


def write_pcap(path: Path, frames: list[Frame]) -> None:
    from scapy.utils import RawPcapWriter

    with RawPcapWriter(str(path), linktype=1) as writer:
        writer.write_header(None)
        for when, data in frames:
            writer.write_packet(data, sec=int(when), usec=int(when % 1 * 1e6))


class Wire:
    def __init__(self, fabric: Fabric, patience: Patience) -> None:
        self._fabric = fabric
        self._patience = patience
        self._frames: list[Frame] = []
        self._packets: list[Any] = []
        self._arrival = threading.Condition()
        self._stop = os.eventfd(0)
        self._reader = threading.Thread(target=self._keep_reading, daemon=True)
        self._reader.start()

    def frames(self) -> list[Frame]:
        """Every frame of the current test so far, in both directions."""
        with self._arrival:
            self._collect()
            return list(self._frames)

    def packets(self) -> list[Any]:
        """The same as scapy packets."""
        ether = load_scapy()
        self._packets += [ether(frame.data) for frame in self.frames()[len(self._packets) :]]
        return list(self._packets)

    def segments(self, protocol: str, source_port: int) -> Iterator[Any]:
        """The TCP or UDP layer of each packet from a port, from inside a tunnel too."""
        packets = self.packets()
        from scapy.layers.inet import defragment

        fragmented = any("IP" in packet and packet["IP"].frag for packet in packets)
        for packet in defragment(packets) if fragmented else packets:
            for layer in packet.iterpayloads():
                if layer.name == protocol.upper() and layer.sport == source_port:
                    yield layer

    def wait(self, condition: Callable[[], object], failure: str) -> None:
        """Wait until frames have arrived that make `condition` true."""
        deadline = time.monotonic() + self._patience.allowance(failure)
        while True:
            seen = len(self.frames())
            if condition():
                return
            with self._arrival:
                left = deadline - time.monotonic()
                if len(self._frames) == seen and not self._arrival.wait(left):
                    raise self._patience.expired(failure)

    def inject(self, frame: bytes) -> None:
        self._fabric.inject(frame)

    def clear(self) -> None:
        with self._arrival:
            self._collect()
            self._frames, self._packets = [], []

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._reader.join()
        os.close(self._stop)

    def _collect(self) -> None:
        if frames := self._fabric.read_frames():
            now = time.time()
            self._frames += (Frame(now, frame) for frame in frames)
            self._arrival.notify_all()

    def _keep_reading(self) -> None:
        """A hub stops when one of its ports is full."""
        while self._stop not in select.select([self._fabric.monitor, self._stop], [], [])[0]:
            with self._arrival:
                self._collect()


def payload_of(segment: Any) -> bytes:
    """A TCP or UDP layer's data, without the padding of a short frame."""
    data = bytes(segment.payload)
    padding = segment.getlayer("Padding")
    return data[: len(data) - len(padding)] if padding else data
