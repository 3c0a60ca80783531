"""From a thread's registers and stack to its callers' functions and lines."""

import bisect
import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from zcbed.audit.elf import read_elf
from zcbed.audit.stage import HOST
from zcbed.errors import ZcbedError
from zcbed.kernel.arch import Architecture
from zcbed.tools import run_tool

_MAPPING = re.compile(rf"(?m)^(\w+)-(\w+) \S+ (\w+) \S+ \d+ +{HOST}(/.*)$")
_FUNCTION = re.compile(r"(?m) FDE cie=\w+ pc=(\w+)\.\.(\w+)\n((?:.+\n)*)")
_LIBRARY = re.compile(r"(libc|libpthread|liburing(-ffi)?|ld)[.-].*")
# What those are called in a static program, or when a header has them inline.
_WRAPPER = re.compile(
    r"(_+(libc_|GI_+|interceptor_|internal_|sys_)?)?"
    r"(send(to|m?msg)?|recv(from|m?msg)?|p?poll|p?select|epoll_p?wait2?|pause|syscall\w*"
    r"|io_uring_\w+|start(_call)?(_main|_thread)?(_impl)?|clone3?|(futex|pthread)_\w+)"
    r"(\.\w+)*"
)
_DEPTH, _SHOWN = 16, 5


class Site(NamedTuple):
    stack: bytes
    maps: bytes
    pc: int
    sp: int
    fp: int
    lr: int

    def word(self, address: int) -> int:
        at = address - self.sp
        return int.from_bytes(self.stack[at : at + 8], "little") if at >= 0 else 0


class Frame(NamedTuple):
    function: str
    line: str | None

    def __str__(self) -> str:
        return f"{self.function} ({self.line})" if self.line else self.function


class Symbols:
    """Unwinds by the call frame information, since few programs keep a frame pointer."""

    def __init__(self, arch: Architecture) -> None:
        self._arch = arch
        self._functions: dict[Path, list[tuple[int, int, str]]] = {}
        self._frames: dict[tuple[Path, int], list[Frame]] = {}

    def describe(self, site: Site | None) -> str | None:
        """The innermost callers that are the program's own."""
        frames: list[Frame] = []
        with contextlib.suppress(OSError, ZcbedError):  # A file that is gone, or unreadable.
            for file, address in itertools.islice(self._unwind(site), _DEPTH) if site else ():
                if not _LIBRARY.fullmatch(file.name):
                    frames += self._frames_at(file, address)
        own = [frame for frame in frames if not _WRAPPER.fullmatch(frame.function)] or frames
        own = [frame for frame in own if frame.line] or own
        # A compiler may split a function, and have one part call the other.
        own = [next(parts) for _, parts in itertools.groupby(own, lambda frame: frame.function)]
        return " < ".join(map(str, own[:_SHOWN])) or None

    def _unwind(self, site: Site) -> Iterator[tuple[Path, int]]:
        pc, sp, fp, lr = site.pc, site.sp, site.fp, site.lr
        # A return address may be the first of the next function, or of the next line.
        while place := _locate(site, pc - 1):
            yield place
            rules = self._rules(*place)
            base = re.fullmatch(r"(r?sp|rbp|x29)\+(\d+)", rules.get("CFA", ""))
            if not base:
                return
            sp = (sp if base[1].endswith("sp") else fp) + int(base[2])
            saved = {n: site.word(sp + int(r[1:])) for n, r in rules.items() if r.startswith("c-")}
            pc, lr = saved.get("ra", lr), 0
            fp = saved.get("rbp", saved.get("x29", fp))

    def _function(self, file: Path, address: int) -> tuple[int, str] | None:
        """Its start, and the table of its call frame information."""
        if file not in self._functions:
            dump = run_tool(["readelf", "--debug-dump=frames-interp,no-follow-links", file])
            found = _FUNCTION.findall(dump)
            self._functions[file] = sorted((int(a, 16), int(b, 16), rows) for a, b, rows in found)
        functions = self._functions[file]
        index = bisect.bisect_right(functions, address, key=lambda function: function[0])
        start, end, table = functions[index - 1] if index else (0, 0, "")
        return (start, table) if address < end else None

    def _rules(self, file: Path, address: int) -> dict[str, str]:
        if not (function := self._function(file, address)):
            return {}
        table = re.sub(r" \(\w+\)", "", function[1]).splitlines()
        rows = [row.split() for row in table[1:] if int(row.split()[0], 16) <= address]
        if rows:
            return dict(zip(table[0].split(), rows[-1], strict=False))
        return {"CFA": "rsp+8", "ra": "c-8"} if self._arch.name == "x86_64" else {"CFA": "sp+0"}

    def _frames_at(self, file: Path, address: int) -> list[Frame]:
        """Several, where functions are inlined."""
        if (file, address) not in self._frames:
            frames = self._look_up(file, address)
            if not frames[0].line:
                # In a stripped file, the nearest symbol may be that of an earlier function.
                function = self._function(file, address)
                earlier = self._look_up(file, function[0] - 1) if function else None
                if frames == earlier or frames[0].function == "??":
                    frames = [Frame(f"{file.name}+{address:#x}", None)]
            self._frames[file, address] = frames
        return self._frames[file, address]

    def _look_up(self, file: Path, address: int) -> list[Frame]:
        tool = self._arch.tool("addr2line")
        lines = run_tool([tool, "-Cfis", "-e", file, hex(address)]).splitlines()
        places = (re.match(r"[^?]+:[1-9]\d*", line) for line in lines[1::2])
        return [
            Frame(name, at[0] if at else None) for name, at in zip(lines[::2], places, strict=False)
        ]


def _locate(site: Site, address: int) -> tuple[Path, int] | None:
    for *numbers, name in _MAPPING.findall(os.fsdecode(site.maps)):
        start, end, offset = (int(number, 16) for number in numbers)
        if start <= address < end and (elf := read_elf(Path(name))):
            linked = elf.address_of(address - start + offset)
            return None if linked is None else (Path(name), linked)
    return None
