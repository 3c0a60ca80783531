"""How many pages count against a user's locked-memory limit. No file shows that."""

import bisect
import contextlib
import errno
import socket
from collections.abc import Callable, Iterator

from zcbed.guest.guest import LOCKED_MEMORY_LIMIT, Guest
from zcbed.guest.sockets import Socket, inet_address
from zcbed.zerocopy.abi import MSG_ZEROCOPY, SO_ZEROCOPY

_PROBE_PAGES = 2


def pages_charged_for(guest: Guest, size: int) -> int:
    """What a zerocopy send costs: its whole pages, and one for each unaligned end."""
    return size // guest.page_size + 2


@contextlib.contextmanager
def acting_as(guest: Guest, uid: int | None) -> Iterator[None]:
    """Change the agent's real user for a while. None keeps the test's own."""
    if uid is None:
        yield
        return
    own = guest.agent.post("getuid")
    guest.agent.post("setresuid", uid, 0, 0)
    try:
        yield
    finally:
        guest.agent.post("setresuid", own, 0, 0)


def locked_pages(guest: Guest, uid: int | None = None, guess: int = 0) -> int:
    """Measure a user's count, which is quick if `guess` is right. This lifts the agent's limit."""
    if _at_most(guest, uid, guess - 1, guess) == [False, True]:
        return guess
    counts = range(-_PROBE_PAGES, LOCKED_MEMORY_LIMIT // guest.page_size - _PROBE_PAGES)
    return counts.start + bisect.bisect_left(counts, True, key=lambda n: _at_most(guest, uid, n)[0])


def queue_probes(
    guest: Guest, sock: Socket, *counts: int, address: bytes | None = None
) -> Callable[[], list[bool]]:
    """Try a one-byte send under a limit for each count: does the user have at most so many?"""
    sends = []
    for count in counts:
        guest.limit_locked_memory((count + _PROBE_PAGES) * guest.page_size)
        arguments = (sock.fd, b".", 1, MSG_ZEROCOPY, address, len(address or b""))
        sends.append(guest.agent.submit("sendto", *arguments))
    guest.limit_locked_memory(LOCKED_MEMORY_LIMIT)
    return lambda: [send.status() != -errno.ENOBUFS for send in sends]


def _at_most(guest: Guest, uid: int | None, *counts: int) -> list[bool]:
    """On loopback, where each probe completes at once."""
    address = inet_address("127.0.0.1", 9)
    with acting_as(guest, uid), guest.initial_namespace.socket() as sock:
        sock.queue_option(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
        sock.queue_bind(address)
        fits = queue_probes(guest, sock, *counts, address=address)
    guest.agent.sync()
    return fits()
