"""Collect the results of a run, write its files, and set its exit status."""

import sys
from collections.abc import Generator, Sequence
from datetime import UTC, datetime
from typing import Any

import pytest

from zcbed.errors import ZcbedError
from zcbed.machine.virtme import qemu_version
from zcbed.plugin.testbed import Testbed
from zcbed.report.directory import claim_directory, make_directory, remove_earlier_run, write_run
from zcbed.report.model import KernelInfo, MachineInfo, Result, Run
from zcbed.report.text import failures, printable, summary


class Recorder:
    def __init__(self, testbed: Testbed) -> None:
        self._testbed = testbed
        self._started = datetime.now(UTC)
        self._results: list[Result] = []
        self._collected: dict[str, int] = {}
        self._places: dict[str, int] = {}
        self._machine: MachineInfo | None = None
        self._notes: dict[str, None] = {}
        self._files: dict[str, None] = {}
        self._run: Run | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        """An id or a -k that pytest cannot resolve is bad input like any other."""
        try:
            return (yield)
        except pytest.UsageError as error:
            if not self._testbed.active:
                raise
            problem = str(error.args[0]).partition("\n")[0]
            if problem.startswith("not found: "):
                problem = f"no test matches {problem.removeprefix('not found: ')}"
            self._testbed.refusal = self._testbed.refusal or ZcbedError(problem)
            return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """Refuse bad input before anything boots. Returning True runs no test."""
        testbed = self._testbed
        if not testbed.active or (session.testsfailed and not testbed.refusal):
            return None
        with testbed.refusing_bad_input():
            distributed = session.config.pluginmanager.has_plugin("dsession")
            if not testbed.refusal and not session.items and not distributed:
                raise ZcbedError(_nothing_selected(testbed))
            if not testbed.refusal and not session.config.option.collectonly:
                self._prepare()
        return True if testbed.refusal else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """What the lab knows travels in the report, which pytest-xdist can send home."""
        report = yield
        if report.when == "teardown" and (lab := self._testbed.started_lab):
            logs = [log.name for log in lab.console_logs]
            report.__dict__["zcbed_lab"] = (lab.accel, lab.network, lab.notes, logs)
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        """So that the order of the results does not depend on which worker was faster."""
        self._collected = {nodeid: index for index, nodeid in enumerate(ids)}

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if reason := getattr(node, "workeroutput", {}).get("shouldstop"):
            self._notes[reason] = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if fields := getattr(report, "zcbed_result", None):
            self._results.append(Result.model_validate(fields))
            self._places[fields["id"]] = self._collected.get(report.nodeid, 0)
            self._files |= dict.fromkeys(filter(None, [fields["pcap"]]))
        if self._machine and (lab := getattr(report, "zcbed_lab", None)):
            self._machine.accel, self._machine.network, notes, logs = lab
            self._notes |= dict.fromkeys(notes)
            self._files |= dict.fromkeys(logs)
        for fields in getattr(report, "zcbed_revised", ()):
            revised = Result.model_validate(fields)
            self._results = [revised if old.id == revised.id else old for old in self._results]
        self._files |= dict.fromkeys(getattr(report, "zcbed_files", ()))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        """pytest calls whatever fails outside the test's body an error, and nothing else."""
        return {"fail": ("failed", "F", "FAILED"), "error": ("error", "E", "ERROR")}.get(
            getattr(report, "zcbed_outcome", "")
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        self._conclude(session)
        yield
        # After all that pytest has to say, so that the verdict is the last line.
        terminal: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        if self._run and terminal:
            quiet = session.config.option.tbstyle == "no"
            for line in (*failures(self._run) * quiet, *summary(self._run)):
                terminal.write_line(line)

    def pytest_unconfigure(self) -> None:
        if self._testbed.refusal and not self._testbed.worker:
            print(f"zcbed: {printable(str(self._testbed.refusal))}", file=sys.stderr)

    def _conclude(self, session: pytest.Session) -> None:
        testbed = self._testbed
        testbed.close()
        if testbed.worker or not testbed.active:
            return
        if self._machine and not testbed.refusal:
            with testbed.refusing_bad_input():
                self._run = self.run_so_far(session)
                session.exitstatus = self._run.exit_status()
                if testbed.options.out:
                    write_run(testbed.options.out, self._run)
        if testbed.refusal or (session.exitstatus and not self._run):
            session.exitstatus = 2

    def _prepare(self) -> None:
        testbed = self._testbed
        out = None if testbed.worker else testbed.options.out
        if out:
            make_directory(out)
            testbed.config.add_cleanup(claim_directory(out))
        qemu = qemu_version(testbed.kernel)
        testbed.lab.check_bootable()
        if out:
            remove_earlier_run(out)
        self._machine = MachineInfo(qemu=qemu, append=" ".join(testbed.options.append))

    def run_so_far(self, session: pytest.Session) -> Run:
        testbed, notes, machine = self._testbed, list(self._notes), self._machine
        assert machine, "no test has started"
        notes += testbed.known_faults.vanished(testbed.kernel.version, self._results)
        if isinstance(session.shouldstop, str):
            notes.append(session.shouldstop)
        return Run(
            started=self._started,
            finished=datetime.now(UTC),
            kernel=KernelInfo.of(testbed.options.kernel, testbed.kernel),
            machine=machine,
            selected=session.testscollected,
            notes=notes,
            files=list(self._files),
            tests=sorted(self._results, key=lambda result: self._places[result.id]),
        )


RECORDER = pytest.StashKey[Recorder]()


def _nothing_selected(testbed: Testbed) -> str:
    keyword, topologies = testbed.config.option.keyword, testbed.options.topologies
    limits = [f"-k '{keyword}'"] * bool(keyword) + [f"--topology {name}" for name in topologies]
    return f"no test matches {' '.join(limits) or 'the selection'}"
