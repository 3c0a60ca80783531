"""The symbols and the machine code of a built kernel."""

import bisect
import collections
import functools
import mmap
import struct
from pathlib import Path

from zcbed.errors import MissingFeature

_HEADER, _SECTION = struct.Struct("<40xQ12xHH"), struct.Struct("<II8xQQQI20x")
_SYMBOL = struct.Struct("<IBxHQQ")
_SYMTAB, _FUNCTION, _SPECIAL_SECTIONS = 2, 2, 0xFF00

Symbol = tuple[bytes, int]
"""A name, and how many before it have the same."""


class Vmlinux:
    def __init__(self, path: Path | None) -> None:
        try:
            with open(path or "", "rb") as file:
                self._bytes = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            table, count, names = _HEADER.unpack_from(self._bytes)
            rows = self._bytes[table : table + count * _SECTION.size]
            self._sections = list(_SECTION.iter_unpack(rows))
            base = self._sections[names][3]
            text = next(s for s in self._sections if self._string(base + s[0]) == b".text" and s[2])
            self._table = next(s for s in self._sections if s[1] == _SYMTAB)
        except (OSError, ValueError, IndexError, StopIteration, struct.error):
            raise MissingFeature("the kernel has no vmlinux with symbols") from None
        self.text = range(text[2], text[2] + text[4])
        """The addresses of the code that stays after the boot."""

    @functools.cached_property
    def symbols(self) -> dict[Symbol, tuple[int, int, int]]:
        """The address, section and size of each. All but functions have the size 0."""
        *_, offset, size, link = self._table
        strings, found = self._sections[link][3], {}
        seen = collections.defaultdict[bytes, int](int)
        for at, kind, section, address, length in _SYMBOL.iter_unpack(
            self._bytes[offset : offset + size]
        ):
            if at and 0 < section < _SPECIAL_SECTIONS:
                name = self._string(strings + at)
                if not name.startswith(b"__pfx_"):
                    found[name, seen[name]] = address, section, length * (kind & 15 == _FUNCTION)
                    seen[name] += 1
        return found

    def span(self, symbol: Symbol) -> range:
        address, _, size = self.symbols[symbol]
        return range(address, address + size)

    def code(self, symbol: Symbol) -> bytes:
        address, section, size = self.symbols[symbol]
        _, _, start, offset, *_ = self._sections[section]
        return self._bytes[offset + address - start : offset + address - start + size]

    def symbol_before(self, address: int) -> Symbol | None:
        ordered = self._by_address
        index = bisect.bisect_right(ordered, address, key=lambda symbol: self.symbols[symbol][0])
        return ordered[index - 1] if 0 < index < len(ordered) else None

    @functools.cached_property
    def _by_address(self) -> list[Symbol]:
        return sorted(self.symbols, key=self.symbols.__getitem__)

    def _string(self, offset: int) -> bytes:
        return self._bytes[offset : self._bytes.find(b"\0", offset)]
