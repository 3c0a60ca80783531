"""Audit each test, and charge it with all that went wrong in its guest."""

import contextlib
import inspect
import re
import shlex
from collections.abc import Generator, Iterable, Iterator

import pytest

from zcbed.errors import ZcbedError
from zcbed.guest.channel import GuestLost
from zcbed.guest.checks import Checks, describe_comparison
from zcbed.guest.guest import KernelBug
from zcbed.net.lab import Lab
from zcbed.net.topology import shipped_names
from zcbed.net.wire import write_pcap
from zcbed.plugin.findings import SKIPS, findings_of
from zcbed.plugin.selection import full_id
from zcbed.plugin.testbed import Testbed, cell_of, uses_testbed
from zcbed.report.finding import Finding
from zcbed.report.model import Result
from zcbed.report.text import describe_failure
from zcbed.resources import digest

RESULT = pytest.StashKey[Result]()
_ENDINGS = (Exception, SystemExit, pytest.skip.Exception, pytest.fail.Exception)
_TIMELINE_LIMIT, _PCAP_LIMIT, _LOST_GUEST_LIMIT = 100, 100, 20


class Judge:
    def __init__(self, testbed: Testbed) -> None:
        self._testbed = testbed
        self._pcaps = self._lost_guests = 0
        self._guest_is_sound = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if not self._testbed.active:
            return (yield)
        item.stash[RESULT] = new_result(item)
        self._testbed.trial, self._testbed.check = None, Checks()
        with self._recording():
            return (yield)
        self._audit(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if not uses_testbed(item):
            return (yield)
        with self._recording():
            yield
        self._audit(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        """A path's last test is charged with what goes wrong when it is taken down."""
        lab = self._testbed.started_lab
        if lab is None:
            return (yield)
        with self._recording():
            yield
        result, guest, path = item.stash[RESULT], lab.current_guest, lab.current_path
        if guest and self._testbed.trial and result.findings:
            with self._recording():
                self._save_pcap(lab, result)
        following = cell_of(nextitem) if nextitem else None
        needed = path and following and following.topology is path.topology and not path.spoiled
        # A test was written for its known faults, and leaves its path as fit as a pass would.
        if path and self._guest_is_sound and (not needed or result.outcome in ("fail", "error")):
            self._guest_is_sound = False
            with self._recording():
                lab.discard_path()
                self._guest_is_sound = True
            self._check_health(lab)
        lab.patience.end_test(failed=result.outcome == "fail")
        if guest and guest.qemu.log_error:
            item.session.shouldstop = "--out cannot be written to"
            self._testbed.check.failures.append(ZcbedError(guest.qemu.log_error))
        if not self._guest_is_sound:
            self._replace_guest(lab, item.session)
        self._testbed.check.raise_first()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        error = call.excinfo
        ours = RESULT in item.stash and not item.get_closest_marker("xfail")
        if ours and error and isinstance(error.value, Exception):
            # pytest takes long to format a traceback that nobody will see.
            call.excinfo = _as_plain_failure()
        report = yield
        call.excinfo = error
        if RESULT in item.stash:
            result, check = item.stash[RESULT], self._testbed.check
            result.seconds = round(result.seconds + call.duration, 4)
            if error or not report.passed:
                failures, check.failures = check.failures, []
                self._enter_phase(item, report, failures or ([error.value] if error else []))
        return report

    def pytest_assertrepr_compare(self, op: str, left: object, right: object) -> list[str] | None:
        return [describe_comparison(left, right)] if self._testbed.active and op == "==" else None

    def enter(self, item: pytest.Item, findings: Iterable[Finding]) -> None:
        """Add findings to a test's result, each with the known fault that excuses it."""
        testbed, result, found = self._testbed, item.stash[RESULT], list(findings)
        for finding in [f for f in found if f.kind != "error" and not f.known_fault]:
            try:
                excuse = testbed.known_faults.excuse(testbed.kernel.version, result.id, finding)
                finding.known_fault = excuse
            except ZcbedError as error:
                found.append(Finding(kind="error", message=str(error)))
        result.enter(found, strict=testbed.options.strict)
        if result.findings:
            self._add_commands(item, result)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            yield
        except _ENDINGS as error:
            self._testbed.check.failures.append(error)

    def _audit(self, item: pytest.Item) -> None:
        """However the test has ended. pytest gets the first failure, and the result all."""
        lab, trial, check = self._testbed.started_lab, self._testbed.trial, self._testbed.check
        if lab and (guest := lab.current_guest) and (trial or check.failures):
            if trial:
                self._guest_is_sound = False
                with self._recording():
                    trial.finish()
                    self._guest_is_sound = trial.undone
            self._check_health(lab)
            if trial and not all(isinstance(failure, SKIPS) for failure in check.failures):
                item.stash[RESULT].timeline = guest.timeline[-_TIMELINE_LIMIT:]
        elif lab and lab.boot_failed:
            item.session.shouldstop = "the kernel did not boot"
        check.raise_first()

    def _check_health(self, lab: Lab) -> None:
        failures = self._testbed.check.failures
        try:
            lab.check_health()
        except KernelBug as bug:
            # That a call got no answer is told better by the kernel's last words.
            failures[:] = [*(f for f in failures if not isinstance(f, GuestLost)), bug]
        except ZcbedError as disturbance:
            failures[:] = [disturbance]  # Whatever the test missed, the kernel is not to blame.
            self._guest_is_sound = False
        self._guest_is_sound &= not any(isinstance(failure, KernelBug) for failure in failures)

    def _replace_guest(self, lab: Lab, session: pytest.Session) -> None:
        lab.discard_guest()
        self._guest_is_sound = True
        self._lost_guests += 1
        if self._lost_guests >= _LOST_GUEST_LIMIT:
            session.shouldstop = f"{_LOST_GUEST_LIMIT} guests were lost"

    def _save_pcap(self, lab: Lab, result: Result) -> None:
        out, wire = self._testbed.options.out, lab.wire
        if out and wire and result.topology and self._pcaps < _PCAP_LIMIT and wire.frames():
            self._pcaps += 1
            name = re.sub(r"[^\w.-]+", "-", result.id.partition("::")[2], flags=re.ASCII)
            result.pcap = f"{name[:150].strip('-')}-{digest(result.id)[:6]}.pcap"
            write_pcap(out / result.pcap, wire.frames())

    def _enter_phase(
        self, item: pytest.Item, report: pytest.TestReport, failures: list[BaseException]
    ) -> None:
        """Put a phase that did not pass into the result, and show it to pytest in our terms."""
        result, lab = item.stash[RESULT], self._testbed.started_lab
        found = [f for error in failures for f in findings_of(error, item, self._testbed.kernel)]
        if not failures:
            found = [Finding(kind="check", message=report.longreprtext)]  # A strict xfail passed.
        elif (
            hasattr(report, "wasxfail")
            and found
            and not isinstance(failures[0], KernelBug | ZcbedError)
        ):
            found[0].kind, found[0].known_fault = "check", report.wasxfail or "marked xfail"
        if not found and not result.findings:
            result.outcome, result.message = "skip", str(failures[0])
        elif lab and lab.console_logs:
            result.console = lab.console_logs[-1].name
        self.enter(item, found)

        report.__dict__.pop("wasxfail", None)
        report.__dict__["zcbed_outcome"] = result.outcome
        if result.outcome in ("fail", "error"):
            report.outcome, report.longrepr = "failed", describe_failure(result)
        else:
            report.outcome = "skipped"
            report.longrepr = (str(item.path), (item.location[1] or 0) + 1, result.message)
            if result.known_fault:
                report.wasxfail = result.known_fault

    def _add_commands(self, item: pytest.Item, result: Result) -> None:
        options, cell = self._testbed.options, cell_of(item)
        machine = options.machine_arguments()
        topology = ["--topology", cell.topology.source] if cell else []
        extra = ["--slow"] if item.get_closest_marker("slow") else []
        extra += ["--strict"] if result.known_fault else []
        extra += topology if cell and cell.topology.source not in shipped_names() else []
        result.repeat = shlex.join(["zcbed", "run", *machine, *extra, result.id])
        if cell and re.search(r"\b(copied|zerocopy|ee_code)\b", result.message):
            axes = ["--protocol", cell.protocol] if cell.protocol else []
            axes += ["--family", cell.family] if cell.family else []
            result.explain = shlex.join(["zcbed", "explain", *machine, *topology, *axes])


def new_result(item: pytest.Item) -> Result:
    cell = cell_of(item)
    promise = inspect.getdoc(getattr(item, "function", None)) if hasattr(item, "function") else ""
    return Result(
        id=full_id(item),
        outcome="pass",
        topology=cell.topology.name if cell else None,
        protocol=cell.protocol if cell else None,
        family=cell.family if cell else None,
        promise=" ".join((promise or "").partition("\n\n")[0].split()),
    )


def _as_plain_failure() -> pytest.ExceptionInfo[BaseException]:
    try:
        pytest.fail("", pytrace=False)
    except pytest.fail.Exception:
        return pytest.ExceptionInfo.from_current()
