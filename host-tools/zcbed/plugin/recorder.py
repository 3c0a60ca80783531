"""Under plain pytest: keep the run's journal, write its files, and set its exit status."""

import contextlib
import pickle
import sys
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from zcbed.machine.virtme import qemu_version
from zcbed.plugin.testbed import Testbed
from zcbed.report.directory import claimed, make_directory
from zcbed.report.journal import Entry, Journal
from zcbed.report.text import failures, printable, summary

_KERNEL_KEY = "zcbed_kernel"


class Recorder:
    def __init__(self, testbed: Testbed) -> None:
        self._testbed = testbed
        self._journal: Journal | None = None
        self._selected: Sequence[str] = ()
        self._ids: dict[str, str] = {}
        self._revised = False
        self._claim = contextlib.ExitStack()
        if pickled := getattr(testbed.config, "workerinput", {}).get(_KERNEL_KEY):
            testbed.refusal, testbed.kernel = pickle.loads(pickled)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Under pytest-xdist, the kernel is fetched or built once, for all workers."""
        testbed, kernel = self._testbed, None
        if testbed.active:
            with testbed.refusing_bad_input():
                if testbed.options.out:
                    make_directory(testbed.options.out)
                kernel = None if testbed.refusal else testbed.kernel
            node.workerinput[_KERNEL_KEY] = pickle.dumps((testbed.refusal, kernel))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._selected = ids

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """Refuse bad input before anything boots. Returning True runs no test."""
        testbed = self._testbed
        if not testbed.active or (session.testsfailed and not testbed.refusal):
            return None
        with testbed.refusing_bad_input():
            if not session.config.pluginmanager.has_plugin("dsession"):
                testbed.require_tests(session)
            if not (testbed.refusal or session.config.option.collectonly or testbed.worker):
                self._open()
                self._selected = [item.nodeid for item in session.items]
        return True if testbed.refusal else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._journal and (fields := getattr(report, "zcbed_entry", None)):
            self._journal.enter(entry := Entry.model_validate(fields))
            self._ids[report.nodeid] = entry.result.id
            self._revised |= bool(entry.revised)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        """pytest calls whatever fails outside the test's body an error, and nothing else."""
        return {"fail": ("failed", "F", "FAILED"), "error": ("error", "E", "ERROR")}.get(
            getattr(report, "zcbed_outcome", "")
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        testbed, journal, lines = self._testbed, self._journal, []
        testbed.close()
        if journal:
            with self._claim, testbed.refusing_bad_input():
                journal.selected = [self._ids.get(node, node) for node in self._selected]
                run = journal.store()
                session.exitstatus = run.verdict().exit_status
                # pytest has shown a test as passed whose leak was found later.
                untold = self._revised or session.config.option.tbstyle == "no"
                lines = [*journal.coverage, *(failures(run) if untold else ()), *summary(run)]
        refused = testbed.refusal or (session.exitstatus and not journal)
        if testbed.active and refused and not testbed.worker:
            session.exitstatus = 2
        yield
        # After all that pytest has to say, so that the verdict is the last line.
        terminal: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        for line in lines if terminal else ():
            terminal.write_line(line)

    def pytest_unconfigure(self) -> None:
        self._claim.close()
        if self._testbed.refusal and not self._testbed.worker:
            print(f"zcbed: {printable(str(self._testbed.refusal))}", file=sys.stderr)

    def _open(self) -> None:
        testbed = self._testbed
        if testbed.options.out:
            self._claim.enter_context(claimed(testbed.options.out))
        qemu = qemu_version(testbed.kernel)
        testbed.lab.check_bootable()
        self._journal = Journal(testbed.options, testbed.kernel, testbed.known_faults)
        self._journal.open(qemu)
