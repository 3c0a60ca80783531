"""`--coverage`: gather each guest's gcov counters, and report the lines that no test reached."""

from typing import Any

import pytest

from zcbed.guest.debugfs import gcov_counters
from zcbed.guest.guest import Guest
from zcbed.kernel.gcov import LineHits, add_hits
from zcbed.plugin.testbed import Testbed
from zcbed.plugin.watcher import GUEST_TROUBLE, GuestWatcher
from zcbed.report.coverage import (
    COVERAGE_FILE,
    Coverage,
    describe_functions,
    describe_patch,
    measure,
)
from zcbed.report.directory import write_file


class LineCoverage(GuestWatcher):
    def __init__(self, testbed: Testbed) -> None:
        super().__init__(testbed)
        self._unsent: LineHits = {}
        self._received: LineHits = {}
        self._coverage: Coverage | None = None

    def wanted(self) -> bool:
        return self.testbed.kernel.coverage is not None

    def last_look(self, guest: Guest) -> None:
        assert guest.kernel.coverage
        try:
            add_hits(self._unsent, guest.kernel.coverage, gcov_counters(guest))
        except GUEST_TROUBLE as error:
            self.testbed.lab.note(f"the coverage lacks the counters of a guest: {error}")

    def add_findings(self, report: pytest.TestReport) -> None:
        if self._unsent:
            report.__dict__["zcbed_hits"], self._unsent = self._unsent, {}
            report.__dict__["zcbed_files"] = [COVERAGE_FILE]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for file, lines in getattr(report, "zcbed_hits", {}).items():
            known = self._received.setdefault(file, {})
            known |= {number: ran or known.get(number, False) for number, ran in lines.items()}

    def pytest_sessionfinish(self) -> None:
        testbed = self.testbed
        if self._received and not testbed.worker and (sources := testbed.kernel.coverage):
            self._coverage = measure(sources, self._received, testbed.kernel.changed_lines)
            if testbed.options.out:
                text = self._coverage.model_dump_json(indent=1, exclude_none=True)
                write_file(testbed.options.out / COVERAGE_FILE, text + "\n")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if coverage := self._coverage:
            # Whoever tests a patch wants its lines, not a page about other code.
            functions = describe_functions(coverage, missed_lines=not coverage.patch)
            for line in (*functions, *describe_patch(coverage), ""):
                terminalreporter.write_line(line)
