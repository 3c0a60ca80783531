"""Which kernel functions a loop spends itself in, by sampling the guest's clock."""

import bisect
import collections
import contextlib
import mmap
import struct
from collections.abc import Iterator

from zcbed.guest.guest import Guest
from zcbed.zerocopy.memory import Memory

_PERIOD_NS = 20011  # A prime, so that samples do not fall into step with the loop.
_RING_BYTES, _DATA_HEAD, _RECORD_SAMPLE, _KERNEL_MODE = 2 << 20, 1024, 9, 1
_FUNCTIONS_KEPT = 8


class Profiler:
    def __init__(self, guest: Guest) -> None:
        guest.require("PERF_EVENTS", "KALLSYMS")
        self._guest = guest
        # Or the kernel lowers the rate when it finds sampling expensive.
        guest.write("/proc/sys/kernel/perf_cpu_time_max_percent", "0")
        lines = (line.split() for line in guest.read("/proc/kallsyms").splitlines())
        self._symbols = sorted((int(f[0], 16), f[2]) for f in lines if f[1] in "tT")

    @contextlib.contextmanager
    def sampling(self, memory: Memory, shares: dict[str, float]) -> Iterator[None]:
        """Afterwards `shares` has each top function's share of the first CPU's samples."""
        agent, page = self._guest.agent, self._guest.page_size
        software, cpu_clock, instruction_pointer = 1, 0, 1
        event = struct.pack("IIQQQ32x", software, 64, cpu_clock, _PERIOD_NS, instruction_pointer)
        file = agent.call("perf_event_open", event, -1, 0, -1, 0)
        ring = memory.map(page + _RING_BYTES, flags=mmap.MAP_SHARED, fd=file)
        try:
            yield
            (size,) = struct.unpack("Q", agent.peek(ring.address + _DATA_HEAD, 8))
            counts = collections.Counter(self._functions(agent.peek(ring.address + page, size)))
        finally:
            ring.unmap()
            agent.call("close", file)
        for name in [name for name in counts if "idle" in name or "safe_halt" in name]:
            del counts[name]  # The guest waits for the host before and after the loop.
        shares |= {name: n / counts.total() for name, n in counts.most_common(_FUNCTIONS_KEPT)}

    def _functions(self, records: bytes) -> Iterator[str]:
        start = 0
        while start + 16 <= len(records):
            kind, mode, size, address = struct.unpack_from("IHHQ", records, start)
            start += size
            if kind == _RECORD_SAMPLE and mode & 7 == _KERNEL_MODE:
                following = bisect.bisect(self._symbols, address, key=lambda symbol: symbol[0])
                yield self._symbols[following - 1][1]
