"""PACKET_TX_RING: frames leave from shared slots, and a slot's status is its completion."""

import mmap
import socket
import struct

from zcbed.guest.checks import Checks
from zcbed.guest.injection import Injection
from zcbed.guest.process import BackgroundCall, Call
from zcbed.guest.sockets import Socket
from zcbed.net.hold import Lane
from zcbed.zerocopy.trial import Trial

ETHERTYPE = 0x88B5
"""Set aside for experiments."""
SLOTS = 4

_SOL_PACKET, _PACKET_VERSION, _PACKET_TX_RING = 263, 10, 13
_TPACKET_V2 = 1
_STATUSES = {0: "available", 1: "requested", 2: "sending", 4: "wrong format"}
_DATA_OFFSET, _ETHERNET_HEADER = 32, 14


class TxRing:
    """A ring on the path's sending device, whose inner slots cross a page boundary."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._guest = guest = trial.guest
        guest.require("PACKET")
        path, page = trial.path, guest.page_size
        self._address = struct.pack(
            "HHi12x", socket.AF_PACKET, socket.htons(ETHERTYPE), path.device.index
        )
        macs = (path.peer_station.mac + path.sender_station.mac).replace(":", "")
        self._header = bytes.fromhex(macs) + struct.pack("!H", ETHERTYPE)
        self.socket = path.sender.socket(socket.AF_PACKET, socket.SOCK_RAW)
        self.socket.queue_option(_SOL_PACKET, _PACKET_VERSION, _TPACKET_V2)
        self._slot_size = page - 256
        geometry = struct.pack("4I", SLOTS * page, 1, self._slot_size, SLOTS)
        self.socket.queue_option(_SOL_PACKET, _PACKET_TX_RING, geometry)
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        arguments = (None, SLOTS * page, protection, mmap.MAP_SHARED, self.socket.fd, 0)
        self._slots = guest.agent.call("mmap", *arguments)
        self._mapped = True
        trial.audited(self)

    def write(self, slot: int, size: int = 1000) -> bytes:
        """Put a new payload into a slot, whatever its status, and return the whole frame."""
        frame = self._header + self._trial.memory.generate(size)
        self._guest.agent.poke(self._slot(slot) + _DATA_OFFSET, frame)
        self._guest.timeline.append(f"write slot {slot}")
        return frame

    def request(self, slot: int, size: int = 1000) -> bytes:
        """Fill a slot and mark it for sending. The kernel takes slots in turn."""
        frame = self.write(slot, size)
        self._guest.agent.poke(self._slot(slot), struct.pack("II", 1, len(frame)))
        return frame

    def queue_flush(self, lane: Lane = Lane.FIRST) -> Call:
        self.socket.queue_option(socket.SOL_SOCKET, socket.SO_PRIORITY, lane)
        return self._guest.agent.submit("sendto", *self._send_arguments(socket.MSG_DONTWAIT))

    def send(self, slot: int, lane: Lane = Lane.FIRST) -> bytes:
        frame = self.request(slot)
        self.queue_flush(lane).result()
        return frame

    def flush_failing(self, injection: Injection, nth: int) -> tuple[Call, bool]:
        return injection.fail_nth(nth, "sendto", *self._send_arguments(socket.MSG_DONTWAIT))

    def start_blocking_flush(self) -> BackgroundCall:
        return self._guest.agent.start("sendto", *self._send_arguments(0))

    def statuses(self) -> list[str]:
        reads = [self._guest.agent.queue_peek(self._slot(slot), 4) for slot in range(SLOTS)]
        codes = [int.from_bytes(read(), "little") for read in reads]
        return [_STATUSES.get(code, hex(code)) for code in codes]

    def status_so_far(self, slot: int) -> str:
        """A slot's status, once all that is not held has had its effect."""
        self._trial.path.barrier()
        return self.statuses()[slot]

    def wait_until_available(self, slot: int) -> None:
        self._guest.patience.until(
            lambda: self.statuses()[slot] == "available", f"slot {slot} is never given back"
        )

    def on_wire(self, count: int) -> list[bytes]:
        """Wait for so many of the ring's frames on the wire, and return all that are there."""
        wire = self._trial.path.wire
        assert wire, "the path has no NIC"

        def frames() -> list[bytes]:
            return [f.data for f in wire.frames() if f.data[:_ETHERNET_HEADER] == self._header]

        wire.wait(lambda: len(frames()) >= count, "a frame did not reach the wire")
        return frames()

    def captured_by(self, capture: Socket) -> bytes:
        """The next of the ring's frames in a packet socket."""
        while not (frame := capture.next_message().data).startswith(self._header):
            pass
        return frame

    def try_removal(self) -> str:
        """Unmap the ring and ask the socket to free it. Return "ok" or the name of the errno."""
        self._unmap()
        option = (_SOL_PACKET, _PACKET_TX_RING, bytes(16), 16)
        return self._guest.agent.submit("setsockopt", self.socket.fd, *option).outcome()

    def audit(self, check: Checks) -> None:
        patience = self._guest.patience
        if self._mapped:
            patience.until(lambda: "sending" not in self.statuses(), "a slot is never given back")
            patience.until(lambda: not self.socket.memory().wmem_alloc, "send memory stays charged")

    def close(self) -> None:
        self._unmap()
        self.socket.close()

    dispose = close

    def _unmap(self) -> None:
        if self._mapped:
            self._mapped = False
            self._guest.agent.post("munmap", self._slots, SLOTS * self._guest.page_size)

    def _slot(self, slot: int) -> int:
        return self._slots + slot * self._slot_size

    def _send_arguments(self, flags: int) -> tuple[Call | bytes | int | None, ...]:
        return self.socket.fd, None, 0, flags, self._address, len(self._address)
