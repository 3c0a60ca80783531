"""Leaks that no socket's own accounting shows."""

import re

from zcbed.guest.guest import Guest
from zcbed.guest.sockets import Socket

_ACCOUNTED_FOR = re.compile(r"(?:nr_free_pages|count:|nr_slab_\w+|nr_anon_pages) +(\d+)")


def pages_accounted_for(guest: Guest) -> int:
    """Free, slab and anonymous pages, give or take each CPU's batch. A packet's are neither."""
    return sum(map(int, _ACCOUNTED_FOR.findall(guest.read("/proc/zoneinfo"))))


def check_freed(guest: Guest, in_use_before: int, *sockets: Socket) -> None:
    """Close sockets of the initial namespace, and wait until no completion keeps one alive."""
    for sock in sockets:
        sock.close()
    guest.patience.until(
        lambda: guest.initial_namespace.sockets_in_use() <= in_use_before,
        "a closed socket is never freed",
    )
