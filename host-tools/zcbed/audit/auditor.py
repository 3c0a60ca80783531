"""Run a program under each condition in turn."""

import contextlib
import os
import select
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from zcbed.audit.conditions import CONDITIONS, PROMPT, Condition, Holding, imposed
from zcbed.audit.copies import count_copies, counted
from zcbed.audit.events import Observation
from zcbed.audit.judge import KERNELS_FAULT, Judge, Take
from zcbed.audit.program import Program
from zcbed.audit.sites import Symbols
from zcbed.audit.stage import (
    as_text,
    environment,
    export_host,
    filled_in,
    in_host_root,
    mount_host,
    receiver,
)
from zcbed.errors import KernelFailure, MissingFeature, ZcbedError
from zcbed.explain.events import Event
from zcbed.explain.tracer import TRACEFS, Tracer, Untraceable
from zcbed.guest.arguments import Out, Struct, timespec
from zcbed.guest.boot import MachineSpec
from zcbed.guest.command import Command
from zcbed.guest.guest import Guest, KernelBug
from zcbed.guest.process import GuestError
from zcbed.guest.sockets import Descriptor
from zcbed.kernel.decode import decode_splat
from zcbed.net.lab import Lab
from zcbed.net.path import NetworkPath
from zcbed.net.topology import Topology
from zcbed.net.wire import Frame, write_pcap
from zcbed.report.finding import Finding, findings_in_log
from zcbed.report.journal import Entry
from zcbed.report.model import Result

# glibc's free() then writes over a buffer of up to 32 MiB, as its next owner would.
_MALLOC = (
    "glibc.malloc.perturb=219:glibc.malloc.tcache_count=0:glibc.malloc.mmap_threshold=0x2000000"
)
# LeakSanitizer needs ptrace for itself.
_SANITIZER = "detect_leaks=0:max_free_fill_size=33554432"
_SYSCTLS = {
    # Or a hold would cause ENOBUFS, which is another condition.
    "net.core.optmem_max": 1 << 30,
    # Each run finds the ports free that the last one used.
    "net.ipv4.tcp_max_tw_buckets": 0,
}
_LOG = "/run/zcbed-watcher.log"
_FILTER_OPTION = "SECCOMP_FILTER"
_MEMORY_MIB = 1024
_LOOK_SECONDS = 0.25
_CHUNK = 1 << 20
_WIRE_BYTES_KEPT = 64 << 20
_QUIET_MARGIN_MS = 10_000
_STALL_MS, _ATTEMPTS = 150, 3


def audit_machine(spec: MachineSpec) -> MachineSpec:
    return replace(spec, memory_mib=_MEMORY_MIB, qemu_arguments=tuple(export_host()))


