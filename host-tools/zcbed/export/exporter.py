"""Record a failing test, shrink what it did, and prove the result."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from zcbed.engine.local import carry_out, collect
from zcbed.engine.plan import Plan
from zcbed.errors import WAITED, ZcbedError
from zcbed.export import shrink
from zcbed.export.recorder import Recorder, Recording
from zcbed.export.script import Script
from zcbed.export.source import Subject
from zcbed.export.trials import Bench, Ending
from zcbed.kernel.model import Kernel, Progress
from zcbed.kernel.resolve import resolve
from zcbed.machine.fabric import NicModel
from zcbed.machine.splats import last_lines, signature
from zcbed.net.lab import Lab, checked_machine
from zcbed.report.model import Result
from zcbed.report.text import abridged

_RUNS, _RUNS_FOR_A_BOOT = 24, 5


@dataclass(frozen=True)
class Export:
    script: Script
    subject: Subject
    output: str
    """Of run.sh, in a guest without the agent."""
    recorded_calls: int
    sound_release: str | None
    """Of the kernel on which it has passed."""


def export(plan: Plan, find_sound: Callable[[], Kernel | None], progress: Progress) -> Export:
    """`find_sound` gives a kernel that may well pass the test."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        result, recording = _record(plan, Path(scratch, "recordings"), progress)
        options, topology = plan.options, recording.topology
        kernel, sound = resolve(options.kernel, progress), find_sound()
        subject = _subject(result, recording, kernel)

        def bench(name: str, its_kernel: Kernel) -> Bench:
            machine = checked_machine(options.accel, options.append)
            lab = stack.enter_context(Lab(its_kernel, machine, filter(None, [topology])))
            return Bench(lab, subject, Path(scratch, name))

        faulty = bench("faulty", kernel)
        trials = _Trials(faulty, bench("sound", sound) if sound else None, recording, progress)
        for script in dict.fromkeys(reversed(trials.shortened())):
            progress("running it in a new guest, without the agent")
            if (ending := faulty.prove(script)).symptom == trials.symptom:
                release = trials.sound.lab.kernel.release if trials.sound else None
                return Export(script, subject, ending.output, recording.calls, release)
        raise _does_not_fail(ending)


def _record(plan: Plan, file: Path, progress: Progress) -> tuple[Result, Recording]:
    plan = plan.loaded()
    if len(tests := collect(plan)) != 1:
        names = abridged([test.id.rpartition("::")[2] for test in tests])
        raise ZcbedError(f"export takes one test, and this names {len(tests)}: {names}")
    recorder = Recorder(file)
    [result] = carry_out(dataclasses.replace(plan, plugins=(recorder,)), progress)[0].tests
    if result.outcome == "pass":
        raise ZcbedError(f"{result.id} passes on this kernel, so there is nothing to export")
    failures = [each for each in recorder.recordings() if each.finding.kind != "error"]
    if not failures:
        raise ZcbedError(f"{result.id} gives no verdict ({result.outcome}): {result.message}")
    # A new failure says more than a known one beside it.
    failures = [each for each in failures if not each.finding.known_fault] or failures
    assert plan.faults
    if unsafe := [name for each in failures if (name := each.finding.known_fault) in ()]:
        raise ZcbedError(
            f"'{unsafe[0]}' is a fault of memory safety, for which zcbed writes no reproducer;"
            " see docs/findings.md"
        )
    recording = next((each for each in failures if each.script), failures[0])
    if not recording.script:
        raise ZcbedError(f"no program can carry this test: it {recording.obstacle}")
    return result, recording


def _subject(result: Result, recording: Recording, kernel: Kernel) -> Subject:
    finding, topology = recording.finding, recording.topology
    complaint = WAITED.sub("", finding.headline).strip()
    return Subject(
        test=result.id.rpartition("/")[2],
        promise=result.promise or "",
        complaint="" if complaint.startswith("assert ") else complaint[:200],
        release=kernel.release,
        boot_arguments=recording.boot_arguments,
        modules=recording.modules,
        namespaces=recording.namespaces,
        topology=topology,
    )


def _does_not_fail(ending: Ending) -> ZcbedError:
    return ZcbedError(
        f"as a program, the test does not fail in the same way:\n{last_lines(ending.output, 6)}"
    )


class _Trials:
    def __init__(
        self, faulty: Bench, sound: Bench | None, recording: Recording, progress: Progress
    ) -> None:
        assert recording.script
        self._faulty, self.sound = faulty, sound
        self._script, self._recording = recording.script, recording
        self._progress = progress
        self._runs = 0
        self.symptom: object = None

    def shortened(self) -> list[Script]:
        """The script as it was recorded, and at its shortest."""
        first, topology = self._script, self._recording.topology
        on_faulty, on_sound = self._run(first)
        self.symptom = on_faulty.symptom
        report = self._recording.finding.report
        if not self.symptom or (report and self.symptom != {signature(report)}):
            raise _does_not_fail(on_faulty)
        if on_sound and not on_sound.passed:
            assert self.sound
            self._progress(
                f"Linux {self.sound.lab.kernel.release} does not pass the program either"
            )
            self.sound.lab.discard_guest()
            self.sound = None
        nic = topology.file.nic if topology else None
        plain = nic is not None and nic.hardware == NicModel() and not nic.tx_ring
        checked = self.sound is not None

        def rewired(script: Script) -> Script:
            others = shrink.stand_ins(script, checked=checked, plain_nic=plain)
            return next(filter(self._is_as_good, others), script)

        self._progress("shrinking")
        shortest = shrink.shrunk(rewired(first), self._is_as_good, checked=checked)
        for bench in filter(None, (self._faulty, self.sound)):
            bench.lab.discard_guest()
        return [first, shortest]

    def _is_as_good(self, script: Script) -> bool:
        self._runs += 1
        if self._runs + _RUNS_FOR_A_BOOT * (self._faulty.boots - 1) > _RUNS:
            return False
        on_faulty, on_sound = self._run(script, hasty=True)
        return on_faulty.symptom == self.symptom and (on_sound is None or on_sound.passed)

    def _run(self, script: Script, *, hasty: bool = False) -> tuple[Ending, Ending | None]:
        on_faulty = self._faulty.start(script, hasty=hasty)
        on_sound = self.sound.start(script, hasty=hasty) if self.sound else None
        return on_faulty(), on_sound() if on_sound else None
