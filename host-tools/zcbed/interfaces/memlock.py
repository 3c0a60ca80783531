"""How many pages count against a user's locked-memory limit. No file shows that."""

import bisect
import contextlib
import errno
import socket
from collections.abc import Iterator

from zcbed.guest.guest import LOCKED_MEMORY_LIMIT, Guest
from zcbed.zerocopy.abi import MSG_ZEROCOPY, SO_ZEROCOPY

_PROBE_PAGES = 2


def pages_charged_for(guest: Guest, size: int) -> int:
    """What a zerocopy send costs: its whole pages, and one for each unaligned end."""
    return size // guest.page_size + 2


@contextlib.contextmanager
def acting_as(guest: Guest, uid: int | None) -> Iterator[None]:
    """Change the agent's real user for a while. None keeps the test's own."""
    own = guest.agent.post("getuid")
    guest.agent.post("setresuid", own if uid is None else uid, 0, 0)
    try:
        yield
    finally:
        guest.agent.post("setresuid", own, 0, 0)


def locked_pages(guest: Guest, uid: int | None = None, guess: int = 0) -> int:
    """Measure a user's count, which is quick if `guess` is right. This lifts the agent's limit."""
    if _at_most(guest, uid, guess - 1, guess) == [False, True]:
        return guess
    counts = range(LOCKED_MEMORY_LIMIT // guest.page_size - _PROBE_PAGES)
    return bisect.bisect_left(counts, True, key=lambda count: _at_most(guest, uid, count)[0])


def _at_most(guest: Guest, uid: int | None, *counts: int) -> list[bool]:
    # TCP charges a send before it notices that there is no connection.
    sends = []
    with acting_as(guest, uid), guest.initial_namespace.socket(kind=socket.SOCK_STREAM) as sock:
        sock.queue_option(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
        for count in counts:
            guest.limit_locked_memory((count + _PROBE_PAGES) * guest.page_size)
            sends.append(guest.agent.submit("sendto", sock.fd, b".", 1, MSG_ZEROCOPY, None, 0))
        guest.limit_locked_memory(LOCKED_MEMORY_LIMIT)
    guest.agent.sync()
    return [send.status() != -errno.ENOBUFS for send in sends]