class Auditor:
    def __init__(self, lab: Lab, topology: Topology, out: Path | None = None) -> None:
        self._lab, self._topology, self._out = lab, topology, out
        self._symbols = Symbols(lab.kernel.architecture)
        self._prepared: Guest | None = None

    def test_id(self, program: Program, condition: Condition) -> str:
        return f"audit::{program.name}[{self._topology.name}-{condition.name}]"

    def audit(self, program: Program) -> Iterator[Entry]:
        """Raise ZcbedError if the program gives the audit nothing to judge."""
        limit = int(program.seconds * 1000)
        usual, entry = self._entry(program, Take(PROMPT, limit, limit), None)
        seen, kinds = usual.seen, {finding.kind for finding in entry.result.every_finding()}
        if not seen.tried_zerocopy and kinds <= {"program", "error"}:
            raise ZcbedError(_nothing_to_judge(usual, entry.result))
        yield entry
        # A program that did not end gets less time to show its other mistakes.
        limit = 3 * limit if usual.ended else min(limit, max(limit // 10, 2000))
        quiet = 3 * seen.longest_quiet_ms + _QUIET_MARGIN_MS
        for condition in CONDITIONS:
            if condition is not PROMPT:
                yield self._entry(program, Take(condition, limit, quiet), usual)[1]

    def _entry(self, program: Program, blank: Take, usual: Take | None) -> tuple[Take, Entry]:
        lab, condition, start = self._lab, blank.condition, time.monotonic()
        result = Result(
            id=self.test_id(program, condition),
            outcome="pass",
            topology=self._topology.name,
            promise=f"The program uses zerocopy correctly when {condition.when}.",
        )
        for _ in range(_ATTEMPTS):
            take, notes = replace(blank, seen=Observation()), list[str]()
            try:
                kernels = self._perform(program, take, usual, notes)
            except MissingFeature as missing:
                if not usual:
                    raise
                result.outcome, result.message = "skip", str(missing)
                return take, Entry(result=result)
            found = Judge(take, usual or take, self._symbols, lab.kernel.architecture).findings()
            # A timeout of the program may have expired only because the host stood still.
            if kernels or not (found and take.ended) or take.seen.longest_stall_ms < _STALL_MS:
                break
        result.enter([*found, *kernels])
        result.timeline = list(take.seen.timeline)
        result.seconds = round(time.monotonic() - start, 3)
        notes += () if found or kernels else _caveats(take)
        files = []
        if result.findings and self._out:
            result.console = lab.console_logs[-1].name
            if take.frames:
                result.pcap = f"{program.name[:100]}-{condition.name}.pcap"
                write_pcap(self._out / result.pcap, list(take.frames))
                files.append(result.pcap)
        notes += lab.notes
        return take, Entry(
            result=result, accel=lab.accel, network=lab.network, notes=notes, files=files
        )

    def _perform(
        self, program: Program, take: Take, usual: Take | None, notes: list[str]
    ) -> list[Finding]:
        """Fill `take` in, and return what the kernel did wrong meanwhile."""
        lab = self._lab
        try:
            with lab.watching_health():
                path = self._path()
                if program.family not in path.families:
                    raise MissingFeature("the kernel lacks CONFIG_IPV6")
                with (
                    imposed(take.condition, path, usual.seen if usual else None) as options,
                    contextlib.nullcontext(None) if usual else _traced(path.guest, notes) as trace,
                    # Last, since it may have a time limit of its own.
                    receiver(path, program.peer, program.family) as peer,
                ):
                    options["tracing"] = "" if trace is None else TRACEFS
                    _watch(path, program, take, options)
                take.peer_output = peer.stdout + peer.stderr
                if not usual:
                    notes[:0] = count_copies(take.seen, trace or ())
        except (KernelFailure, GuestError) as failure:
            if lab.boot_failed:
                raise
            lab.discard_guest()
            if isinstance(failure, KernelBug):
                found = findings_in_log(failure.what, decode_splat(lab.kernel, failure.log))
            else:
                found = [Finding(kind="ledger", message=str(failure))]
            sends = counted(len(take.seen.sends), "zerocopy send")
            evidence = (
                f"{KERNELS_FAULT}; under the condition '{take.condition.name}', after {sends}"
            )
            return [finding.model_copy(update={"evidence": evidence}) for finding in found]
        return []

    def _path(self) -> NetworkPath:
        path = self._lab.path(self._topology)
        if self._prepared is not path.guest:
            self._prepared = path.guest
            mount_host(path)
            for namespace in (path.guest.initial_namespace, path.sender, path.peer):
                for name, value in _SYSCTLS.items():
                    # Older kernels have some only in the initial namespace.
                    with contextlib.suppress(GuestError):
                        namespace.sysctl(name)
                        namespace.set_sysctl(name, value)
        return path


@contextlib.contextmanager
def _traced(guest: Guest, notes: list[str]) -> Iterator[list[Event] | None]:
    """Where the copies are is worth knowing, but no reason to withhold a verdict."""
    try:
        tracer = Tracer(guest)
    except Untraceable as lack:
        notes.append(f"no copy was traced: {lack}")
        yield None
        return
    with tracer, contextlib.ExitStack() as recording:
        yield recording.enter_context(tracer.recording())
        try:
            recording.close()
        except ZcbedError as overflow:
            notes.append(f"no copy was traced: {overflow}")


def _watch(path: NetworkPath, program: Program, take: Take, options: dict[str, object]) -> None:
    guest, agent = path.guest, path.guest.agent
    options |= {
        "log": _LOG,
        "seccomp": int(_FILTER_OPTION in (guest.kernel.config or {})),
        "peer_may_talk": int(program.peer is not None),
        "limit_ms": take.limit_ms,
        "quiet_limit_ms": take.quiet_limit_ms,
    }
    argv = [program.argv[0], *(filled_in(word, path, program.family) for word in program.argv[1:])]
    variables = environment(path, program.family) | {"GLIBC_TUNABLES": _MALLOC}
    variables |= dict.fromkeys(("ASAN_OPTIONS", "LSAN_OPTIONS"), _SANITIZER)
    if path.wire:
        path.wire.clear()
    log = Descriptor(agent, agent.open(_LOG, os.O_RDWR | os.O_CREAT | os.O_TRUNC))
    watcher = path.sender.start(*in_host_root(argv, variables, options))
    kept: list[Frame] | None = None
    with log:
        for _ in _until_end(guest, watcher, take.limit_ms / 1000):
            # As it grows, since a crash of the kernel would take it along.
            while agent.call("read", log.fd, chunk := Out(_CHUNK, counted=True), _CHUNK):
                take.seen.feed(chunk.data)
            if path.wire:
                frames = path.wire.frames()
                take.frames = (kept or frames) if path.readable_on_wire else None
                if sum(len(frame.data) for frame in frames) > _WIRE_BYTES_KEPT:
                    kept = kept or frames
                    path.wire.clear()
    watcher.wait(check=False)
    if watcher.status:
        raise ZcbedError(f"the watcher ended with {watcher.status}: {as_text(watcher.stderr)}")


def _until_end(guest: Guest, command: Command, seconds: float) -> Iterator[None]:
    """Yield now and then, and last when the command has ended."""
    agent = guest.agent
    with Descriptor(agent, agent.call("pidfd_open", command.pid, 0)) as ended:
        for _ in range(int((2 * seconds + 4 * guest.patience.hang_seconds) / _LOOK_SECONDS)):
            entry = Struct("ihh", ended.fd, select.POLLIN, 0)
            done = agent.call("ppoll", entry, 1, timespec(_LOOK_SECONDS), None, 0)
            yield
            if done:
                return
    raise KernelFailure("the program does not end, not even when it is killed")


def _caveats(take: Take) -> Iterator[str]:
    """What a pass does not prove."""
    condition, seen = take.condition, take.seen
    if take.gave_up:
        said = as_text(seen.output).splitlines()[-1:]
        yield ": ".join([f"when a send was refused, {take.failure}", *said])
    if condition.refuses and not any(send.refused for send in seen.sends.values()):
        yield "no send could be refused, since none was charged to locked memory"
    if condition.holding == Holding.FIRST_ONLY and seen.overlapped and not seen.reordered:
        yield "no completion was seen to overtake another"


def _nothing_to_judge(take: Take, result: Result) -> str:
    failed = [send for send in take.seen.sends.values() if send.error]
    lines = ["the program made no zerocopy send"]
    if failed:
        lines[0] += f" that succeeded; {failed[0]} failed with {failed[0].error}"
    lines += (finding.happened for finding in result.every_finding())
    return "\n".join([*lines, *take.outputs])
