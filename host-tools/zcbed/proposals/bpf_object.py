"""Compile a file of vm/bpf/, and link its programs. A guest has no libbpf to do that."""

import functools
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from zcbed.errors import ZcbedError
from zcbed.proposals.btf import map_definitions, string_at
from zcbed.resources import cached, data_path, digest
from zcbed.tools import install_command, missing_packages, run_tool

_FLAGS = ("-target", "bpfel", "-O2", "-g", "-Wall", "-Wextra", "-Werror")
_HEADER, _SECTION = struct.Struct("<40xQ12xHH"), struct.Struct("<I20xQQ24x")
_SYMBOL, _RELOCATION = struct.Struct("<I2xHQQ"), struct.Struct("<Q4xI")
_CALL, _MAP_FD, _KFUNC = 0x85, 1, 2


class _Symbol(NamedTuple):
    name: str
    section: str
    start: int
    size: int


class BpfObject:
    def __init__(self, elf: bytes) -> None:
        table, count, strings = _HEADER.unpack_from(elf)
        rows = list(_SECTION.iter_unpack(elf[table:][: count * _SECTION.size]))
        # clang keeps the names of sections and of symbols in one table.
        name = functools.partial(string_at, elf[rows[strings][1] :])
        self._sections = {name(at): elf[start:][:size] for at, start, size in rows}
        self._symbols = [
            _Symbol(name(at), name(rows[section][0]) if section < count else "", start, size)
            for at, section, start, size in _SYMBOL.iter_unpack(self._sections[".symtab"])
        ]
        self.maps = map_definitions(self._sections[".BTF"])

    def link(self, program: str, numbers: Mapping[str, int]) -> tuple[str, bytes]:
        """A program's section and code, given each map's descriptor and each kfunc's BTF id."""
        _, section, start, size = {symbol.name: symbol for symbol in self._symbols}[program]
        code = bytearray(self._sections[section])
        for at, symbol in _RELOCATION.iter_unpack(self._sections.get(f".rel{section}", b"")):
            code[at + 1] = code[at + 1] & 0xF | (_KFUNC if code[at] == _CALL else _MAP_FD) << 4
            struct.pack_into("<i", code, at + 4, numbers[self._symbols[symbol].name])
        return section, bytes(code[start:][:size])


@functools.cache
def compiled(name: str, *flags: str) -> BpfObject:
    directory = data_path("vm/bpf")

    def build(entry: Path) -> None:
        if missing := missing_packages("bpf"):
            raise ZcbedError(f"the SOCKMAP program needs a compiler: {install_command(missing)}")
        # Debian keeps <asm/...> where only a compiler for the host looks.
        headers = Path("/usr/include", run_tool(["gcc", "-print-multiarch"]).strip())
        files = (directory / name, "-o", entry / "bpf.o")
        run_tool(["clang", *_FLAGS, *flags, "-idirafter", headers, "-c", *files])

    sources = (file.read_bytes() for file in sorted(directory.iterdir()))
    entry = cached("bpf", digest(name, *_FLAGS, *flags, *sources), build)
    return BpfObject((entry / "bpf.o").read_bytes())
