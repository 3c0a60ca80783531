"""Record a failing test, shrink what it did, and prove the result."""

import contextlib
import dataclasses
import tempfile
from dataclasses import dataclass
from pathlib import Path

from zcbed.engine.local import carry_out, collect
from zcbed.engine.plan import Plan
from zcbed.errors import WAITED, ZcbedError
from zcbed.export import shrink
from zcbed.export.recorder import Recorder, Recording
from zcbed.export.script import Script
from zcbed.export.subject import Subject
from zcbed.export.trials import Bench, Ending
from zcbed.kernel.model import Kernel, KernelRequest, Progress
from zcbed.kernel.resolve import resolve
from zcbed.kernel.series import base_request
from zcbed.machine.fabric import NicModel
from zcbed.machine.splats import last_lines, signature
from zcbed.net.lab import Lab, checked_machine
from zcbed.report.model import Result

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


def export(plan: Plan, sound: KernelRequest | None, progress: Progress) -> Export:
    """The program must pass on `sound`. Without one, the base of a patch serves if it passes."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        result, recording = _record(plan, Path(scratch, "recordings"), progress)
        options, topology = plan.options, recording.topology
        kernel = resolve(options.kernel, progress)
        other = sound or (base_request(options.kernel) if options.kernel.patches else None)
        subject = _subject(result, recording, kernel)

        def bench(name: str, its_kernel: Kernel) -> Bench:
            machine = checked_machine(options)
            lab = stack.enter_context(Lab(its_kernel, machine, filter(None, [topology])))
            return Bench(lab, subject, Path(scratch, name))

        faulty = bench("faulty", kernel)
        control = bench("sound", resolve(other, progress)) if other else None
        trials = _Trials(faulty, control, recording)
        if objection := trials.begin():
            if sound:
                raise ZcbedError(f"--sound {sound.spec} does not pass either:\n{objection}")
            progress("without the patch, the program does not pass either")
        progress("shrinking")
        for script in dict.fromkeys([trials.shortest(), trials.first]):
            progress("running it in a new guest, without the agent")
            if (ending := faulty.prove(script)).symptom == trials.symptom:
                release = trials.sound.lab.kernel.release if trials.sound else None
                return Export(script, subject, ending.output, recording.calls, release)
        raise _does_not_fail(ending)


def _first_failing(plan: Plan, progress: Progress) -> Plan:
    """Of several tests, one that fails, and if possible not by a known fault."""
    if len(tests := collect(plan)) == 1:
        return plan
    progress(f"looking for a failure among {len(tests)} tests")
    results = carry_out(dataclasses.replace(plan, stop_at_failure=True), progress)[0].tests
    for outcome in ("fail", "known", "error"):
        if found := [result.id for result in results if result.outcome == outcome]:
            return dataclasses.replace(plan, only=frozenset(found[:1]))
    raise ZcbedError(f"none of the {len(tests)} tests fails on this kernel: nothing to export")


def _record(plan: Plan, file: Path, progress: Progress) -> tuple[Result, Recording]:
    plan, recorder = _first_failing(plan.loaded(), progress), Recorder(file)
    [result] = carry_out(dataclasses.replace(plan, plugins=(recorder,)), progress)[0].tests
    if result.outcome == "pass":
        raise ZcbedError(f"{result.id} passes on this kernel: nothing to export")
    progress(f"recorded {result.id}")
    failures = [each for each in recorder.recordings() if each.finding.kind != "error"]
    if not failures:
        raise ZcbedError(f"{result.id} gives no verdict ({result.outcome}): {result.message}")
    # A new failure says more than a known one beside it.
    failures = [each for each in failures if not each.finding.known_fault] or failures
    assert plan.faults
    if unsafe := plan.faults.of_memory_safety() & {each.finding.known_fault for each in failures}:
        raise ZcbedError(
            f"'{min(unsafe)}' is a fault of memory safety, for which zcbed writes no reproducer;"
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
    def __init__(self, faulty: Bench, sound: Bench | None, recording: Recording) -> None:
        assert recording.script
        self.first = recording.script
        self.sound = sound
        self.symptom: object = None
        self._faulty = faulty
        self._recording = recording
        self._runs = 0

    def begin(self) -> str | None:
        """Try the script as it was recorded. Return its output if the sound kernel is not."""
        on_faulty, on_sound = self._run(self.first)
        self.symptom, report = on_faulty.symptom, self._recording.finding.report
        if not self.symptom or (report and self.symptom != {signature(report)}):
            raise _does_not_fail(on_faulty)
        if not (self.sound and on_sound) or on_sound.passed:
            return None
        self.sound.lab.discard_guest()
        self.sound = None
        return last_lines(on_sound.output, 6)

    def shortest(self) -> Script:
        topology = self._recording.topology
        nic = topology.file.nic if topology else None
        plain = nic is not None and nic.hardware == NicModel() and not nic.tx_ring
        checked = self.sound is not None
        stand_ins = shrink.stand_ins(self.first, checked=checked, plain_nic=plain)
        script = next(filter(self._is_as_good, stand_ins), self.first)
        script = shrink.shrunk(script, self._is_as_good, checked=checked)
        for bench in filter(None, (self._faulty, self.sound)):
            bench.lab.discard_guest()
        return script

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
