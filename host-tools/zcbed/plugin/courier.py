"""Put all that a test has shown into its last report, which can travel to another process."""

from collections.abc import Generator

import pytest

from zcbed.guest.debugfs import gcov_counters
from zcbed.guest.guest import Guest
from zcbed.kernel.gcov import LineHits, add_hits
from zcbed.net.lab import GUEST_TROUBLE
from zcbed.plugin.judge import RESULT, Judge
from zcbed.plugin.leaks import Leaks, has_kmemleak
from zcbed.plugin.testbed import Testbed, uses_testbed
from zcbed.report.journal import Entry
from zcbed.report.model import Result


class Courier:
    """It also takes from each guest, before that ends, its leaks and its line counters."""

    def __init__(self, testbed: Testbed, judge: Judge) -> None:
        self._testbed, self._judge = testbed, judge
        self._leaks: Leaks | None = None
        self._current: pytest.Item | None = None
        """The test that is ending, until its end is dated."""
        self._revised: list[Result] = []
        self._hits: LineHits = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if uses_testbed(item) and not (lab := self._testbed.lab).before_discard:
            lab.before_discard.append(self._last_look)
            if has_kmemleak(lab):
                self._leaks = leaks = Leaks(lab)
                lab.after_boot.append(lambda: leaks.end_period(None))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        self._current = item
        try:
            return (yield)
        finally:
            self._end_period()
            if nextitem is None:
                self._testbed.close()  # While there still is a report to come.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "teardown" and (result := item.stash.get(RESULT, None)):
            entry = Entry(result=result, revised=self._revised, hits=self._hits)
            self._revised, self._hits = [], {}
            entry.provisional = self._leaks is not None
            entry.stop = stop if isinstance(stop := item.session.shouldstop, str) else None
            if lab := self._testbed.started_lab:
                entry.accel, entry.network, entry.notes = lab.accel, lab.network, lab.notes
                logs = (log.name for log in lab.console_logs)
                entry.files = [name for name in (result.pcap, *logs) if name]
            report.__dict__["zcbed_entry"] = entry.model_dump(exclude_defaults=True)
        return report

    def _end_period(self) -> None:
        item, self._current = self._current, None
        if item and self._leaks and self._leaks.periods:
            self._leaks.end_period(item)

    def _last_look(self, guest: Guest) -> None:
        """Must not raise: the guest may be dead already."""
        self._end_period()
        for item, findings in self._leaks.scan(guest) if self._leaks else ():
            self._judge.enter(item, findings)
            self._revised.append(item.stash[RESULT])
        try:
            if guest.kernel.coverage:
                add_hits(self._hits, guest.kernel.coverage, gcov_counters(guest))
        except GUEST_TROUBLE as error:
            self._testbed.lab.note(f"the coverage lacks the counters of a guest: {error}")
