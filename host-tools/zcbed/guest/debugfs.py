"""What the kernel's own checkers offer under debugfs: gcov's counters and kmemleak's reports."""

import os
import re
import time
from typing import NamedTuple

from zcbed.errors import ZcbedError
from zcbed.guest.arguments import Out
from zcbed.guest.guest import Guest
from zcbed.guest.process import GuestError

_DEBUGFS = "/sys/kernel/debug"
_KMEMLEAK = f"{_DEBUGFS}/kmemleak"
_MIN_AGE_SECONDS = 5  # MSECS_MIN_AGE in mm/kmemleak.c.


class Leak(NamedTuple):
    allocated: int
    """In jiffies."""
    report: str


def gcov_counters(guest: Guest) -> dict[str, bytes]:
    """The content of each .gcda, by its path."""
    _mount(guest)
    paths = guest.run("find", f"{_DEBUGFS}/gcov", "-name", "*.gcda").splitlines()
    return {path: guest.agent.read_bytes(path) for path in paths}


def end_jiffy(guest: Guest) -> int:
    """Return the current jiffy once it is over, so that no later allocation shares it."""
    current = _jiffies(guest)
    guest.patience.until(lambda: _jiffies(guest) > current, "the jiffies stand still")
    return current


def find_leaks(guest: Guest, until: int) -> list[Leak]:
    """Scan for the objects that were allocated up to the jiffy `until`, and are lost."""
    _mount(guest)
    # kmemleak reports an object only once it is old enough, and unchanged since an earlier scan.
    _scan(guest)
    per_second = int((guest.kernel.config or {})["HZ"])
    while (left := until + _MIN_AGE_SECONDS * per_second - _jiffies(guest)) >= 0:
        time.sleep((left + 1) / per_second)
    _scan(guest)
    if not guest.read(_KMEMLEAK):
        return []
    # A pointer that moved during the scan can be missed, but hardly twice.
    _scan(guest)
    return parse_leaks(guest.read(_KMEMLEAK))


def parse_leaks(listing: str) -> list[Leak]:
    reports = re.split(r"(?m)^(?=unreferenced object )", listing)[1:]
    dated = ((re.search(r", jiffies (\d+)", report), report) for report in reports)
    return [Leak(int(found[1]), report.rstrip()) for found, report in dated if found]


def _jiffies(guest: Guest) -> int:
    """The clock by which kmemleak dates an allocation."""
    agent, text = guest.agent, Out(1 << 16, counted=True)
    file = agent.open("/proc/timer_list")
    agent.post("read", file, text, text.size)
    agent.post("read", file, more := Out(1 << 16, counted=True), more.size)
    agent.call("close", file)
    found = re.search(rb"(?m)^jiffies: (\d+)", text.data + more.data)
    if found is None:
        raise ZcbedError("/proc/timer_list does not show the jiffies")
    return int(found[1])


def _scan(guest: Guest) -> None:
    agent = guest.agent
    file = agent.open(_KMEMLEAK, os.O_WRONLY)
    try:
        agent.submit("write", file, "scan", len("scan")).result(5 * guest.patience.hang_seconds)
    except GuestError as error:
        raise ZcbedError("kmemleak has turned itself off") from error
    agent.post("close", file)


def _mount(guest: Guest) -> None:
    # It fails if the guest's init has done it.
    guest.agent.submit("mount", "debugfs", _DEBUGFS, "debugfs", 0, None).status()
