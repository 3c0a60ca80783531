"""AF_XDP transmit: frames leave from a UMEM, and their addresses return in a completion ring."""

import contextlib
import errno
import socket
import struct
from collections.abc import Sequence

from zcbed.errors import KernelFailure, MissingFeature
from zcbed.guest.checks import Checks
from zcbed.guest.sockets import Socket
from zcbed.interfaces.frames import HEADER_SIZE, Frames
from zcbed.interfaces.xdp_ledger import CHUNK_SIZE, XdpDescriptor, XdpLedger
from zcbed.interfaces.xdp_rings import SOL_XDP, CompletionRing, TransmitRing
from zcbed.zerocopy.memory import Buffer
from zcbed.zerocopy.trial import Trial

_AF_XDP = 44
_UMEM_REG, _FILL_RING, _STATISTICS, _OPTIONS = 4, 5, 7, 8
_SHARED_UMEM, _COPY, _ZEROCOPY, _NEED_WAKEUP, _USE_SG = 0x1, 0x2, 0x4, 0x8, 0x10
_PKT_CONTD = 0x1


class Packet(list[XdpDescriptor]):
    """The descriptors of one frame."""

    def __init__(self, descriptors: Sequence[XdpDescriptor], header: bytes) -> None:
        super().__init__(descriptors)
        self.data = header + b"".join(descriptor.payload.data for descriptor in self)

    @property
    def addresses(self) -> list[int]:
        return [descriptor.address for descriptor in self]

    def change(self, index: int = 0, **fields: int) -> "Packet":
        """Overrule the `address`, `size` or `options` of a descriptor."""
        self[index] = self[index]._replace(**fields)  # type: ignore[arg-type]
        return self

    def rewrite(self) -> None:
        self.data = self.data[:HEADER_SIZE] + b"".join(part.payload.rewrite() for part in self)


