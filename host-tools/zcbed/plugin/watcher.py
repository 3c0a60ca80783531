"""The base of plugins that take something from each guest before it ends."""

from collections.abc import Generator

import pytest

from zcbed.errors import KernelFailure, ZcbedError
from zcbed.guest.guest import Guest
from zcbed.guest.process import GuestError
from zcbed.plugin.testbed import Testbed

GUEST_TROUBLE = (KernelFailure, GuestError, ZcbedError)


class GuestWatcher:
    """What it finds must travel in a test's report, which pytest-xdist can send home."""

    def __init__(self, testbed: Testbed) -> None:
        self.testbed = testbed

    def wanted(self) -> bool:
        raise NotImplementedError

    def last_look(self, guest: Guest) -> None:
        """Must not raise: the guest may be dead already."""
        raise NotImplementedError

    def after_test(self, item: pytest.Item, guest: Guest) -> None:
        """Called if the test's guest is still there."""

    def add_findings(self, report: pytest.TestReport) -> None:
        raise NotImplementedError

    @property
    def watching(self) -> bool:
        lab = self.testbed.started_lab
        return lab is not None and self.last_look in lab.before_discard

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            lab = self.testbed.started_lab
            if lab and not self.watching and self.wanted():
                lab.before_discard.append(self.last_look)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            if self.watching and (guest := self.testbed.lab.current_guest):
                self.after_test(item, guest)
                if nextitem is None:
                    self.testbed.close()  # While there still is a report to come.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "teardown" and self.watching:
            self.add_findings(report)
        return report
