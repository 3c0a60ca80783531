"""Buffers in the guest, and the check that the kernel lets go of their pages."""

import itertools
import mmap
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from zcbed.errors import Leak
from zcbed.guest.checks import Checks
from zcbed.guest.guest import Guest
from zcbed.guest.process import Process

POISON = 0xDB
"""Fills a buffer once the kernel has reported it free. Generated data never contains it."""

_LEAKED = "the kernel leaks references to {} of the sent pages"
_MAP_FIXED = 0x10
_COMPARED_SIZE = 16 << 10
_REGION = 0x10_0000_0000
_WITHOUT_POISON = bytes.maketrans(bytes([POISON]), b"\0")


def pattern(size: int, seed: int) -> bytes:
    """Data in which a byte that is out of place shows."""
    return random.Random(seed).randbytes(size).translate(_WITHOUT_POISON)


@dataclass
class Mapping:
    """Private anonymous memory, followed by an unmapped page."""

    process: Process
    address: int
    content: bytearray
    """What the test last wrote, which poison may cover in the guest."""
    poisoned: bool = False
    mapped: bool = True
    writable: bool = True
    spliced: bool = False
    """No completion ends such a loan, so it is compared before each write and after the test."""

    @property
    def accessible(self) -> bool:
        return self.mapped and self.writable and getattr(self.process, "alive", True)


class Buffer:
    """A range of a mapping. Slicing gives a part of it."""

    def __init__(self, mapping: Mapping, start: int, size: int, memory: "Memory") -> None:
        self.mapping = mapping
        self.address = mapping.address + start
        self._start = start
        self._size = size
        self._memory = memory

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> "Buffer":
        start, stop, _ = part.indices(self._size)
        return Buffer(self.mapping, self._start + start, max(stop - start, 0), self._memory)

    @property
    def data(self) -> bytes:
        """What the test last wrote."""
        return bytes(self.mapping.content[self._start : self._start + self._size])

    def write(self, data: bytes, offset: int = 0) -> None:
        if not 0 <= offset <= self._size - len(data):
            raise ValueError("the write does not fit into the buffer")
        if self.mapping.spliced and not self.mapping.poisoned:
            self.check_untouched()
        start = self._start + offset
        self.mapping.content[start : start + len(data)] = data
        self._memory.note_written(data)
        self.mapping.process.poke(self.address + offset, data)

    def fill(self, byte: bytes) -> None:
        self.rewrite((byte * self._size)[: self._size])

    def rewrite(self, data: bytes | None = None) -> bytes:
        """Overwrite the buffer, by default with new generated data, and return that."""
        data = self._memory.generate(self._size) if data is None else data
        self.write(data)
        self.mapping.process.sync()
        self._memory.rewritten = True
        self._memory.guest.timeline.append(f"rewrite {len(data)} bytes")
        return data

    def overrun(self, extra: int) -> "Buffer":
        """This buffer and `extra` more bytes, which fault if it ends with its mapping."""
        return Buffer(self.mapping, self._start, self._size + extra, self._memory)

    def overlaps(self, other: "Buffer") -> bool:
        end, other_end = self.address + self._size, other.address + len(other)
        return self.mapping is other.mapping and self.address < other_end and other.address < end

    def protect(self, protection: int) -> None:
        """Take write access, or all access, from the whole mapping."""
        mapping = self.mapping
        mapping.writable = False
        mapping.process.post("mprotect", mapping.address, len(mapping.content), protection)

    def check_untouched(self) -> None:
        """Have the audit compare the buffer, as it is now, with what the test wrote."""
        if self.mapping.accessible and (self.mapping.spliced or self._size <= _COMPARED_SIZE):
            content = self.mapping.process.queue_peek(self.address, self._size)
            self._memory.snapshots.append((content, self.data))

    def poison(self) -> None:
        if self.mapping.accessible:
            self.mapping.poisoned = True
            self.mapping.process.post("fill", self.address, POISON, self._size)

    def restore(self) -> None:
        """Take the poison out again, for another send."""
        if self.mapping.poisoned and self.mapping.mapped:
            self.mapping.process.poke(self.address, self.data)

    def unmap(self) -> None:
        """Unmap the whole mapping."""
        self.mapping.mapped = False
        self.mapping.process.call("munmap", self.mapping.address, len(self.mapping.content))


