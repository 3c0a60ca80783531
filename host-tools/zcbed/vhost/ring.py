"""Drives a transmit queue as a virtio-net driver would, and checks all that vhost does to it."""

import contextlib
import itertools
import mmap
import struct
from collections.abc import Iterator, Sequence

from zcbed.guest.process import BackgroundCall
from zcbed.vhost import device as vhost
from zcbed.vhost import vring
from zcbed.vhost.backends import Backend
from zcbed.vhost.device import Ioctl, VhostDevice
from zcbed.vhost.frames import Flaw, Frame
from zcbed.vhost.ledger import Ledger, Sent, listing, write_off
from zcbed.vhost.network import Network
from zcbed.vhost.vring import Segment, Vring
from zcbed.zerocopy.memory import Buffer
from zcbed.zerocopy.trial import Trial

_GUEST_PHYSICAL, _GUEST_MEMORY = 1 << 20, 1 << 30
_GAP = 16
# After this many packets or bytes the worker goes to the back of its own queue.
_PACKET_WEIGHT, _BYTE_WEIGHT = 256, 0x80000


class Ring:
    """A `legacy` ring lacks VIRTIO_F_VERSION_1, which makes the virtio header 10 bytes long."""

    def __init__(
        self,
        trial: Trial,
        network: Network,
        ledger: Ledger,
        device: VhostDevice,
        backend: Backend,
        *,
        size: int = 256,
        first_index: int = 0,
        event_index: bool = False,
        legacy: bool = False,
        busy_poll_microseconds: int = 0,
    ) -> None:
        self.device = device
        self.returned: list[Sent] = []
        """In the order of the used ring."""
        self.interrupted = self.failed = False
        """Whether vhost has signalled the call or the error eventfd."""
        self._was_reset = False
        self.frame_memory: Buffer | None = None
        """Where the next frames go, if not into a new mapping of ordinary pages."""
        self._check = trial.check
        self._memory = trial.memory
        self._timeline = trial.guest.timeline
        self._network = network
        self._ledger = ledger
        self._process = device.process
        self._vring = Vring(size, first_index)
        self._area = self._memory.buffer(self._vring.initial_content(), process=self._process)
        self._header_size = backend.header_size or (10 if legacy else 12)
        self._in_flight: dict[int, Sent] = {}
        self._event_index = event_index
        self._expect_interrupts = not event_index
        self._unannounced = False
        # Where vhost says whether it wants a kick.
        self._kick_wish = self._area.address + self._vring.used_offset
        self._kick_wish += self._vring.used_size - 2 if event_index else 0
        self._set_up(backend, legacy, busy_poll_microseconds)

    def send(self, *frames: Frame) -> list[Sent]:
        """Post frames, with one kick if they fit into the ring, and let vhost work on them."""
        for route in dict.fromkeys(frame.to for frame in frames):
            self._network.build(route)
        self._timeline.append(f"post {_describe(frames)}")
        batch = [self._ledger.enter(frame) for frame in frames]
        self._place(batch)
        published = self._vring.available
        for sent in batch:
            segments = self._segments(sent)
            if len(segments) > self._vring.room:
                self._publish(published)
                published = self._vring.available
                self._await_room(len(segments), batch[batch.index(sent) :])
            self._in_flight[self._vring.add(segments, sent.frame.flaw)] = sent
        self._publish(published)
        self.outstanding()
        return batch

    def prepare(self, *frames: Frame) -> tuple[list[Sent], tuple[int, ...]]:
        """Write frames to the ring. Also return the arguments with which the agent posts them."""
        batch, ring, area = [self._ledger.enter(frame) for frame in frames], self._vring, self._area
        self._place(batch)
        for sent in batch:
            self._in_flight[ring.add(self._segments(sent))] = sent
        self._write_chains()
        index = area.address + ring.available_offset + 2
        return batch, (index, len(batch), self._kick_wish, self.device.kick, self._event_index)

    def kick(self) -> None:
        self._timeline.append("kick")
        self.device.queue_kick()

    def outstanding(self) -> list[Sent]:
        """The frames that vhost still has once its worker is idle. This wakes nobody."""
        settled = self.device.open and not self._was_reset and not self.device.locked
        if settled:
            size = sum(len(sent.buffer) for sent in self._in_flight.values())
            # One round for the kick, and one for the completions that it leads to.
            for _ in range(2 + len(self._in_flight) // _PACKET_WEIGHT + size // _BYTE_WEIGHT):
                self.device.queue_flush()
        self._collect(settled)
        return list(self._in_flight.values())

    def write_off(self) -> list[Sent]:
        """As `outstanding`, for a test that fails if there are any: nobody will wait for them."""
        return write_off(self.outstanding())

    def wait_for(self, frames: Sequence[Sent]) -> None:
        """Wait, without a kick, until these frames are returned."""

        def missing() -> list[Sent]:
            return [sent for sent in frames if not (sent.returned or sent.written_off)]

        try:
            self._process.patience.until(
                lambda: not (missing() and self.outstanding() and missing()),
                lambda: f"vhost never returned {listing(missing())}",
            )
        finally:
            write_off(missing())

    def drain(self) -> None:
        self.wait_for([sent for sent in self.outstanding() if not sent.frame.stops_ring])

    def rewrite(self) -> None:
        """Change the frames that vhost still has. Those that it returned are poisoned already."""
        frames = self.outstanding()
        self._timeline.append(f"rewrite {listing(frames) or 'nothing'}")
        for sent in frames:
            sent.rewritten = True
            data = sent.frame.header.pack(self._header_size) + sent.new_data
            for piece in sent.pieces:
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

    def receive(self, backend: Backend, into: Buffer) -> None:
        """Give the device's other queue a backend, and room for one frame with its header."""
        ring = Vring(1)
        area = self._memory.buffer(ring.initial_content(), process=self._process)
        address = into.address + _GUEST_PHYSICAL - self._area.address
        ring.add([Segment(address, len(into), vring.WRITE)])
        area.write(bytes(ring.table))
        area.write(struct.pack("<H", ring.available), ring.available_offset + 2)
        self._describe_queue(vhost.RX_QUEUE, ring, area)
        self.device.control(Ioctl.SET_BACKEND, int(backend.fd), vhost.RX_QUEUE)
        self.device.queue_flush()

    @contextlib.contextmanager
    def read_only(self) -> Iterator[None]:
        """Keep vhost from writing to the ring for a block, and forget the errors that it raises."""
        span = self._area.address, len(self._area)
        self._process.post("mprotect", *span, mmap.PROT_READ)
        try:
            yield
        finally:
            self.device.queue_flush()
            self._process.post("mprotect", *span, mmap.PROT_READ | mmap.PROT_WRITE)
            self.device.queue_read(self.device.error).status()

    def set_backend(self, backend: Backend | None) -> BackgroundCall:
        self._timeline.append("swap the backend" if backend else "remove the backend")
        return self.device.start(Ioctl.SET_BACKEND, int(backend.fd) if backend else -1)

    def set_memory_table(self) -> BackgroundCall:
        self._timeline.append("set the memory table")
        return self.device.start(Ioctl.SET_MEM_TABLE, self.memory_table())

    def reset_owner(self) -> BackgroundCall:
        self._timeline.append("reset the owner")
        self._was_reset = True
        return self.device.start(Ioctl.RESET_OWNER)

    def close(self) -> BackgroundCall:
        self._timeline.append("close /dev/vhost-net")
        return self.device.close()

    def poison_all(self) -> None:
        """Reuse every buffer, as an owner may once the device has let go of the ring."""
        for sent in self._in_flight.values():
            sent.buffer.poison()

    def audit(self) -> None:
        if self.device.open and not self._was_reset:
            with self._check:
                self.drain()
            if self.failed and not any(sent.frame.stops_ring for sent in self._in_flight.values()):
                self._check.breach("vhost signalled an error on a sound ring")

    def _set_up(self, backend: Backend, legacy: bool, busy_poll_microseconds: int) -> None:
        device = self.device
        features = vhost.F_INDIRECT_DESC | (vhost.F_EVENT_IDX if self._event_index else 0)
        features |= 0 if legacy else vhost.F_VERSION_1
        features |= 0 if backend.header_size else vhost.F_VIRTIO_NET_HDR
        device.control(Ioctl.SET_OWNER)
        device.control(Ioctl.SET_FEATURES, struct.pack("Q", features))
        device.control(Ioctl.SET_MEM_TABLE, self.memory_table())
        self._describe_queue(vhost.TX_QUEUE, self._vring, self._area)
        device.control(Ioctl.SET_VRING_BASE, self._vring.available)
        device.control(Ioctl.SET_VRING_KICK, device.kick)
        device.control(Ioctl.SET_VRING_CALL, device.call)
        device.control(Ioctl.SET_VRING_ERR, device.error)
        device.control(Ioctl.SET_VRING_BUSYLOOP_TIMEOUT, busy_poll_microseconds)
        device.control(Ioctl.SET_BACKEND, int(backend.fd))
        # The worker starts on its own, and must not meet a batch that is half posted.
        device.queue_flush()

    def _describe_queue(self, queue: int, ring: Vring, area: Buffer) -> None:
        parts = (area.address + offset for offset in (0, ring.used_offset, ring.available_offset))
        self.device.control(Ioctl.SET_VRING_ADDR, struct.pack("II4Q", queue, 0, *parts, 0))
        self.device.control(Ioctl.SET_VRING_NUM, ring.size, queue)

    def memory_table(self) -> bytes:
        """One region that begins with the ring. Later mappings have higher addresses."""
        return struct.pack("II4Q", 1, 0, _GUEST_PHYSICAL, _GUEST_MEMORY, self._area.address, 0)

    def _place(self, batch: list[Sent]) -> None:
        """Write frames to one mapping, with gaps so that no two pieces can be merged."""
        content, spans, page = bytearray(), [], self._memory.guest.page_size
        for sent in batch:
            frame, skip = sent.frame, self._header_size
            if frame.aligned_at is not None:
                content += bytes(-(len(content) + skip + frame.aligned_at) % page)
            data, bounds = frame.header.pack(skip) + sent.data, []
            cuts = (0, *(skip + cut for cut in frame.cuts), len(data))
            for start, end in itertools.pairwise(cuts):
                bounds.append(slice(len(content), len(content) + end - start))
                content += data[start:end] + bytes(_GAP)
            if frame.indirect:
                content += bytes(vring.DESCRIPTOR.size * (len(bounds) + 1))
            spans.append((slice(bounds[0].start, len(content)), bounds))
        if buffer := self.frame_memory:
            buffer.write(bytes(content))
            self.frame_memory = buffer[len(content) + -len(content) % page :]
        else:
            buffer = self._memory.buffer(bytes(content), process=self._process)
        for sent, (whole, bounds) in zip(batch, spans, strict=True):
            sent.buffer, sent.pieces = buffer[whole], [buffer[bound] for bound in bounds]

    def _segments(self, sent: Sent) -> list[Segment]:
        frame, mapping = sent.frame, sent.buffer.mapping
        shift = _GUEST_PHYSICAL - self._area.address
        segments = [Segment(piece.address + shift, len(piece)) for piece in sent.pieces]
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
        place = sent.buffer[-len(table) :]
        place.write(table)
        return [Segment(place.address + shift, len(table), vring.INDIRECT)]

    def _write_chains(self) -> None:
        self._area.write(bytes(self._vring.table))
        self._area.write(bytes(self._vring.heads), self._vring.available_offset + 4)

    def _publish(self, old: int) -> None:
        """Kick only if vhost asks for it, so that a lost request stalls the ring."""
        ring, area = self._vring, self._area
        self._write_chains()
        area.write(struct.pack("<H", ring.available), ring.available_offset + 2)
        wish = int.from_bytes(self._process.peek(self._kick_wish, 2), "little")
        if self._event_index:
            wanted = vring.needs_event(wish, ring.available, old)
        else:
            wanted = not wish & vring.NO_NOTIFY
        if wanted:
            self.device.queue_kick()

    def _await_room(self, descriptors: int, unposted: list[Sent]) -> None:
        patience = self._process.patience
        if not patience.reached(lambda: not self.outstanding() or self._vring.room >= descriptors):
            write_off([*self._in_flight.values(), *unposted])
            raise patience.expired("the ring stays full")

    def _collect(self, settled: bool) -> None:
        device, ring = self.device, self._vring
        events = [device.queue_read(e) for e in (device.call, device.error)] if settled else []
        used = self._process.peek(self._area.address + ring.used_offset, ring.used_size)
        returned = [self._in_flight.pop(head) for head in ring.take_used(used, self._check)]
        for sent in returned:
            if sent.frame.stops_ring:
                self._check.breach(f"vhost accepted the malformed chain of {sent}")
            sent.returned = True
            sent.buffer.poison()
        if returned:
            self.returned += returned
            self._timeline.append(f"returned: {listing(returned)}")
        if settled:
            interrupted, failed = (event.status() > 0 for event in events)
            self.interrupted |= interrupted
            self.failed |= failed
            # A completion can slip in between two reads, so the interrupt may come one look late.
            if self._unannounced and not interrupted and self._expect_interrupts:
                self._check.breach("vhost returned descriptors without an interrupt")
            self._unannounced = bool(returned) and not interrupted


def _describe(frames: Sequence[Frame]) -> str:
    runs = itertools.groupby(frames, key=lambda frame: (frame.size, frame.to))
    words = [f"{len(list(run))} x {size} bytes to {to}" for (size, to), run in runs]
    return ", ".join([*words[:6], "..."] if len(words) > 6 else words)
