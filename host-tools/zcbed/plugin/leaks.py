"""kmemleak: one scan for each guest, with each leak charged to the test that allocated it.

A scan takes as long as a hundred tests. But kmemleak dates every object, and we date every test.
"""

import bisect
import collections
import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from zcbed.guest.debugfs import Leak, end_jiffy, find_leaks
from zcbed.guest.guest import Guest
from zcbed.kernel.decode import decode_splat
from zcbed.plugin.judge import RESULT, Judge
from zcbed.plugin.testbed import Testbed
from zcbed.plugin.watcher import GUEST_TROUBLE, GuestWatcher
from zcbed.report.model import Result
from zcbed.report.text import describe_failure, printable

_REPORTS_KEPT = 3


class Leaks(GuestWatcher):
    def __init__(self, testbed: Testbed, judge: Judge) -> None:
        super().__init__(testbed)
        self._judge = judge
        self._periods: list[tuple[int, pytest.Item | None]] = []
        """The current guest's life so far: the last jiffy of its start-up, then of each test."""
        self._unsent: list[Result] = []
        self._received: list[Result] = []

    def wanted(self) -> bool:
        config = self.testbed.kernel.config or {}
        arguments = " ".join(self.testbed.options.append).split()
        if "DEBUG_KMEMLEAK" not in config or "kmemleak=off" in arguments:
            return False
        return "DEBUG_KMEMLEAK_DEFAULT_OFF" not in config or "kmemleak=on" in arguments

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        if self.watching and not self._periods and (guest := self.testbed.lab.current_guest):
            self._end_period(guest, None)
        return (yield)

    def after_test(self, item: pytest.Item, guest: Guest) -> None:
        if self._periods:
            self._end_period(guest, item)

    def last_look(self, guest: Guest) -> None:
        lab, periods, self._periods = self.testbed.lab, self._periods, []
        if not any(item and item.stash[RESULT].outcome != "fail" for _, item in periods):
            return
        try:
            leaks = find_leaks(guest, until=periods[-1][0])
        except GUEST_TROUBLE as error:
            cause = str(error).partition("\n")[0]
            lab.note(f"some tests were not checked for leaks: {cause}")
            return
        by_period = collections.defaultdict(list)
        for leak in leaks:
            by_period[bisect.bisect_left(periods, leak.allocated, key=lambda p: p[0])].append(leak)
        # What comes after the last period belongs to the test that has lost this guest.
        for index, (_, item) in enumerate(periods):
            if item and by_period[index]:
                self._unsent += self._charge(item, by_period[index])
        if early := by_period[0]:
            first = decode_splat(guest.kernel, early[0].report)
            lab.note(f"{_count(early)} leaked before the guest's first test: {first}")

    def add_findings(self, report: pytest.TestReport) -> None:
        report.__dict__["zcbed_revised"] = [result.model_dump() for result in self._unsent]
        self._unsent.clear()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._received += map(Result.model_validate, getattr(report, "zcbed_revised", ()))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """pytest has shown these tests as passed. With `--tb=no`, the recorder tells of them."""
        if self.testbed.config.option.tbstyle != "no":
            for result in (result for result in self._received if result.outcome == "fail"):
                terminalreporter.write_line(printable(f"FAIL {result.id}"))
                terminalreporter.write_line(describe_failure(result))

    def _end_period(self, guest: Guest, item: pytest.Item | None) -> None:
        # A guest that has just died is the next test's to report, or the last look's.
        with contextlib.suppress(*GUEST_TROUBLE):
            self._periods.append((end_jiffy(guest), item))

    def _charge(self, item: pytest.Item, leaks: list[Leak]) -> Iterator[Result]:
        testbed, result = self.testbed, item.stash[RESULT].model_copy()
        if result.outcome == "fail":
            return
        result.message = f"kmemleak found {_count(leaks)} that this test allocated and lost"
        reports = "\n".join(leak.report for leak in leaks[:_REPORTS_KEPT])
        result.splat = decode_splat(testbed.kernel, reports)
        result.known_fault = testbed.known_faults.excuse(testbed.kernel.version, result)
        result.outcome = "known" if result.known_fault and not testbed.options.strict else "fail"
        self._judge.add_commands(item, result)
        yield result


def _count(leaks: list[Leak]) -> str:
    return f"{len(leaks)} object{'s' * (len(leaks) > 1)}"