class XdpSocket:
    """A socket on the first queue of the path's sending device.

    It is bound in zerocopy mode if the NIC has `iommu_platform`, which virtio-net needs for that.
    """

    CHUNK_SIZE = CHUNK_SIZE

    def __init__(
        self,
        trial: Trial,
        *,
        entries: int = 64,
        completions: int | None = None,
        multi_buffer: bool = False,
        unaligned: bool = False,
    ) -> None:
        self._trial = trial
        self._guest = guest = trial.guest
        guest.require("XDP_SOCKETS")
        nic = trial.path.topology.file.nic
        self.zerocopy = bool(nic and nic.options.get("iommu_platform"))
        self.ledger = XdpLedger(returns_refused=guest.kernel.version >= (7, 3))
        self.umem = trial.memory.map(max(entries, 64) * CHUNK_SIZE)
        self._frames = Frames(trial)
        self._entries = entries
        self._rings: dict[Socket, TransmitRing] = {}
        self._written: dict[int, Buffer] = {}
        """The payload in each chunk that is in use."""
        self.socket = self._open()
        self._completions = CompletionRing(self.socket, completions or entries)
        trial.audited(self)

        # Later kernels read more fields, and tell by the size which there are.
        registration = (self.umem.address, len(self.umem), CHUNK_SIZE, 0, unaligned)
        self.socket.queue_option(SOL_XDP, _UMEM_REG, struct.pack("QQIII4x", *registration))
        self.socket.queue_option(SOL_XDP, _FILL_RING, 1)
        self._bind_own(multi_buffer)

    def sibling(self) -> Socket:
        """Another socket with its own TX ring, which shares the UMEM and the completion ring."""
        sock = self._open()
        sock.queue_bind(self._address(_SHARED_UMEM, int(self.socket.fd))).result()
        return sock

    def packet(self, *sizes: int, offset: int = 0, at: int | None = None) -> Packet:
        """Write a frame in pieces, each `offset` into the lowest free chunk, or whole `at`."""
        frame, start, descriptors = self._frames.generate(sum(sizes) - HEADER_SIZE), 0, []
        for size in sizes:
            address = self._free_chunk() + offset if at is None else at
            piece = self.umem[address : address + size]
            piece.write(frame[start : start + size])
            payload, start = piece[max(HEADER_SIZE - start, 0) :], start + size
            self._written[address // CHUNK_SIZE] = payload
            options = _PKT_CONTD if start < len(frame) else 0
            descriptors.append(XdpDescriptor(address, size, options, payload))
        return Packet(descriptors, frame[:HEADER_SIZE])

    def post(self, *packets: Packet, refused: bool = False, via: Socket | None = None) -> None:
        """Put packets into the TX ring. With `refused`, they are not fit to leave."""
        for packet in packets:
            self.ledger.issue(packet, refused=refused)
            self._rings[via or self.socket].push(packet)
            self._guest.timeline.append(f"post {' '.join(map(hex, packet.addresses))}")

    def kick(self) -> str:
        """Make one sendto on each socket. Return "ok", or the name of the first errno."""
        arguments = (None, 0, socket.MSG_DONTWAIT, None, 0)
        calls = [self._guest.agent.submit("sendto", sock.fd, *arguments) for sock in self._rings]
        return next((call.outcome() for call in calls if call.status() < 0), "ok")

    def flush(self) -> None:
        """Kick until the kernel has taken every descriptor."""

        def taken() -> bool:
            if (outcome := self.kick()) not in ("ok", "EAGAIN"):
                raise KernelFailure(f"sendto failed with {outcome}")
            return not self.untaken()

        self._guest.patience.until(taken, "descriptors stay in the TX ring")

    def send(self, *sizes: int, offset: int = 0) -> Packet:
        packet = self.packet(*sizes, offset=offset)
        self.post(packet)
        self.flush()
        return packet

    def untaken(self) -> int:
        return sum(ring.untaken() for ring in self._rings.values())

    def read_completions(self) -> list[int]:
        """Empty the completion ring, without waiting."""
        addresses = self._completions.take()
        for address in addresses:
            self._guest.timeline.append(f"completion {address:#x}")
            with self._trial.check:
                freed = self.ledger.read(address)
                self._written = {n: at for n, at in self._written.items() if at is not freed}
        return addresses

    def completed_so_far(self) -> list[int]:
        """The unread completions, once all that is not held has had its effect."""
        self._trial.path.barrier()
        return self.read_completions()

    def completions(self) -> list[int]:
        """Send what is posted, wait for all valid packets, and return the addresses read."""
        found: list[int] = []

        def all_in() -> bool:
            if untaken := self.untaken():
                self.kick()
            self._trial.path.nudge()
            found.extend(self.read_completions())
            return not (untaken or self.ledger.owed())

        def failure() -> str:
            return f"{len(self.ledger.owed())} descriptors are never completed"

        try:
            self._guest.patience.until(all_in, failure)
        finally:
            self.ledger.written_off.update(self.ledger.owed())
        return found

    def device_held(self) -> contextlib.AbstractContextManager[None]:
        """Keep frames in the NIC's ring. They pass no qdisc of the sending device."""
        return self._trial.flow("udp", "ipv4").device_held()

    def on_wire(self, count: int) -> list[bytes]:
        return self._frames.on_wire(count)

    def invalid_descriptors(self) -> int:
        return int(struct.unpack("3Q", self.socket.option_bytes(SOL_XDP, _STATISTICS, 24))[2])

    def close(self) -> None:
        """Close every socket. What they were still owed is nobody's to read."""
        if not self.socket.closed:
            self._completions.unmap()
            for sock, ring in self._rings.items():
                ring.unmap()
                sock.close()

    dispose = close

    def audit(self, check: Checks) -> None:
        if self.socket.closed:
            return
        if not self.ledger.written_off:
            with check:
                self.completions()
                self.ledger.check_refused()
        if self.ledger.written_off & set(self.ledger.pending):
            # The lost frame may keep the socket, its UMEM and its queue for good.
            self._trial.undone = False
            self._trial.memory.lost_sends.append([self.umem])

    def _open(self) -> Socket:
        sock = self._trial.path.sender.socket(_AF_XDP, socket.SOCK_RAW)
        self._rings[sock] = TransmitRing(sock, self._entries)
        return sock

    def _address(self, flags: int, shared: int = 0) -> bytes:
        return struct.pack("HHIII", _AF_XDP, flags, self._trial.path.device.index, 0, shared)

    def _bind_own(self, multi_buffer: bool) -> None:
        # Without NEED_WAKEUP, virtio-net would poll the empty fill ring without a pause.
        flags = _NEED_WAKEUP | (_ZEROCOPY if self.zerocopy else _COPY)
        address = self._address(flags | (_USE_SG if multi_buffer else 0))
        bind = self._guest.agent.submit("bind", self.socket.fd, address, len(address))
        # An older kernel may have a backport, and a newer one has no excuse.
        version = self._guest.kernel.version
        if multi_buffer and version < (6, 6) and bind.status() == -errno.EINVAL:
            raise MissingFeature("the kernel lacks multi-buffer AF_XDP (6.6)")
        if self.zerocopy and version < (6, 13) and bind.status() == -errno.EOPNOTSUPP:
            raise MissingFeature("virtio-net lacks zerocopy AF_XDP transmit (6.13)")
        if self.zerocopy and multi_buffer and bind.status() == -errno.EOPNOTSUPP:
            raise MissingFeature("virtio-net lacks multi-buffer AF_XDP in zerocopy mode")
        bind.result()
        if self.socket.option(SOL_XDP, _OPTIONS) != self.zerocopy:
            raise KernelFailure("the socket is not bound in the mode that it asked for")

    def _free_chunk(self) -> int:
        return min(set(range(len(self.umem) // CHUNK_SIZE)) - set(self._written)) * CHUNK_SIZE
