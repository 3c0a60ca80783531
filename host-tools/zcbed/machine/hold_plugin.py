"""The host's end of vm/qemu/hold.c, the QEMU plugin that holds a CPU."""

import ctypes
import enum
import mmap
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from zcbed.errors import MissingFeature, ZcbedError
from zcbed.kernel.arch import X86_64
from zcbed.kernel.model import Kernel
from zcbed.machine.tcg_plugins import built_plugin, loading
from zcbed.machine.virtme import qemu_name
from zcbed.tools import find_tool

HOLD_ARGUMENT = "zcbed.cpu_hold"
"""On a guest's command line, this asks for emulation with the plugin. The kernel ignores it."""

HELD_CPU, OTHER_CPU = 1, 0
WRITTEN = 1
"""Set in a cell's address if the access was a store."""
WOKEN = 8 | WRITTEN
"""Stands for a cell where a thread has been woken."""

_TRACE_ROOM, _RANGE_ROOM, _CALLERS = 1 << 18, 4096, 32
_WANTED, _ON = 1, 2
_ARMED = 1
_WORD = ctypes.c_uint64


class Kind(enum.IntEnum):
    OPAQUE = 1
    FOCUS = 2
    SWITCH = 3
    SOFTIRQ = 4
    WAKE = 5


class Point(NamedTuple):
    """Just after an instruction's nth access to memory, or before its nth call or return."""

    instruction: int
    visit: int


class Trace(NamedTuple):
    """For each access of one CPU: its instruction, its 8 bytes, and whether it was in focus."""

    instructions: list[int]
    cells: list[int]
    focused: bytes

    def point(self, index: int) -> Point:
        instruction = self.instructions[index]
        return Point(instruction, self.instructions[: index + 1].count(instruction))

    def position(self, point: Point) -> int | None:
        index = -1
        try:
            for _ in range(point.visit):
                index = self.instructions.index(point.instruction, index + 1)
        except ValueError:
            return None
        return index


class Interleaving(NamedTuple):
    first: Trace
    second: Trace
    """Up to where the second operation ended, or had to wait for the first."""
    held_after: int
    """So many accesses of the first operation; 0 if it was not held."""
    callers: list[int]
    timed_out: bool


class _Trace(ctypes.Structure):
    _fields_ = (
        ("instructions", _WORD * _TRACE_ROOM),
        ("cells", _WORD * _TRACE_ROOM),
        ("focused", ctypes.c_uint8 * _TRACE_ROOM),
    )


class _Shared(ctypes.Structure):
    _fields_ = (
        ("instrumentation", _WORD),
        ("phase", _WORD),
        ("target", _WORD),
        ("visits_left", _WORD),
        ("held_after", _WORD),
        ("timed_out", _WORD),
        ("range_count", _WORD),
        ("lengths", _WORD * 2),
        ("callers", _WORD * _CALLERS),
        ("ranges", _WORD * 3 * _RANGE_ROOM),
        ("traces", _Trace * 2),
    )


class HoldPlugin:
    def __init__(self, kernel: Kernel) -> None:
        self._library = plugin_library(kernel)
        self.descriptor = os.memfd_create("zcbed-hold")
        weakref.finalize(self, os.close, self.descriptor)
        os.truncate(self.descriptor, ctypes.sizeof(_Shared))
        self._shared = _Shared.from_buffer(mmap.mmap(self.descriptor, 0))

    def qemu_arguments(self) -> list[str]:
        return loading(self._library, f"fd={self.descriptor}")

    def describe_code(self, ranges: Iterable[tuple[int, int, Kind]]) -> None:
        """Say what the functions between these addresses are. Opaque ones must stay so."""
        ordered = sorted(ranges)
        if len(ordered) > _RANGE_ROOM:
            raise ZcbedError(f"at most {_RANGE_ROOM} functions can be told apart in a race")
        self._shared.ranges[: len(ordered)] = ordered
        self._shared.range_count = len(ordered)

    def instrument(self) -> bool:
        """Ask for the guest's code to be instrumented, and say whether it is by now."""
        if not self._shared.instrumentation:
            self._shared.instrumentation = _WANTED
        return bool(self._shared.instrumentation == _ON)

    def arm(self, point: Point | None) -> None:
        """Order the next race. With no point, its second operation follows the first."""
        shared = self._shared
        shared.target, shared.visits_left = point or (0, 0)
        shared.held_after = shared.timed_out = 0
        shared.lengths[:] = 0, 0
        shared.phase = _ARMED

    def interleaving(self) -> Interleaving:
        shared = self._shared
        callers = [*shared.callers, 0] if shared.held_after else [0]
        first, second = map(self._trace, (HELD_CPU, OTHER_CPU))
        return Interleaving(
            first, second, shared.held_after, callers[: callers.index(0)], bool(shared.timed_out)
        )

    def _trace(self, cpu: int) -> Trace:
        trace, length = self._shared.traces[cpu], self._shared.lengths[cpu]
        instructions, cells = (
            memoryview(words).cast("B").cast("Q")[:length].tolist()
            for words in (trace.instructions, trace.cells)
        )
        return Trace(instructions, cells, bytes(memoryview(trace.focused)[:length]))


def plugin_library(kernel: Kernel) -> Path:
    """Build the plugin, or raise MissingFeature with the reason that no CPU can be held."""
    if kernel.architecture is not X86_64:
        raise MissingFeature(f"a CPU can be held only on x86_64, not on {kernel.arch}")
    if kernel.config is not None:
        for option in ("SMP", "KALLSYMS"):
            if option not in kernel.config:
                raise MissingFeature(f"the kernel lacks CONFIG_{option}")
    return built_plugin(find_tool(qemu_name(kernel)), "hold", "holding a CPU", "fd=3")
