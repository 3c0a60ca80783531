"""Audit each test, charge it with what it did to the guest, and decide its outcome."""

import contextlib
import inspect
import re
import shlex
from collections.abc import Generator

import pytest

from zcbed.errors import KernelFailure, MissingFeature, ZcbedError
from zcbed.guest.checks import Checks
from zcbed.guest.guest import KernelBug
from zcbed.guest.process import GuestError
from zcbed.kernel.decode import decode_splat
from zcbed.net.topology import shipped_names
from zcbed.net.wire import write_pcap
from zcbed.plugin.selection import full_id
from zcbed.plugin.testbed import Testbed, cell_of, uses_testbed
from zcbed.report.model import Outcome, Result
from zcbed.report.text import describe_failure
from zcbed.resources import digest

RESULT = pytest.StashKey[Result]()
_GUEST_TROUBLE = (KernelFailure, GuestError, ZcbedError)
_SEVERITY: tuple[Outcome, ...] = ("pass", "skip", "known", "error", "fail")
_MESSAGE_LIMIT, _TIMELINE_LIMIT, _PCAP_LIMIT = 8000, 100, 100
_LOST_GUEST_LIMIT = 20


class Judge:
    def __init__(self, testbed: Testbed) -> None:
        self._testbed = testbed
        self._pcaps = 0
        self._lost_guests = 0

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if not self._testbed.active:
            return (yield)
        item.stash[RESULT] = new_result(item)
        self._testbed.trial, self._testbed.check = None, Checks()
        try:
            return (yield)
        except _OUTCOME_EXCEPTIONS as error:
            self._clean_up_after(item, error)
            raise

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if not uses_testbed(item):
            return (yield)
        try:
            yield
            if trial := self._testbed.trial:
                trial.finish(audit=True)
            self._testbed.check.raise_first()
            if trial:
                trial.guest.check_health()
        except _OUTCOME_EXCEPTIONS as error:
            self._clean_up_after(item, error)
            raise

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        """A path's last test is charged with what goes wrong when it is taken down."""
        yield
        lab = self._testbed.started_lab
        if not lab or not lab.current_guest or not (path := lab.current_path):
            return
        following = cell_of(nextitem) if nextitem else None
        if path.spoiled or following is None or following.topology is not path.topology:
            try:
                lab.discard_path()
                lab.current_guest.check_health()
            except _GUEST_TROUBLE as error:
                self._clean_up_after(item, error)
                raise

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        error = call.excinfo
        if RESULT in item.stash and error and isinstance(error.value, _GUEST_TROUBLE):
            # pytest takes long to format a traceback that nobody will see.
            call.excinfo = _as_plain_failure()
        report = yield
        call.excinfo = error
        if RESULT not in item.stash:
            return report
        result = item.stash[RESULT]
        result.seconds = round(result.seconds + call.duration, 4)
        if error or not report.passed:
            self._enter(item, report, error)
        if call.when == "teardown":
            report.__dict__["zcbed_result"] = result.model_dump()
        return report

    def pytest_assertrepr_compare(self, op: str, left: object, right: object) -> list[str] | None:
        if not (self._testbed.active and op == "=="):
            return None
        if isinstance(left, bytes) and isinstance(right, bytes):
            pairs = enumerate(zip(left, right, strict=False))
            at = next((i for i, (a, b) in pairs if a != b), min(len(left), len(right)))
            return [
                f"{len(left)} bytes == {len(right)} bytes, but they differ from byte {at}: "
                f"{left[at : at + 12]!r} is not {right[at : at + 12]!r}"
            ]
        shown = f"{left!r} == {right!r}"
        return [shown] if len(shown) < 400 else None

    def _clean_up_after(self, item: pytest.Item, error: BaseException) -> None:
        """Keep the evidence, and leave nothing of this test for the next. May raise KernelBug."""
        lab, trial = self._testbed.started_lab, self._testbed.trial
        if lab is None:
            return
        result = item.stash[RESULT]
        result.console = lab.console_logs[-1].name if lab.console_logs else None
        guest = lab.current_guest
        if guest is None:
            if lab.boot_failed:
                item.session.shouldstop = "the kernel did not boot"
            return
        skipped = isinstance(error, MissingFeature | pytest.skip.Exception)
        if trial and not skipped:
            result.timeline = guest.timeline[-_TIMELINE_LIMIT:]
            self._save_pcap(result)

        bug = error if isinstance(error, KernelBug) else None
        sound = bug is None
        if sound:
            try:
                if trial:
                    trial.finish(audit=False)
                if not (skipped or self._is_known_fault(result, error)):
                    lab.discard_path()
            except _GUEST_TROUBLE:
                sound = False
            try:
                guest.check_health()
            except KernelBug as found:
                bug, sound = found, False
        if not sound:
            lab.discard_guest()
            self._lost_guests += 1
            if self._lost_guests >= _LOST_GUEST_LIMIT:
                item.session.shouldstop = f"{_LOST_GUEST_LIMIT} guests were lost"
        if bug and bug is not error:
            raise bug from error

    def _is_known_fault(self, result: Result, error: BaseException) -> bool:
        """The test was written for that failure, and leaves its path as fit as a pass would."""
        failure = result.model_copy(update={"message": str(error)})
        return bool(self._testbed.known_faults.excuse(self._testbed.kernel.version, failure))

    def _save_pcap(self, result: Result) -> None:
        out, wire = self._testbed.options.out, self._testbed.lab.wire
        if out and wire and result.topology and self._pcaps < _PCAP_LIMIT and wire.frames():
            self._pcaps += 1
            name = re.sub(r"[^\w.-]+", "-", result.id.partition("::")[2], flags=re.ASCII)
            result.pcap = f"{name[:150].strip('-')}-{digest(result.id)[:6]}.pcap"
            write_pcap(out / result.pcap, wire.frames())

    def _enter(
        self,
        item: pytest.Item,
        report: pytest.TestReport,
        error: pytest.ExceptionInfo[BaseException] | None,
    ) -> None:
        """Put a phase that did not pass into the result, and show it to pytest in our terms."""
        testbed, earlier = self._testbed, item.stash[RESULT]
        result = earlier.model_copy(update={"known_fault": None, "splat": None})
        result.outcome, result.message = _classify(item, report, error)
        result.message = result.message[:_MESSAGE_LIMIT]
        if error and isinstance(error.value, KernelBug):
            result.splat = decode_splat(testbed.kernel, error.value.log)
        if result.outcome == "fail":
            result.known_fault = testbed.known_faults.excuse(testbed.kernel.version, result)
            if result.known_fault and not testbed.options.strict:
                result.outcome = "known"
        if result.outcome != "skip":
            self.add_commands(item, result)

        if result.outcome in ("skip", "known"):
            report.outcome = "skipped"
            report.longrepr = (str(item.path), (item.location[1] or 0) + 1, result.message)
            if result.outcome == "known":
                report.wasxfail = result.known_fault or result.message
        else:
            report.outcome = "failed"
            report.__dict__.pop("wasxfail", None)
            report.longrepr = describe_failure(result)
        report.__dict__["zcbed_outcome"] = result.outcome
        if _SEVERITY.index(result.outcome) > _SEVERITY.index(earlier.outcome):
            for name, value in result:
                setattr(earlier, name, value)

    def add_commands(self, item: pytest.Item, result: Result) -> None:
        options, cell = self._testbed.options, cell_of(item)
        machine = options.machine_arguments()
        own_file = cell and cell.topology.source not in shipped_names()
        topology = ["--topology", cell.topology.source] if cell else []
        extra = ["--slow"] * bool(item.get_closest_marker("slow"))
        extra += ["--strict"] * bool(result.known_fault) + topology * bool(own_file)
        result.repeat = shlex.join(["zcbed", "run", *machine, *extra, result.id])
        if cell and re.search(r"\b(copied|zerocopy|ee_code)\b", result.message):
            axes = ["--protocol", cell.protocol] if cell.protocol else []
            axes += ["--family", cell.family] if cell.family else []
            result.explain = shlex.join(["zcbed", "explain", *machine, *topology, *axes])


