"""The functions of a running kernel and its modules."""

import bisect
import functools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from zcbed.errors import MissingFeature
from zcbed.guest.guest import Guest
from zcbed.resources import cached, digest

_LAST_SIZE = 4096
_ROW = re.compile(r"(?m)^(\w+) [tTwW] (?!__pfx_)(\S+)(?:\t\[(\w+)\])?$")

Row = tuple[int, str, str]
"""An address, a symbol, and its module if it has one."""


def function_of(symbol: str) -> str:
    """The compiler's clones and parts, such as `f.isra.0` and `f.cold`, belong to `f`."""
    return symbol.partition(".")[0]


class Symbols:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = sorted(rows)
        self._starts = [row[0] for row in self._rows]
        self._indices: dict[str, list[int]] = {}
        for index, (_, symbol, _) in enumerate(self._rows):
            self._indices.setdefault(function_of(symbol), []).append(index)

    @property
    def functions(self) -> list[str]:
        return list(self._indices)

    def __contains__(self, function: str) -> bool:
        return function in self._indices

    def ranges(self, function: str) -> Iterator[tuple[int, int]]:
        for index in self._indices.get(function, ()):
            yield self._starts[index], self._end(index)

    def addresses(self, symbol: str) -> list[int]:
        """Static functions may share a name."""
        indices = self._indices.get(function_of(symbol), ())
        return [self._starts[index] for index in indices if self._rows[index][1] == symbol]

    def function_at(self, address: int) -> str | None:
        index = self._index_at(address)
        return None if index is None else function_of(self._rows[index][1])

    def place(self, address: int) -> str:
        """`symbol+0xoffset`, or the bare address of an instruction of the agent."""
        index = self._index_at(address)
        if index is None:
            return hex(address)
        return f"{self._rows[index][1]}+{address - self._starts[index]:#x}"

    def frame(self, address: int) -> str:
        """As the kernel prints it in a backtrace."""
        index = self._index_at(address)
        if index is None:
            return "user space, in the agent"
        module = self._rows[index][2]
        frame = f"{self.place(address)}/{self._end(index) - self._starts[index]:#x}"
        return f"{frame} [{module}]" if module else frame

    def _index_at(self, address: int) -> int | None:
        index = bisect.bisect_right(self._starts, address) - 1
        return index if index >= 0 else None

    def _end(self, index: int) -> int:
        after = bisect.bisect_right(self._starts, self._starts[index])
        return self._starts[after] if after < len(self._starts) else self._starts[-1] + _LAST_SIZE


def guest_symbols(guest: Guest) -> Symbols:
    """Listing them takes seconds, so they are cached. The guest must have booted with `nokaslr`."""
    listing = guest.read("/proc/modules") if guest.has("MODULES") else ""
    bases = {name: int(base, 16) for name, base in re.findall(r"(?m)^(\w+) .* (0x\w+)", listing)}
    bases[""] = 0

    def store(directory: Path) -> None:
        if not guest.exists("/proc/kallsyms"):
            raise MissingFeature("the kernel lacks CONFIG_KALLSYMS")
        rows = [
            (int(address, 16) - bases[module], symbol, module)
            for address, symbol, module in _ROW.findall(guest.read("/proc/kallsyms"))
            if module in bases
        ]
        if not any(address for address, _, _ in rows):
            raise MissingFeature("/proc/kallsyms shows no addresses")
        (directory / "symbols.json").write_text(json.dumps(rows))

    entry = cached("boots", digest("symbols", guest.kernel.fingerprint, *sorted(bases)), store)
    return _relocated(entry / "symbols.json", frozenset(bases.items()))


@functools.lru_cache(maxsize=1)
def _relocated(file: Path, module_bases: frozenset[tuple[str, int]]) -> Symbols:
    bases, rows = dict(module_bases), json.loads(file.read_text())
    return Symbols([(bases[module] + offset, symbol, module) for offset, symbol, module in rows])
