"""How many guests this machine can run at once."""

import contextlib
import math
import os
import re
from pathlib import Path

_MOST = 32
"""Each guest's process collects the whole suite, so more would gain nothing."""


def room_for_guests(bytes_each: int, root: Path = Path("/")) -> int:
    """One for each CPU, within the free memory and the limits of a container."""
    free = re.findall(r"MemAvailable: +(\d+) kB", (root / "proc/meminfo").read_text())
    limits = [_MOST, len(os.sched_getaffinity(0)), *(int(kib) * 1024 // bytes_each for kib in free)]
    groups = root / "proc/self/cgroup"
    for own in re.findall(r"(?m)^0::(/.*)", groups.read_text() if groups.exists() else ""):
        for group in (Path(own), *Path(own).parents):
            directory = root / "sys/fs/cgroup" / group.relative_to("/")
            # A limit that is not set reads "max".
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((directory / "memory.max").read_text()) // bytes_each)
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, (directory / "cpu.max").read_text().split())
                limits.append(math.ceil(quota / period))
    return max(min(limits), 1)
