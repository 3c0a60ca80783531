"""The few facts of an ELF file that tell whether it runs here, and where it was loaded."""

import struct
from pathlib import Path
from typing import NamedTuple

_HEADER, _SEGMENT = struct.Struct("<18xH12xQ16xH"), struct.Struct("<I4xQQ8xQ16x")
_LOAD, _INTERPRETER = 1, 3
_LITTLE_ENDIAN_64 = b"\x02\x01"
_MACHINES = {62: "x86_64", 183: "aarch64", 243: "riscv64", 21: "ppc64le", 258: "loongarch64"}
_PATH_MAX = 4096


class Elf(NamedTuple):
    machine: str
    interpreter: bytes = b""
    segments: tuple[tuple[range, int], ...] = ()
    """The offsets of each part that is loaded, and its address."""

    def address_of(self, offset: int) -> int | None:
        found = (base + offset - span.start for span, base in self.segments if offset in span)
        return next(found, None)


def read_elf(path: Path) -> Elf | None:
    """None if it is no ELF file, or only the start of one."""
    with path.open("rb") as file:
        header = file.read(64)
        if not header.startswith(b"\x7fELF") or len(header) < 64:
            return None
        if header[4:6] != _LITTLE_ENDIAN_64:
            return Elf("a 32-bit machine" if header[4] == 1 else "a big-endian machine")
        machine, table, count = _HEADER.unpack_from(header)
        try:
            file.seek(table)
            rows = [_SEGMENT.unpack(file.read(_SEGMENT.size)) for _ in range(count)]
            interpreter = b""
            for offset in (offset for kind, offset, *_ in rows if kind == _INTERPRETER):
                file.seek(offset)
                interpreter = file.read(_PATH_MAX).partition(b"\0")[0]
        except (struct.error, OverflowError, OSError, ValueError):
            return None
    loaded = ((range(at, at + size), base) for kind, at, base, size in rows if kind == _LOAD)
    return Elf(_MACHINES.get(machine, f"ELF machine {machine}"), interpreter, tuple(loaded))
