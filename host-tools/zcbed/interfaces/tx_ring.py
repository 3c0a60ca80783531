"""PACKET_TX_RING: frames leave from shared slots, and a slot's status is its completion."""

import mmap
import socket
import struct
from typing import NamedTuple

from zcbed.guest.arguments import Argument
from zcbed.guest.checks import Checks
from zcbed.guest.process import Call
from zcbed.interfaces.frames import ETHERTYPE, Frames
from zcbed.net.hold import Lane
from zcbed.zerocopy.trial import Trial

_SOL_PACKET, _PACKET_VERSION, _PACKET_TX_RING, _PACKET_LOSS = 263, 10, 13, 14
_STATUSES = {0: "available", 1: "requested", 2: "sending", 4: "wrong format"}
_REQUEST = struct.Struct("4I12x")


class _SlotLayout(NamedTuple):
    status: int
    length: int
    data: int


_LAYOUTS = {1: _SlotLayout(0, 8, 32), 2: _SlotLayout(0, 4, 32), 3: _SlotLayout(20, 16, 48)}


class TxRing:
    """A ring on the path's sending device, whose inner slots cross a page boundary."""

    SLOTS = 4
    ETHERTYPE = ETHERTYPE

    def __init__(
        self, trial: Trial, version: int = 2, blocks: int = 1, lossy: bool = False
    ) -> None:
        self._layout = _LAYOUTS[version]
        self._trial = trial
        self._guest = guest = trial.guest
        guest.require("PACKET")
        path, page = trial.path, guest.page_size
        self._address = struct.pack(
            "HHi12x", socket.AF_PACKET, socket.htons(self.ETHERTYPE), path.device.index
        )
        self._frames = Frames(trial)
        self.socket = path.sender.socket(socket.AF_PACKET, socket.SOCK_RAW)
        self.socket.queue_option(_SOL_PACKET, _PACKET_VERSION, version - 1)
        self.socket.queue_option(_SOL_PACKET, _PACKET_LOSS, lossy)
        size, in_block = page - 256, self.SLOTS // blocks
        geometry = _REQUEST.pack(in_block * page, blocks, size, self.SLOTS)
        self.socket.queue_option(_SOL_PACKET, _PACKET_TX_RING, geometry)
        file = int(self.socket.fd)
        self._ring = trial.memory.map(self.SLOTS * page, flags=mmap.MAP_SHARED, fd=file)
        self._slots = [
            self._ring[block * in_block * page + place * size :]
            for block in range(blocks)
            for place in range(in_block)
        ]
        self._written_off: set[int] = set()
        trial.audited(self)

    def write(self, slot: int, size: int = 1000) -> bytes:
        """Put a new payload into a slot, whatever its status, and return the whole frame."""
        frame = self._frames.generate(size)
        self._slots[slot].write(frame, self._layout.data)
        self._guest.timeline.append(f"write slot {slot}")
        return frame

    def request(self, slot: int, size: int = 1000) -> bytes:
        """Fill a slot and mark it for sending. The kernel takes slots in turn."""
        frame = self.write(slot, size)
        self._slots[slot].write(struct.pack("I", len(frame)), self._layout.length)
        self._slots[slot].write(struct.pack("I", 1), self._layout.status)
        return frame

    def queue_flush(self, lane: Lane = Lane.FIRST) -> Call:
        self.socket.queue_option(socket.SOL_SOCKET, socket.SO_PRIORITY, lane)
        return self._guest.agent.submit("sendto", *self.flush_arguments())

    def send(self, slot: int, lane: Lane = Lane.FIRST) -> bytes:
        frame = self.request(slot)
        self.queue_flush(lane).result()
        return frame

    def flush_arguments(self, flags: int = socket.MSG_DONTWAIT) -> tuple[Argument, ...]:
        """Those of the sendto that sends the requested slots."""
        return self.socket.fd, None, 0, flags, self._address, len(self._address)

    def statuses(self) -> list[str]:
        places = (slot.address + self._layout.status for slot in self._slots)
        reads = [self._guest.agent.queue_peek(place, 4) for place in places]
        codes = [int.from_bytes(read(), "little") for read in reads]
        return [_STATUSES.get(code, hex(code)) for code in codes]

    def status_so_far(self, slot: int) -> str:
        """A slot's status, once all that is not held has had its effect."""
        self._trial.path.barrier()
        return self.statuses()[slot]

    def wait_until_available(self, slot: int) -> None:
        self._written_off.add(slot)  # Unless it comes.
        self._guest.patience.until(
            lambda: self.statuses()[slot] == "available", f"slot {slot} is never given back"
        )
        self._written_off.remove(slot)

    def on_wire(self, count: int) -> list[bytes]:
        return self._frames.on_wire(count)

    def try_removal(self) -> str:
        """Unmap the ring and ask the socket to free it. Return "ok" or the name of the errno."""
        self._ring.unmap()
        option = (_SOL_PACKET, _PACKET_TX_RING, bytes(_REQUEST.size), _REQUEST.size)
        return self._guest.agent.submit("setsockopt", self.socket.fd, *option).outcome()

    def audit(self, check: Checks) -> None:
        if not self._ring.mapping.mapped:
            return
        for slot, status in enumerate(self.statuses()):
            if status == "sending" and slot not in self._written_off:
                with check:
                    self.wait_until_available(slot)
        if not self._written_off:
            self._guest.patience.until(
                lambda: not self.socket.memory().wmem_alloc, "send memory stays charged"
            )

    def close(self) -> None:
        if self._ring.mapping.mapped:
            self._ring.unmap()
        self.socket.close()

    dispose = close