_OUTCOME_EXCEPTIONS = (Exception, SystemExit, pytest.skip.Exception, pytest.fail.Exception)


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


def _classify(
    item: pytest.Item, report: pytest.TestReport, error: pytest.ExceptionInfo[BaseException] | None
) -> tuple[Outcome, str]:
    if error is None:
        return "fail", report.longreprtext  # A strict xfail that passed.
    value = error.value
    if isinstance(value, MissingFeature | pytest.skip.Exception):
        return "skip", str(value)
    if hasattr(report, "wasxfail") and not isinstance(value, KernelBug | ZcbedError):
        return "known", report.wasxfail or "marked xfail"
    if isinstance(value, ZcbedError):
        return "error", str(value)
    if not isinstance(value, AssertionError | GuestError | pytest.fail.Exception):
        with contextlib.suppress(AttributeError):
            return "error", value.formatrepr().errorstring  # type: ignore[attr-defined]
        return "error", f"{error.exconly()}{_place_in_test(item, error)}"
    what = value.what if isinstance(value, KernelBug) else str(value)
    return "fail", what + _place_in_test(item, error)


def _place_in_test(item: pytest.Item, error: pytest.ExceptionInfo[BaseException]) -> str:
    entries = [entry for entry in error.traceback if entry.path == item.path]
    if not entries:
        return ""
    source = " ".join(str(entries[-1].statement).split())
    return f"\nat {item.path.name}:{entries[-1].lineno + 1}: {source}"
