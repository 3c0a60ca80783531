"""Ethernet frames that a test writes whole, and finds again on the wire."""

import struct

from zcbed.zerocopy.trial import Trial

ETHERTYPE = 0x88B5
"""Set aside for experiments."""
HEADER_SIZE = 14


class Frames:
    """From the path's sender to its peer."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        macs = (trial.path.peer_station.mac + trial.path.sender_station.mac).replace(":", "")
        self._header = bytes.fromhex(macs) + struct.pack("!H", ETHERTYPE)

    def generate(self, payload_size: int) -> bytes:
        return self._header + self._trial.memory.generate(payload_size)

    def on_wire(self, count: int) -> list[bytes]:
        """Wait for so many of these frames on the wire, and return all that are there."""
        wire = self._trial.path.wire
        assert wire, "the path has no NIC"

        def frames() -> list[bytes]:
            return [frame.data for frame in wire.frames() if frame.data.startswith(self._header)]

        wire.wait(lambda: len(frames()) >= count, "a frame did not reach the wire")
        return frames()
