"""Turning the `func+0xoff/0xsize` frames of a splat into file and line."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from zcbed.kernel.model import Kernel
from zcbed.tools import run_tool

_FRAME = re.compile(
    r"(?P<symbol>[A-Za-z_][\w.]*)\+0x(?P<offset>[0-9a-f]+)/0x(?P<size>[0-9a-f]+)"
    r"(?: \[(?P<module>\w+)[^]\n]*\])?"
)


class _Frame(NamedTuple):
    file: Path | None
    symbol: str
    offset: int
    size: int


class _Symbol(NamedTuple):
    section: str
    address: int
    size: int


def decode_splat(kernel: Kernel, text: str) -> str:
    """Follow each frame with `file:line`, and the lines into which that one was inlined.

    Frames without debug info stay as they are, and so do all of a kernel without a vmlinux.
    """
    if kernel.vmlinux is None:
        return text

    def frame(found: re.Match[str]) -> _Frame:
        file = kernel.modules.get(found["module"]) if found["module"] else kernel.vmlinux
        offset = int(found["offset"], 16)
        # Only these name the instruction itself. A return address follows the call that we want.
        line = text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
        if offset and not re.search(r"RIP: |pc : |WARNING: ", line):
            offset -= 1
        return _Frame(file, found["symbol"], offset, int(found["size"], 16))

    frames = set(map(frame, _FRAME.finditer(text)))
    places: dict[_Frame, str] = {}
    for file in {frame.file for frame in frames}:
        if file and (file == kernel.vmlinux or file.suffix == ".ko"):
            places |= _locate(kernel, file, [frame for frame in frames if frame.file == file])
    return _FRAME.sub(lambda found: found[0] + places.get(frame(found), ""), text)


def _locate(kernel: Kernel, file: Path, frames: list[_Frame]) -> dict[_Frame, str]:
    tool = kernel.architecture.tool
    symbols = _symbols(tool("objdump"), file, {frame.symbol for frame in frames})
    sections: dict[str, dict[_Frame, int]] = defaultdict(dict)
    for frame in frames:
        if symbol := _choose(symbols[frame.symbol], frame):
            sections[symbol.section][frame] = symbol.address + frame.offset
    places = {}
    for section, addresses in sections.items():
        # Each section of a module starts at address 0.
        options = ["-j", section] if file.suffix == ".ko" else []
        output = run_tool(
            [tool("addr2line"), "-a", "-i", "-e", file, *options, *map(hex, addresses.values())]
        )
        answers = re.split(r"(?m)^0x[0-9a-f]+\n", output)[1:]
        for frame, answer in zip(addresses, answers, strict=True):
            lines = re.findall(r"(?m)^([^?\n].*):([1-9]\d*)", answer)
            if lines:
                chain = " inlined at ".join(f"{_in_tree(path)}:{line}" for path, line in lines)
                places[frame] = f" ({chain})"
    return places


def _symbols(objdump: str, file: Path, names: set[str]) -> dict[str, list[_Symbol]]:
    symbols = defaultdict(list)
    table = run_tool([objdump, "-t", file])
    pattern = r"(?m)^([0-9a-f]+) .{6}F (\S+)\t([0-9a-f]+) (?:\.hidden )?(\S+)$"
    for address, section, size, name in re.findall(pattern, table):
        if name in names:
            symbols[name].append(_Symbol(section, int(address, 16), int(size, 16)))
    return symbols


def _choose(candidates: list[_Symbol], frame: _Frame) -> _Symbol | None:
    """Static functions share names. No line at all is better than the line of a namesake."""
    if len(candidates) > 1:
        # The kernel's size runs to the next symbol, so it includes alignment padding.
        candidates = [symbol for symbol in candidates if 0 <= frame.size - symbol.size < 64]
    return candidates[0] if len(candidates) == 1 else None


def _in_tree(path: str) -> str:
    """Drop the directories above the source tree, which ccache may have taken from any build."""
    file = Path(os.path.normpath(path))
    for parent in file.parents:
        if (parent / "Kbuild").is_file() and (parent / "init").is_dir():
            return str(file.relative_to(parent))
    return re.sub(r"^.*/zcbed/workspaces/[^/]+/(src|obj)/", "", str(file))
