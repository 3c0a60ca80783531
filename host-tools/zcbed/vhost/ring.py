"""Drives a transmit queue as a virtio-net driver would, and checks all that vhost does to it."""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from zcbed.errors import KernelFailure
from zcbed.guest.checks import Checks
from zcbed.guest.process import BackgroundCall
from zcbed.vhost import device as vhost
from zcbed.vhost import vring
from zcbed.vhost.backends import Backend
from zcbed.vhost.device import VhostDevice, for_queue
from zcbed.vhost.frames import Flaw, Frame
from zcbed.vhost.ledger import Ledger, Sent, listing
from zcbed.vhost.network import Network
from zcbed.vhost.vring import Segment, Vring
from zcbed.zerocopy.memory import Buffer, Memory

_GUEST_PHYSICAL, _GUEST_MEMORY = 1 << 20, 1 << 30
_GAP = 16
# After this many packets or bytes the worker goes to the back of its own queue.
_PACKET_WEIGHT, _BYTE_WEIGHT = 256, 0x80000


@dataclass(frozen=True)
class RingOptions:
    size: int = 256
    first_index: int = 0
    event_index: bool = False
    legacy: bool = False
    """Without VIRTIO_F_VERSION_1, which makes the virtio header 10 bytes long."""
    busy_poll_microseconds: int = 0


@dataclass
class _Placed:
    sent: Sent
    whole: Buffer
    pieces: list[Buffer]
    """The virtio header and the frame, a piece for each descriptor."""