class Memory:
    """The buffers of one test."""

    def __init__(self, guest: Guest, region: int = _REGION) -> None:
        self.guest = guest
        self.rewritten = False
        self.poison_is_unique = True
        self.snapshots: list[tuple[Callable[[], bytes], bytes]] = []
        self.lost_sends: list[Sequence[Buffer]] = []
        """The buffers of each send that never completed, and may so still be pinned."""
        self._mappings: list[Mapping] = []
        self._region = self._next_address = region
        self._seeds = itertools.count()

    def generate(self, size: int) -> bytes:
        return pattern(size, next(self._seeds))

    def note_written(self, data: bytes) -> None:
        self.poison_is_unique &= bytes([POISON]) * 4 not in data

    def buffer(
        self, content: bytes | int, offset: int = 0, process: Process | None = None
    ) -> Buffer:
        """Map `content`, or so many generated bytes, at `offset` from the start of a page."""
        data = self.generate(content) if isinstance(content, int) else content
        buffer = self.map(offset + len(data), process=process)[offset : offset + len(data)]
        buffer.write(data)
        return buffer

    def scattered(self, count: int, size: int) -> list[Buffer]:
        """Buffers that each lie inside a page of their own, and so take a fragment each."""
        page = self.guest.page_size
        pages = self.map(count * page)
        buffers = [pages[index * page + 1 :][:size] for index in range(count)]
        for buffer in buffers:
            buffer.write(self.generate(size))
        return buffers

    def map(
        self,
        size: int,
        *,
        flags: int = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS,
        fd: int = -1,
        alignment: int = 0,
        process: Process | None = None,
    ) -> Buffer:
        """Map whole pages, untouched."""
        page, process = self.guest.page_size, process or self.guest.agent
        size = max(size + -size % page, page)
        address = self._next_address + -self._next_address % (alignment or page)
        self._next_address = address + size + page
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        process.post("mmap", address, size, protection, flags | _MAP_FIXED, fd, 0)
        self._mappings.append(Mapping(process, address, bytearray(size)))
        return Buffer(self._mappings[-1], 0, size, self)

    def release(self, check: Checks | None) -> None:
        """Unmap everything. With `check`, see that the kernel has let go of the pages."""
        agent, patience = self.guest.agent, self.guest.patience
        mappings = [m for m in self._mappings if m.mapped and m.process is agent]
        self._mappings = []
        region = self._region, self._next_address - self._region
        for mapping in mappings:
            if check and mapping.spliced and not mapping.poisoned:
                Buffer(mapping, 0, len(mapping.content), self).check_untouched()
        if check and any(content() != written for content, written in self.snapshots):
            check.breach("the kernel wrote into a buffer that it was only to send")
        if mappings and check and self.guest.has("PROC_PAGE_MONITOR"):
            files = agent.open("/proc/self/pagemap"), agent.open("/proc/kpageflags")
            # The agent sleeps a millisecond at a time, which often takes longer.
            naps = int(patience.allowance(_LEAKED.format(0)) * 250)
            unmapping = agent.submit("unmap", *region, naps, *files)
            for file in files:
                agent.post("close", file)
            if unmapping.outcome() == "EUCLEAN":
                check.breach("the kernel freed a sent page that is still mapped")
            elif (alive := unmapping.result()) > self._pages_of_lost_sends():
                raise Leak(patience.expired(_LEAKED.format(alive)))
        elif mappings:
            agent.post("munmap", *region)

    def _pages_of_lost_sends(self) -> int:
        page = self.guest.page_size
        spans = (
            range(buffer.address // page, -(-(buffer.address + len(buffer)) // page))
            for buffer in itertools.chain(*self.lost_sends)
        )
        return len(set[int]().union(*spans))
