"""Huge pages from the guest's pool, which shows exactly when the kernel has let go of them."""

import contextlib
import mmap
from collections.abc import Iterator

from zcbed.errors import ZcbedError
from zcbed.guest.guest import Guest
from zcbed.zerocopy.memory import Buffer, Memory

_SIZE = 2 << 20
_MAP_HUGETLB_2MB = 0x40000 | 21 << 26
_POOL = "/sys/kernel/mm/hugepages/hugepages-2048kB"


@contextlib.contextmanager
def huge_pages(guest: Guest, memory: Memory, count: int) -> Iterator[Buffer]:
    def free() -> int:
        return int(guest.read(f"{_POOL}/free_hugepages"))

    guest.require("HUGETLBFS")
    guest.write(f"{_POOL}/nr_hugepages", "0")
    guest.write(f"{_POOL}/nr_hugepages", str(count + int(guest.read(f"{_POOL}/nr_hugepages"))))
    if free() != count:
        raise ZcbedError(f"the guest has no memory for {count} huge pages")
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_HUGETLB_2MB
    buffer = memory.map(count * _SIZE, flags=flags, alignment=_SIZE)
    yield buffer
    buffer.unmap()
    guest.patience.until(lambda: free() == count, "the kernel leaks a reference to a huge page")