class Ring:
    def __init__(
        self,
        device: VhostDevice,
        backend: Backend,
        options: RingOptions,
        memory: Memory,
        network: Network,
        ledger: Ledger,
    ) -> None:
        self.device = device
        self.backend = backend
        self.returned: list[Sent] = []
        """In the order of the used ring."""
        self.interrupted = self.failed = False
        """Whether vhost has signalled the call or the error eventfd."""
        self.abandoned = False
        """Whether the ring was taken from vhost, which then returns nothing more."""
        self.frame_memory: Buffer | None = None
        """Where the next frames go, if not into a new mapping of ordinary pages."""
        self._options = options
        self._memory = memory
        self._network = network
        self._ledger = ledger
        self._process = device.process
        self._vring = Vring(options.size, options.first_index)
        self._area = memory.buffer(self._vring.initial_content(), process=self._process)
        self._header_size = backend.header_size or (10 if options.legacy else 12)
        self._in_flight: dict[int, _Placed] = {}
        self._expect_interrupts = not options.event_index
        self._unannounced = False
        self._set_up()

    def send(self, *frames: Frame) -> list[Sent]:
        """Post frames, with one kick if they fit into the ring, and let vhost work on them."""
        for route in dict.fromkeys(frame.to for frame in frames):
            self._network.build(route)
        self._memory.guest.timeline.append(f"post {_describe(frames)}")
        batch = self._place([self._ledger.enter(frame) for frame in frames])
        published = self._vring.available
        for placed in batch:
            segments = self._segments(placed)
            if len(segments) > self._vring.room:
                self._publish(published)
                published = self._vring.available
                self._await_room(len(segments))
            links = {Flaw.LOOP: self._vring.next_head(), Flaw.STRAY_LINK: self._vring.size}
            flaw = placed.sent.frame.flaw
            self._in_flight[self._vring.add(segments, links.get(flaw) if flaw else None)] = placed
        self._publish(published)
        self.outstanding()
        return [placed.sent for placed in batch]

    def kick(self) -> None:
        self._memory.guest.timeline.append("kick")
        self.device.queue_kick()

    def outstanding(self) -> list[Sent]:
        """The frames that vhost still has once its worker is idle. This wakes nobody."""
        settled = self.device.open and not self.abandoned and not self.device.locked
        if settled:
            size = sum(len(placed.whole) for placed in self._in_flight.values())
            # One round for the kick, and one for the completions that it leads to.
            for _ in range(2 + len(self._in_flight) // _PACKET_WEIGHT + size // _BYTE_WEIGHT):
                self.device.queue_flush()
        self._collect(settled)
        return [placed.sent for placed in self._in_flight.values()]

    def wait_for(self, frames: Sequence[Sent]) -> None:
        """Wait, without a kick, until these frames are returned."""

        def missing() -> list[Sent]:
            return [sent for sent in frames if not sent.returned]

        if missing():
            self._process.patience.until(
                lambda: not set(frames).intersection(self.outstanding()),
                lambda: f"vhost never returned {listing(missing())}",
            )

    def drain(self) -> None:
        self.wait_for([sent for sent in self.outstanding() if not sent.frame.stops_ring])

    def rewrite(self) -> None:
        """Change the frames that vhost still has. Those that it returned are poisoned already."""
        frames = self.outstanding()
        self._memory.guest.timeline.append(f"rewrite {listing(frames) or 'nothing'}")
        for placed in self._in_flight.values():
            placed.sent.rewritten = True
            data = self._header(placed.sent.frame) + placed.sent.new_data
            for piece in placed.pieces:
                piece.write(data[: len(piece)])
                data = data[len(piece) :]
        self._process.sync()

    def suppress_interrupts(self) -> None:
        self._expect_interrupts = False
        self._area.write(struct.pack("<H", vring.NO_INTERRUPT), self._vring.available_offset)

    def interrupt_after(self, count: int) -> None:
        """With the event index, ask for one interrupt once so many more frames are returned."""
        event = (self._vring.used + count - 1) % 2**16
        self._area.write(struct.pack("<H", event), self._vring.used_event_offset)
        self.interrupted = False

    def set_backend(self, backend: Backend | None) -> BackgroundCall:
        self._memory.guest.timeline.append("swap the backend" if backend else "remove the backend")
        self.backend = backend or self.backend
        return self.device.start(vhost.SET_BACKEND, for_queue(backend.fd if backend else -1))

    def set_memory_table(self) -> BackgroundCall:
        self._memory.guest.timeline.append("set the memory table")
        return self.device.start(vhost.SET_MEM_TABLE, self._memory_table())

    def reset_owner(self) -> BackgroundCall:
        self._abandon("reset the owner")
        return self.device.start(vhost.RESET_OWNER)

    def close(self) -> BackgroundCall:
        self._abandon("close /dev/vhost-net")
        return self.device.close()

    def poison_all(self) -> None:
        """Reuse every buffer, as an owner may once the device has let go of the ring."""
        for placed in self._in_flight.values():
            placed.whole.poison()

    def audit(self, check: Checks) -> None:
        if self.abandoned or not self.device.open:
            return
        self.drain()
        flawed = [sent for sent in self.outstanding() if sent.frame.stops_ring]
        if self.failed and not flawed:
            raise KernelFailure("vhost signalled an error on a sound ring")

    def _abandon(self, how: str) -> None:
        self._memory.guest.timeline.append(how)
        self.abandoned = True

    def _set_up(self) -> None:
        device, options, start = self.device, self._options, self._area.address
        features = vhost.F_INDIRECT_DESC | vhost.F_EVENT_IDX * options.event_index
        features |= vhost.F_VERSION_1 * (not options.legacy)
        features |= vhost.F_VIRTIO_NET_HDR * (not self.backend.header_size)
        rings = (start, start + self._vring.used_offset, start + self._vring.available_offset)
        device.control(vhost.SET_OWNER)
        device.control(vhost.SET_FEATURES, struct.pack("Q", features))
        device.control(vhost.SET_MEM_TABLE, self._memory_table())
        device.control(vhost.SET_VRING_ADDR, struct.pack("II4Q", vhost.TX_QUEUE, 0, *rings, 0))
        for request, value in (
            (vhost.SET_VRING_NUM, options.size),
            (vhost.SET_VRING_BASE, options.first_index),
            (vhost.SET_VRING_KICK, device.kick),
            (vhost.SET_VRING_CALL, device.call),
            (vhost.SET_VRING_ERR, device.error),
            (vhost.SET_VRING_BUSYLOOP_TIMEOUT, options.busy_poll_microseconds),
            (vhost.SET_BACKEND, self.backend.fd),
        ):
            device.control(request, for_queue(value))
        # The worker starts on its own, and must not meet a batch that is half posted.
        device.queue_flush()

    def _memory_table(self) -> bytes:
        """One region that begins with the ring. Later mappings have higher addresses."""
        return struct.pack("II4Q", 1, 0, _GUEST_PHYSICAL, _GUEST_MEMORY, self._area.address, 0)

    def _header(self, frame: Frame) -> bytes:
        return frame.header.pack(self._header_size)

    def _place(self, batch: list[Sent]) -> list[_Placed]:
        """Write frames to one mapping, with gaps so that no two pieces can be merged."""
        content, spans = bytearray(), []
        for sent in batch:
            frame, skip = sent.frame, self._header_size
            if frame.aligned_at is not None:
                content += bytes(-(len(content) + skip + frame.aligned_at) % self._page_size)
            data, bounds = self._header(frame) + sent.data, []
            cuts = (0, *(skip + cut for cut in frame.cuts), len(data))
            for start, end in itertools.pairwise(cuts):
                bounds.append(slice(len(content), len(content) + end - start))
                content += data[start:end] + bytes(_GAP)
            content += bytes(vring.DESCRIPTOR.size * (len(bounds) + 1) * frame.indirect)
            spans.append((slice(bounds[0].start, len(content)), bounds))
        if buffer := self.frame_memory:
            buffer.write(bytes(content))
            self.frame_memory = buffer[len(content) + -len(content) % self._page_size :]
        else:
            buffer = self._memory.buffer(bytes(content), process=self._process)
        return [
            _Placed(sent, buffer[whole], [buffer[bound] for bound in bounds])
            for sent, (whole, bounds) in zip(batch, spans, strict=True)
        ]

    @property
    def _page_size(self) -> int:
        return self._memory.guest.page_size

    def _segments(self, placed: _Placed) -> list[Segment]:
        frame, mapping = placed.sent.frame, placed.whole.mapping
        shift = _GUEST_PHYSICAL - self._area.address
        segments = [Segment(piece.address + shift, len(piece)) for piece in placed.pieces]
        match frame.flaw:
            case Flaw.UNMAPPED:
                segments.append(Segment(mapping.address + len(mapping.content) + shift, 100))
            case Flaw.OUTSIDE:
                segments.append(Segment(_GUEST_PHYSICAL + _GUEST_MEMORY - 99, 100))
            case Flaw.WRITABLE:
                segments.append(segments[0]._replace(flags=vring.WRITE))
            case Flaw.EMPTY:
                segments = [segments[0]._replace(size=0)]
        if not frame.indirect:
            return segments
        table = vring.indirect_table(segments)
        place = placed.whole[-len(table) :]
        place.write(table)
        return [Segment(place.address + shift, len(table), vring.INDIRECT)]

    def _publish(self, old: int) -> None:
        """Kick only if vhost asks for it, so that a lost request stalls the ring."""
        ring, area = self._vring, self._area
        area.write(bytes(ring.table))
        area.write(bytes(ring.heads), ring.available_offset + 4)
        area.write(struct.pack("<H", ring.available), ring.available_offset + 2)
        used = area.address + ring.used_offset
        if self._options.event_index:
            event = int.from_bytes(self._process.peek(used + ring.used_size - 2, 2), "little")
            wanted = vring.needs_event(event, ring.available, old)
        else:
            wanted = not self._process.peek(used, 1)[0] & vring.NO_NOTIFY
        if wanted:
            self.device.queue_kick()

    def _await_room(self, descriptors: int) -> None:
        self._process.patience.until(
            lambda: not self.outstanding() or self._vring.room >= descriptors, "the ring stays full"
        )

    def _collect(self, settled: bool) -> None:
        device, ring = self.device, self._vring
        events = [device.queue_read(e) for e in (device.call, device.error)] if settled else []
        heads = ring.take_used(
            self._process.peek(self._area.address + ring.used_offset, ring.used_size)
        )
        returned = [self._in_flight.pop(head) for head in heads]
        for placed in returned:
            if placed.sent.frame.stops_ring:
                raise KernelFailure(f"vhost accepted the malformed chain of {placed.sent}")
            placed.sent.returned = True
            placed.whole.poison()
            self.returned.append(placed.sent)
        if returned:
            self._memory.guest.timeline.append(f"returned: {listing([p.sent for p in returned])}")
        if settled:
            interrupted, failed = (event.status() > 0 for event in events)
            self.interrupted |= interrupted
            self.failed |= failed
            self._check_interrupt(bool(returned), interrupted)

    def _check_interrupt(self, returned: bool, interrupted: bool) -> None:
        """A completion can slip in between two reads, so the interrupt may come one look late."""
        if self._unannounced and not interrupted and self._expect_interrupts:
            raise KernelFailure("vhost returned descriptors without an interrupt")
        self._unannounced = returned and not interrupted


def _describe(frames: Sequence[Frame]) -> str:
    runs = itertools.groupby(frames, key=lambda frame: (frame.size, frame.to))
    words = [f"{len(list(run))} x {size} bytes to {to}" for (size, to), run in runs]
    return ", ".join(words[:6]) + ", ..." * (len(words) > 6)
