"""The suite's tests, run one at a time and in any order, with a mutant switched on for each."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Generator
from types import SimpleNamespace
from typing import cast

import pytest

from zcbed.engine.worker import ALONE
from zcbed.errors import ZcbedError
from zcbed.guest.guest import Guest
from zcbed.guest.patience import Patience
from zcbed.kernel.model import Kernel
from zcbed.net.lab import GUEST_TROUBLE
from zcbed.options import SuiteOptions
from zcbed.plugin.judge import RESULT
from zcbed.plugin.selection import full_id
from zcbed.plugin.testbed import TESTBED, boot_arguments_of, cell_of
from zcbed.report.model import Result
from zcbed.resources import data_path

NO_MUTANT = 0
_SWITCH, _REACHED = "/sys/module/kernel/parameters/zcbed_mutant", "/proc/zcbed_reached"
_HANG_WAITS = 4
# These take seconds or minutes each.
_USUAL = "not races and not nested and not explore"


class _Forgetful(Patience):
    def end_test(self, *, failed: bool) -> None:
        super().end_test(failed=False)  # One mutant's symptom must not hurry the next.


class Suite:
    """A pytest plugin, which hands itself to `work` once the tests are collected."""

    def __init__(
        self, kernel: Kernel, keyword: str | None, work: Callable[["Suite"], None]
    ) -> None:
        self._kernel, self._work = kernel, work
        self.keyword = keyword
        self._guest: Guest | None = None
        self._boot_mutant = NO_MUTANT
        self.items: dict[str, pytest.Item] = {}
        self.last_place: tuple[tuple[str, ...], str] = ((), "")
        self.reached: set[int] = set()
        """By the last test that ran without a mutant."""
        self.reached_at_boot: set[int] = set()
        self.seconds = 0.0
        """Of the last test, without the making of its guest and path."""

    def carry_out(self) -> None:
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        root = data_path("")
        words = [f"--rootdir={root}", f"-k={self.keyword or _USUAL}"]
        words += ("--confcutdir", str(root / "guest-tests"))
        status = pytest.main([*ALONE, *words, str(root / "guest-tests")], [self])
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            raise ZcbedError(f"pytest ended with status {status}")

    def place(self, test: str) -> tuple[tuple[str, ...], str]:
        """Tests in one place share a guest and a path."""
        cell = cell_of(self.items[test])
        return boot_arguments_of(self.items[test]), cell.topology.name if cell else ""

    def run(
        self, test: str, mutant: int, wait: float | None = None, *, from_boot: bool = False
    ) -> Result:
        """`wait` is how many seconds the kernel has for what it owes."""
        item, lab = self.items[test], self._testbed.lab
        self._wait = wait or Patience().seconds
        boot_mutant = mutant if from_boot else NO_MUTANT
        if boot_mutant != self._boot_mutant:
            self._boot_mutant = boot_mutant
            arguments = (*self._spec.boot_arguments, f"zcbed_mutant={boot_mutant}")
            lab.spec = dataclasses.replace(self._spec, boot_arguments=arguments)
            self.discard_guest()
        self._mutant, self.last_place, self._start = mutant, self.place(test), time.monotonic()
        # This stands for a next test that shares no fixture, but can use the path again.
        following = SimpleNamespace(listchain=lambda: [item.session])
        if hasattr(item, "callspec"):
            following.callspec = item.callspec
        item.ihook.pytest_runtest_protocol(item=item, nextitem=cast(pytest.Item, following))
        self.seconds = round(time.monotonic() - self._start, 3)
        return item.stash[RESULT]

    @property
    def has_guest(self) -> bool:
        return self._testbed.lab.current_guest is not None

    def discard_guest(self) -> None:
        self._testbed.lab.discard_guest()

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        session.config.pluginmanager.unregister(name="zcbed.recorder")
        self._testbed = testbed = session.config.stash[TESTBED]
        testbed.options, testbed.active = SuiteOptions(slow=True), True
        testbed.kernel = self._kernel

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._testbed.require_tests(session)
        self.items = {full_id(item): item for item in session.items}
        self._testbed.lab.patience, self._spec = _Forgetful(), self._testbed.lab.spec
        self._work(self)
        return True

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        raise excinfo.value

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: "pytest.FixtureDef[object]"
    ) -> Generator[None, object, object]:
        """The guest and the path are set up without the mutant, and all else with it."""
        value = yield
        if fixturedef.argname == "trial":
            guest = self._testbed.lab.current_guest
            assert guest
            if guest is not self._guest:
                self._guest = guest
                self.reached_at_boot = self._take_reached(guest)
            elif not self._mutant:
                self._take_reached(guest)
            if self._mutant:
                guest.write(_SWITCH, str(self._mutant))
            guest.patience.seconds, self._start = self._wait, time.monotonic()
            guest.patience.hang_seconds = _HANG_WAITS * self._wait
        return value

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        lab = self._testbed.lab
        with contextlib.suppress(*GUEST_TROUBLE):
            if (guest := lab.current_guest) and self._mutant:
                guest.write(_SWITCH, str(NO_MUTANT))
            elif guest:
                self.reached = self._take_reached(guest)
        try:
            with pytest.MonkeyPatch.context() as patch:
                # The control shows whether a failure has harmed the path, and few do.
                patch.setattr(lab, "discard_path", lambda: None)
                return (yield)
        finally:
            usual = Patience()
            lab.patience.seconds, lab.patience.hang_seconds = usual.seconds, usual.hang_seconds
            if lab.current_guest and lab.current_guest.agent.channel.lost:
                lab.discard_guest()

    def _take_reached(self, guest: Guest) -> set[int]:
        return set(map(int, guest.read(_REACHED).split()))
