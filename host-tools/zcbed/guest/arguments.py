"""Arguments that a call takes by pointer, and their layout in the agent's scratch memory."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, TypeAlias

Argument: TypeAlias = "SupportsIndex | bytes | str | Struct | Out | None"
"""A number is passed as it is, None as NULL, and everything else as a pointer to a copy."""


class Struct:
    """A C structure in `struct` notation, read back after the call."""

    def __init__(self, layout: str, *fields: Any) -> None:
        self.layout = layout
        self.fields = fields
        self.size = struct.calcsize(layout)
        self.data = b""

    @property
    def values(self) -> tuple[Any, ...]:
        return struct.unpack(self.layout, self.data)


class Pointer:
    """Marks a field of a `Struct` as an argument in its own right."""

    def __init__(self, target: Argument) -> None:
        self.target = target


class Out:
    """Memory for the call to fill. If `counted`, the call's result says how much it filled."""

    def __init__(self, size: int, *, counted: bool = False) -> None:
        self.size = size
        self.counted = counted
        self.data = b""


BY_POINTER = (bytes, str, Struct, Out)


def iovecs(parts: Sequence[tuple[Argument, int]]) -> Struct:
    return Struct("PN" * len(parts), *(x for base, size in parts for x in (Pointer(base), size)))


def timespec(seconds: float) -> bytes:
    return struct.pack("qq", int(seconds), int(seconds % 1 * 1e9))


class Layout:
    """Inputs, then structures, then outputs: only the first two go in, and the last two back."""

    def __init__(self, arguments: Iterable[object], base: int) -> None:
        self._inputs: list[bytes | str] = []
        self._returned: list[Struct | Out] = []
        for argument in arguments:
            self._collect(argument)
        if len(self._returned) > 1:
            self._returned.sort(key=lambda item: isinstance(item, Out) and 1 + item.counted)
        self._base = base
        self._offsets: dict[int, int] = {}
        self.data = bytearray()
        for text in self._inputs:
            self._offsets[id(text)] = len(self.data)
            self.data += text.encode() + b"\0" if isinstance(text, str) else text
            self.data += bytes(-len(self.data) % 8)

        self.out_offset = self.size = end = len(self.data)
        self.counted = False
        for item in self._returned:
            self._offsets[id(item)] = self.size
            self.counted = isinstance(item, Out) and item.counted
            end = self.size + (0 if self.counted else item.size)
            self.size += item.size + -item.size % 8
        self.out_size = end - self.out_offset
        for item in self._returned:
            if isinstance(item, Struct):
                fields = [self.word(f.target) if isinstance(f, Pointer) else f for f in item.fields]
                self.data += struct.pack(item.layout, *fields) + bytes(-item.size % 8)

    def word(self, argument: Argument) -> int:
        if isinstance(argument, BY_POINTER):
            return self._base + self._offsets[id(argument)]
        return 0 if argument is None else argument.__index__() % 2**64

    def distribute(self, returned: bytes) -> None:
        for item in self._returned:
            start = self._offsets[id(item)] - self.out_offset
            item.data = returned[start : start + item.size]

    def _collect(self, argument: object) -> None:
        if isinstance(argument, (bytes, str)):
            self._inputs.append(argument)
        elif isinstance(argument, (Struct, Out)) and argument not in self._returned:
            self._returned.append(argument)
            for field in argument.fields if isinstance(argument, Struct) else ():
                if isinstance(field, Pointer):
                    self._collect(field.target)
