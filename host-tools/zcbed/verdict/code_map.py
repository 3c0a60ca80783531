"""Which tests ran which of a kernel's code."""

import array
import bisect
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from zcbed.machine.block_plugin import GRANULE
from zcbed.report.journal import Executed
from zcbed.schema import Record


class _Index(Record):
    text_start: int
    granules: int
    tests: dict[str, tuple[str, int]]
    """For each, its boot arguments and the column of what it inherits. Its own is its position."""
    row_bytes: int


@dataclass(frozen=True)
class CodeMap:
    """A row of bits for each granule that ran at all."""

    _index: _Index
    _granules: "array.array[int]"
    _rows: bytes | memoryview

    @classmethod
    def of(cls, text: range, executed: Mapping[str, Executed]) -> Self:
        import numpy as np  # Slow to import, and no reader needs it.

        from zcbed.plugin.mapper import marked

        shared = dict.fromkeys(each.inherited for each in executed.values())
        places = {packed: place for place, packed in enumerate(shared, start=len(executed))}
        columns = [*(each.own for each in executed.values()), *shared]
        used = np.zeros(len(text[::GRANULE]), np.bool_)
        for packed in columns:
            used[marked(packed)] = True
        granules, row_of = np.flatnonzero(used), np.cumsum(used) - 1
        bits = np.zeros((len(columns) // 8 + 1, len(granules)), np.uint8)
        for column, packed in enumerate(columns):
            bits[column // 8, row_of[marked(packed)]] |= 1 << column % 8
        index = _Index(
            text_start=text.start,
            granules=len(granules),
            tests={test: (each.guest, places[each.inherited]) for test, each in executed.items()},
            row_bytes=len(bits),
        )
        return cls(index, array.array("I", granules.tolist()), bits.T.tobytes())

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        end = packed.index(b"\n")
        index, rest = _Index.model_validate_json(packed[:end]), memoryview(packed)[end + 1 :]
        granules = array.array("I")
        granules.frombytes(rest[: index.granules * granules.itemsize])
        return cls(index, granules, rest[index.granules * granules.itemsize :])

    def pack(self) -> bytes:
        return b"".join([self._index.model_dump_json().encode(), b"\n", self._granules, self._rows])

    @functools.cached_property
    def guests(self) -> dict[str, str]:
        """The boot arguments of each test that the map knows."""
        return {test: guest for test, (guest, _) in self._index.tests.items()}

    def reaching(self, spans: Iterable[range]) -> set[str]:
        """The tests that ran any of this code, or whose guest or path was made by it."""
        row = functools.reduce(int.__or__, self._rows_in(spans), 0)
        columns = enumerate(self._index.tests.items())
        return {test for own, (test, (_, shared)) in columns if (row >> own | row >> shared) & 1}

    def branches(self, spans: Iterable[range]) -> list[list[str]]:
        """For each part of this code, the tests that ran it themselves. Equal lists count once."""
        tests = list(self._index.tests)
        rows = {row % (1 << len(tests)) for row in self._rows_in(spans)} - {0}
        return [
            [test for test, bit in zip(tests, f"{row:b}"[::-1], strict=False) if bit == "1"]
            for row in sorted(rows)
        ]

    def _rows_in(self, spans: Iterable[range]) -> Iterable[int]:
        start, width = self._index.text_start, self._index.row_bytes
        for span in spans:
            first = bisect.bisect_left(self._granules, (span.start - start) // GRANULE)
            end = bisect.bisect_right(self._granules, (span.stop - 1 - start) // GRANULE)
            for row in range(first, end):
                yield int.from_bytes(self._rows[row * width : (row + 1) * width], "little")
