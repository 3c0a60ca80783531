"""What became of each frame: whether its descriptor came back, and what reached the wire."""

from dataclasses import dataclass, field

from zcbed.errors import KernelFailure
from zcbed.vhost.frames import ETHERNET_HEADER, Frame, serial_of
from zcbed.zerocopy.memory import POISON, Buffer

# Changes every byte, and never into poison.
_OTHER_BYTE = bytes(byte ^ (0x01 if byte ^ 0xFF == POISON else 0xFF) for byte in range(256))
_POISON_RUN = bytes([POISON]) * 6


@dataclass(eq=False, repr=False)
class Sent:
    frame: Frame
    serial: int
    data: bytes
    """The frame as it was posted."""
    rewritten: bool = False
    returned: bool = False
    written_off: bool = False
    """Whether a failure has told of it. Nobody waits for it then, but it may still come."""
    arrival: bytes | None = None
    buffer: Buffer = field(init=False)
    pieces: list[Buffer] = field(default_factory=list)
    """The parts of `buffer` with the virtio header and the frame, one for each descriptor."""

    @property
    def new_data(self) -> bytes:
        """The frame after a rewrite, which changes each byte behind the Ethernet header."""
        return self.data[:ETHERNET_HEADER] + self.data[ETHERNET_HEADER:].translate(_OTHER_BYTE)

    def copied_bytes(self, seen: bytes) -> int:
        """How much of a frame that a receiver saw predates the rewrite."""
        if len(seen) != len(self.data):
            raise KernelFailure(f"{self} had {len(self.data)} bytes and arrived with {len(seen)}")
        if seen == self.data:
            return len(seen)
        old = next(i for i, (a, b) in enumerate(zip(seen, self.data, strict=True)) if a != b)
        if not self.rewritten or seen[old:] != self.new_data[old:]:
            raise KernelFailure(f"{self} arrived with bytes that it never had, after byte {old}")
        return old

    def __repr__(self) -> str:
        return f"frame {self.serial}"


class Ledger:
    def __init__(self) -> None:
        self.sent: list[Sent] = []
        self.wire: list[bytes] = []
        """Everything that came out on the wire."""
        self.arrived: list[Sent] = []
        """The frames among that which must arrive intact, in the order that they did."""

    def enter(self, frame: Frame) -> Sent:
        serial = len(self.sent) + 1
        self.sent.append(Sent(frame, serial, frame.content(serial)))
        return self.sent[-1]

    def saw(self, data: bytes) -> None:
        """Account for a frame on the wire."""
        self.wire.append(data)
        serial = serial_of(data)
        sent = self.sent[serial - 1] if serial and serial <= len(self.sent) else None
        if _POISON_RUN in data:
            write_off([sent] if sent else [])
            what = sent or "a frame"
            raise KernelFailure(f"bytes written after {what} was returned reached the wire")
        if sent is None or not sent.frame.to.intact_on_wire:
            return
        if (sent.frame.lost or sent.frame.flaw) and not sent.written_off:
            raise KernelFailure(f"{sent} reached the wire, though it had to be dropped")
        if sent.arrival:
            raise KernelFailure(f"{sent} reached the wire twice")
        sent.arrival = data
        self.arrived.append(sent)
        sent.copied_bytes(data)

    def due(self) -> list[Sent]:
        """The frames that have to get to the end of their routes."""
        return [s for s in self.sent if not (s.frame.lost or s.frame.flaw or s.written_off)]

    def missing_on_wire(self) -> list[Sent]:
        named = (sent for sent in self.due() if serial_of(sent.data))
        return [sent for sent in named if sent.frame.to.intact_on_wire and not sent.arrival]


def write_off(frames: list[Sent]) -> list[Sent]:
    for sent in frames:
        sent.written_off = True
    return frames


def listing(frames: list[Sent]) -> str:
    more = f" and {len(frames) - 3} more" if len(frames) > 3 else ""
    return ", ".join(map(repr, frames[:3])) + more
