"""kmemleak: one scan for each guest, with each leak charged to the test that allocated it.

A scan takes as long as a hundred tests. But kmemleak dates every object, and we date every test.
"""

import bisect
import collections
import contextlib
from collections.abc import Iterator

import pytest

from zcbed.guest.debugfs import end_jiffy, find_leaks
from zcbed.guest.guest import Guest
from zcbed.kernel.decode import decode_splat
from zcbed.machine.splats import frames
from zcbed.net.lab import GUEST_TROUBLE, Lab
from zcbed.report.finding import Finding

_LOST = "kmemleak found memory that this test allocated and lost"


def has_kmemleak(lab: Lab) -> bool:
    config, arguments = lab.kernel.config or {}, " ".join(lab.spec.boot_arguments).split()
    if "DEBUG_KMEMLEAK" not in config or "kmemleak=off" in arguments:
        return False
    return "DEBUG_KMEMLEAK_DEFAULT_OFF" not in config or "kmemleak=on" in arguments


class Leaks:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self.periods: list[tuple[int, pytest.Item | None]] = []
        """The current guest's life so far: the last jiffy of its start-up, then of each test."""

    def end_period(self, item: pytest.Item | None) -> None:
        # A guest that has just died is the judge's to report.
        with contextlib.suppress(*GUEST_TROUBLE):
            if guest := self._lab.current_guest:
                self.periods.append((end_jiffy(guest), item))

    def scan(self, guest: Guest) -> Iterator[tuple[pytest.Item, list[Finding]]]:
        periods, self.periods = self.periods, []
        if len(periods) < 2:
            return
        try:
            leaks = find_leaks(guest, until=periods[-1][0])
        except GUEST_TROUBLE as error:
            cause = str(error).partition("\n")[0]
            self._lab.note(f"some tests were not checked for leaks: {cause}")
            return
        # Of the objects that one test got from one call chain, the first stands for all.
        by_period: dict[int, dict[tuple[str, ...], str]] = collections.defaultdict(dict)
        for leak in leaks:
            index = bisect.bisect_left(periods, leak.allocated, key=lambda period: period[0])
            by_period[index].setdefault(tuple(frames(leak.report)), leak.report)
        for index, (_, item) in enumerate(periods):
            reports = [decode_splat(guest.kernel, report) for report in by_period[index].values()]
            if item and reports:
                yield item, [Finding(kind="leak", message=_LOST, report=text) for text in reports]
            elif reports:
                self._lab.note(f"memory leaked before the guest's first test: {reports[0]}")
