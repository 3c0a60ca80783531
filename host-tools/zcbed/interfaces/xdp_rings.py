"""The two rings of an AF_XDP socket that transmitting needs, as libxdp would drive them."""

import mmap
import struct
from collections.abc import Sequence

from zcbed.errors import KernelFailure
from zcbed.guest.sockets import Socket
from zcbed.interfaces.xdp_ledger import XdpDescriptor

SOL_XDP = 283
_MMAP_OFFSETS = 1
_INDEX = struct.Struct("I")


class _Ring:
    _OPTION: int
    _FILE_OFFSET: int
    _PLACE: int
    """In struct xdp_mmap_offsets."""
    _ENTRY: struct.Struct

    def __init__(self, sock: Socket, entries: int) -> None:
        self._process, self._entries = sock.process, entries
        sock.queue_option(SOL_XDP, self._OPTION, entries)
        offsets = sock.option_bytes(SOL_XDP, _MMAP_OFFSETS, 128)
        places: tuple[int, ...] = struct.unpack_from("3Q", offsets, 32 * self._PLACE)
        self._producer, self._consumer, self._first = places
        self._size = self._first + entries * self._ENTRY.size
        access = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED
        self._base = sock.process.call("mmap", 0, self._size, *access, sock.fd, self._FILE_OFFSET)
        self._position = 0
        """The index that is ours to move."""

    def unmap(self) -> None:
        """A mapping keeps its socket open."""
        self._process.post("munmap", self._base, self._size)

    def _slot(self, index: int) -> int:
        return self._first + index % self._entries * self._ENTRY.size


class TransmitRing(_Ring):
    _OPTION, _FILE_OFFSET, _PLACE, _ENTRY = 3, 0x8000_0000, 1, struct.Struct("QII")
    _taken = 0

    def push(self, descriptors: Sequence[XdpDescriptor]) -> None:
        if self._position + len(descriptors) - self._taken > self._entries:
            raise ValueError("the TX ring has no room for the packet")
        for address, size, options, _ in descriptors:
            entry = self._ENTRY.pack(address, size, options)
            self._process.poke(self._base + self._slot(self._position), entry)
            self._position += 1
        self._process.poke(self._base + self._producer, _INDEX.pack(self._position))

    def untaken(self) -> int:
        index = self._process.peek(self._base + self._consumer, _INDEX.size)
        self._taken = int.from_bytes(index, "little")
        if self._taken > self._position:
            raise KernelFailure(f"{self._taken} of {self._position} descriptors were taken")
        return self._position - self._taken


class CompletionRing(_Ring):
    _OPTION, _FILE_OFFSET, _PLACE, _ENTRY = 6, 0x1_8000_0000, 3, struct.Struct("Q")

    def take(self) -> list[int]:
        # The kernel writes entries before their index, which a single read might see in between.
        index = self._process.queue_peek(self._base + self._producer, _INDEX.size)
        ring = self._process.peek(self._base, self._size)
        start, (self._position,) = self._position, _INDEX.unpack(index())
        if (count := self._position - start) not in range(self._entries + 1):
            raise KernelFailure(f"a completion ring of {self._entries} has {count} entries")
        self._process.poke(self._base + self._consumer, _INDEX.pack(self._position))
        slots = map(self._slot, range(start, self._position))
        return [self._ENTRY.unpack_from(ring, slot)[0] for slot in slots]
