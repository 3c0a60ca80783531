"""Run one test with the translators in place, and leave a script for its first failure."""

import pickle
import sys
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from zcbed.errors import WAITED, KernelFailure
from zcbed.export import blame
from zcbed.export.literals import string
from zcbed.export.script import Check, Claim, Script
from zcbed.export.tape import TAPE, WIRE, quietly, translates
from zcbed.export.values import WITNESS, Shown, callers
from zcbed.guest.checks import Checks
from zcbed.guest.guest import KernelBug
from zcbed.net.lab import Lab
from zcbed.net.topology import Topology
from zcbed.plugin import findings as findings_module
from zcbed.plugin.testbed import TESTBED, boot_arguments_of, cell_of
from zcbed.report.finding import Finding

STEPS_LIMIT = 2000
_KERNEL_LOG = TAPE.define("kmsg", "kernel_log()")


@dataclass
class Recording:
    finding: Finding
    script: Script | None = None
    obstacle: str | None = None
    """Why there is no script: it continues "the test"."""
    topology: Topology | None = None
    boot_arguments: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ()
    calls: int = 0


@dataclass(eq=False)
class Recorder:
    """A pytest plugin, which a worker gets with its plan."""

    file: Path
    _failures: list[tuple[Finding, Check | None]] = field(default_factory=list)

    def recordings(self) -> list[Recording]:
        """One for each finding."""
        found: list[Recording] = pickle.loads(self.file.read_bytes())
        return found

    def pytest_configure(self) -> None:
        from zcbed.export import calls, network, sockets, uring, vhost  # noqa: F401

        _listen_for_failures(self._failures)

    def pytest_assertrepr_compare(self, op: str, left: object, right: object) -> None:
        frame = sys._getframe()
        while frame.f_back and not frame.f_globals.get("@py_builtins"):
            frame = frame.f_back
        if op in ("==", "is"):
            shown = Shown(left, right)
            shown.lines = callers(frame)
            WITNESS.note(shown)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        lab: Lab = item.config.stash[TESTBED].lab
        lab.after_boot.append(lambda: setattr(WITNESS, "muted", False))
        try:
            return (yield)
        finally:
            self.file.write_bytes(
                pickle.dumps([_recording(item, *each) for each in self._failures])
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        WITNESS.muted = True


def _listen_for_failures(failures: list[tuple[Finding, Check | None]]) -> None:
    @translates(Checks, "equal")
    def equal(
        compare: Callable[[], bool], _: Checks, got: object, wanted: object, *__: str
    ) -> bool:
        if quietly(lambda: got != wanted):
            WITNESS.note(Shown(got, wanted))
        return compare()

    @translates(Checks, "__exit__")
    def record(leave: Callable[[], bool], _: Checks, kind: Any, error: Any, trace: Any) -> bool:
        if kept := leave():
            vars(error)["check"] = _check_of(error)  # Before a loop comes by the same line again.
        return kept

    def complain(error: KernelFailure, *arguments: Any) -> None:
        AssertionError.__init__(error, *arguments)
        frame, line = next(iter(callers(sys._getframe()).items()))
        check = quietly(lambda: TAPE.promise(str(error)))
        if WAITED.search(str(error)):
            check, TAPE.unmet = check or TAPE.unmet, None
        elif not WITNESS.muted:
            check = check or blame.check_of_raise(frame, line)
        vars(error)["check"] = check

    KernelFailure.__init__ = complain  # type: ignore[assignment, method-assign]

    @translates(findings_module, "findings_of", always=True)
    def enter(find: Callable[[], list[Finding]], error: BaseException, *_: object) -> Any:
        found = quietly(find)
        for finding in found:
            logged = isinstance(error, KernelBug)
            failures.append((finding, _check_of_log(finding) if logged else _check_of(error)))
        return found


def _check_of(error: BaseException) -> Check | None:
    if "check" in vars(error) or not isinstance(error, AssertionError):
        check: Check | None = vars(error).get("check")
        return check
    places, trace = [], error.__traceback__
    while trace:
        if trace.tb_frame in callers(trace.tb_frame):
            places.append((trace.tb_frame, trace.tb_lineno))
        trace = trace.tb_next
    return quietly(lambda: blame.check_of_assertion(*places[-1])) if places else None


def _check_of_log(finding: Finding) -> Check | None:
    """Any program may be asked not to provoke a report."""
    if finding.kind == "leak" or not finding.report:
        return None
    TAPE.settle()
    word = finding.headline.split()[0]
    return Check((Claim(f"logged({_KERNEL_LOG}, {string(word)})", "==", "0", TAPE.position),), True)


def _recording(item: pytest.Item, finding: Finding, check: Check | None) -> Recording:
    cell = cell_of(item)
    recording = Recording(
        finding,
        topology=cell.topology if cell else None,
        boot_arguments=boot_arguments_of(item),
        modules=tuple(TAPE.modules),
        namespaces=tuple(TAPE.namespaces),
        calls=sum(not step.inert for step in TAPE.steps),
    )
    steps = TAPE.steps
    script = Script.ending_in(check, steps, TAPE.nic_namespace) if check else None
    obstacles = [s.text for s in (script.steps if script else steps) if s.role == "obstacle"]
    if obstacles or not script:
        lost = "checks something that export cannot trace to an answer of the kernel"
        recording.obstacle = next(iter(obstacles), WIRE if TAPE.saw_the_wire else lost)
    elif len(script.steps) > STEPS_LIMIT:
        recording.obstacle = f"makes {len(script.steps)} calls, and the limit is {STEPS_LIMIT}"
    else:
        recording.script = script
    return recording
