"""The driver's side of a split virtqueue, as bytes."""

import collections
import random
import struct
from collections.abc import Sequence
from typing import NamedTuple

from zcbed.guest.checks import Checks
from zcbed.vhost.frames import Flaw

DESCRIPTOR = struct.Struct("<QIHH")
NEXT, WRITE, INDIRECT = 1, 2, 4
NO_INTERRUPT = NO_NOTIFY = 1
_USED_ELEMENT = struct.Struct("<II")


class Segment(NamedTuple):
    address: int
    size: int
    flags: int = 0


def indirect_table(segments: Sequence[Segment]) -> bytes:
    return b"".join(
        DESCRIPTOR.pack(address, size, flags | NEXT if after < len(segments) else flags, after)
        for after, (address, size, flags) in enumerate(segments, 1)
    )


def needs_event(event: int, new: int, old: int) -> bool:
    """Whether an index passed `event` on its way from `old` to `new`."""
    return (new - event - 1) % 2**16 < (new - old) % 2**16


class Vring:
    """The descriptor table, the available ring and the used ring, one after another."""

    def __init__(self, size: int, first_index: int = 0) -> None:
        self.size = size
        self.available = self.used = first_index
        self.table = bytearray(DESCRIPTOR.size * size)
        self.heads = bytearray(2 * size)
        self.available_offset = len(self.table)
        self.used_event_offset = self.available_offset + 4 + len(self.heads)
        self.used_offset = self.used_event_offset + 16 - self.used_event_offset % 16
        self.used_size = 4 + _USED_ELEMENT.size * size + 2
        # Shuffled, so that a kernel that takes a position for an id gives itself away.
        self._free = collections.deque(random.Random(size).sample(range(size), size))
        self._chains: dict[int, list[int]] = {}

    @property
    def room(self) -> int:
        return len(self._free)

    def initial_content(self) -> bytes:
        content = bytearray(self.used_offset + self.used_size)
        indices = (self.available_offset + 2, self.used_event_offset, self.used_offset + 2)
        for offset in (*indices, len(content) - 2):
            struct.pack_into("<H", content, offset, self.available)
        return bytes(content)

    def add(self, segments: Sequence[Segment], flaw: Flaw | None = None) -> int:
        """Make a chain available and return its head. Two of the flaws leave it unended."""
        chain = [self._free.popleft() for _ in segments]
        last_links = {Flaw.LOOP: chain[0], Flaw.STRAY_LINK: self.size}
        links = [*chain[1:], last_links.get(flaw) if flaw else None]
        for index, (address, size, flags), link in zip(chain, segments, links, strict=True):
            fields = (address, size, flags if link is None else flags | NEXT, link or 0)
            DESCRIPTOR.pack_into(self.table, DESCRIPTOR.size * index, *fields)
        struct.pack_into("<H", self.heads, 2 * (self.available % self.size), chain[0])
        self.available = (self.available + 1) % 2**16
        self._chains[chain[0]] = chain
        return chain[0]

    def take_used(self, used_ring: bytes, check: Checks) -> list[int]:
        """Return the heads that the device has newly returned, and record each broken rule."""
        (index,) = struct.unpack_from("<H", used_ring, 2)
        count, had, heads = (index - self.used) % 2**16, len(self._chains), []
        if count > had:
            check.breach(f"vhost returned {count} descriptors, but had only {had}")
        for position in range(self.used, self.used + min(count, self.size)):
            offset = 4 + _USED_ELEMENT.size * (position % self.size)
            head, length = _USED_ELEMENT.unpack_from(used_ring, offset)
            if head in self._chains:
                self._free += self._chains.pop(head)
                heads.append(head)
                if length:
                    check.breach(f"vhost claims to have written {length} bytes to a sent frame")
            elif count <= had:
                check.breach(f"vhost returned descriptor {head}, which it did not have")
        self.used = index
        return heads
