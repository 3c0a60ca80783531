"""Take the cells of a matrix to their results."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from zcbed.engine.dispatch import Job, dispatch
from zcbed.engine.hosts import Host, LocalHost
from zcbed.engine.plan import Plan
from zcbed.errors import ZcbedError
from zcbed.kernel.model import Kernel, KernelRequest, Progress
from zcbed.kernel.resolve import resolve
from zcbed.machine.virtme import qemu_version
from zcbed.matrix.file import Matrix, Variant
from zcbed.matrix.plan import Cell, describe_tests
from zcbed.matrix.shipping import ship
from zcbed.matrix.store import finished_cell, save_cell
from zcbed.options import NO_TOPOLOGY
from zcbed.report.journal import Entry
from zcbed.report.known_faults import KnownFaults
from zcbed.report.merge import join_runs, moved
from zcbed.report.model import KernelInfo, MachineInfo, Run
from zcbed.report.text import describe_counts
from zcbed.resources import digest

_IDLE_ROUNDS_LIMIT = 3
"""So many rounds in a row may lose their workers without finishing a cell."""


class Execution:
    def __init__(
        self, matrix: Matrix, cells: Sequence[Cell], out: Path, progress: Progress
    ) -> None:
        self._matrix, self._cells = matrix, cells
        self._out, self._progress = out, progress
        self._faults = KnownFaults(matrix.options.known_faults)
        self._kernels: dict[KernelRequest, Kernel] = {}
        self._inputs: dict[Cell, str] = {}
        self._done: dict[Cell, Run] = {}
        self.troubles: list[str] = []
        """Workers that were lost, or could not be used."""

    def run(self, local_workers: int, remotes: list[str]) -> None:
        for request in dict.fromkeys(cell.variant.request for cell in self._cells):
            self._obtain(request)
        idle_rounds = 0
        while (pending := self._pending()) and idle_rounds < _IDLE_ROUNDS_LIMIT:
            if not (hosts := [LocalHost()] * local_workers + self._muster(remotes, pending)):
                break
            variants = dict.fromkeys(cell.variant for cell in pending)
            # As few guests for each kernel as will keep all hosts busy to the end.
            few = len(variants) < 4 * len(hosts)
            guests = len(hosts) // math.gcd(len(variants), len(hosts)) if few else 1
            jobs = {variant: self._job(variant, guests) for variant in variants}
            dispatch(list(jobs.values()), hosts)
            for variant, job in jobs.items():
                self._conclude(variant, job)
            idle_rounds = idle_rounds + 1 if self._pending() == pending else 0
        for cell in pending:
            self._finish(cell, None, {}, (self.troubles or ["no worker reported it"])[-1])

    def runs(self) -> dict[str, Run]:
        """A cell that has not finished counts as selected, and has no results."""
        parts: dict[Variant, list[Run]] = {}
        for cell in self._cells:
            run = self._done.get(cell) or self._empty_run(cell)
            parts.setdefault(cell.variant, []).append(moved(run, cell.directory))
        runs = {variant: join_runs(group) for variant, group in parts.items()}
        for variant, run in runs.items():
            if kernel := self._kernels.get(variant.request):
                run.notes += self._faults.vanished(kernel.version, run.tests)
        return {variant.name: run for variant, run in runs.items()}

    def _pending(self, variant: Variant | None = None) -> list[Cell]:
        cells = (cell for cell in self._cells if variant in (None, cell.variant))
        return [cell for cell in cells if cell not in self._done]

    def _obtain(self, request: KernelRequest) -> None:
        cells = [cell for cell in self._cells if cell.variant.request == request]
        try:
            kernel = self._kernels[request] = resolve(request, self._progress)
        except ZcbedError as error:
            self._progress(f"{cells[0].variant.name}: {error}")
            for cell in cells:
                self._finish(cell, None, {}, str(error))
            return
        host = [self._matrix.options.accel]
        with contextlib.suppress(ZcbedError):  # Only remote workers may have a QEMU.
            host.append(qemu_version(kernel))
        for cell in cells:
            tests = describe_tests(self._matrix, cell)
            self._inputs[cell] = digest(tests, kernel.fingerprint, str(kernel.config_hash), *host)
            if run := finished_cell(self._out, cell, self._inputs[cell]):
                run.kernel = KernelInfo.of(request, kernel)
                self._enter(cell, run, " (kept from an earlier run)")

    def _muster(self, remotes: list[str], cells: Sequence[Cell]) -> list[Host]:
        """See that each one that answers has the kernels. The others are struck off."""
        hosts: list[Host] = []
        kernels = [self._kernels[cell.variant.request] for cell in cells]
        for typed in list(remotes):
            try:
                hosts.append(ship(typed, {k.fingerprint: k for k in kernels}, self._progress))
            except ZcbedError as error:
                remotes.remove(typed)
                self._note(f"the worker {typed} cannot be used: {error}")
        return hosts

    def _job(self, variant: Variant, guests: int) -> Job:
        matrix, cells = self._matrix, self._pending(variant)
        names = tuple(cell.topology for cell in cells)
        append = (variant.append,) if variant.append else ()
        options = replace(matrix.options, kernel=variant.request, append=append)
        plan = Plan(
            replace(options, topologies=names),
            matrix.keyword,
            matrix.tests,
            only=frozenset(test.id for cell in cells for test in cell.tests),
            jobs=min(guests, len(cells)),
            topologies={name: matrix.topologies[name] for name in names if name != NO_TOPOLOGY},
            faults=self._faults,
        )
        watch = functools.partial(self._watch, {cell.topology: cell for cell in cells})
        return Job(plan, lambda: self._kernels[variant.request], watch, fetch_files=True)

    def _watch(self, cells: Mapping[str, Cell], job: Job, entry: Entry) -> None:
        """Store each cell at once, so that no interruption loses it."""
        cell = cells[entry.result.topology or NO_TOPOLOGY]
        results = job.journal.results if job.journal else {}
        if not entry.provisional and all(test.id in results for test in reversed(cell.tests)):
            self._take(cell, job)

    def _conclude(self, variant: Variant, job: Job) -> None:
        for _, ending in job.losses:
            self._note(f"a batch was cut short: its worker {ending}")
        # What a lost worker has left is dealt again.
        if job.refusal or job.stopped or not job.losses:
            for cell in self._pending(variant):
                self._take(cell, job)

    def _take(self, cell: Cell, job: Job) -> None:
        if job.journal is None:
            return self._finish(cell, None, {}, job.refusal or "")
        run = job.journal.run()
        run.tests = [test for test in run.tests if (test.topology or NO_TOPOLOGY) == cell.topology]
        names = {name for test in run.tests for name in (test.console, test.pcap) if name}
        names.update([name for name in job.files if name.endswith(".log")][-1:])
        run.files, run.notes = sorted(names), list(job.journal.notes)
        files = {name: job.files[name] for name in names}
        return self._finish(cell, run, files, job.refusal or job.stopped or "")

    def _note(self, trouble: str) -> None:
        self.troubles.append(trouble)
        self._progress(trouble)

    def _finish(self, cell: Cell, run: Run | None, files: Mapping[str, bytes], why: str) -> None:
        """Each test that has no result becomes an error, for this reason."""
        whole = self._empty_run(cell)
        if run:
            whole = run.model_copy(update={"kernel": whole.kernel, "selected": whole.selected})
        ran = {test.id for test in whole.tests}
        spoiled = {"outcome": "error", "message": f"not run: {why or 'the run stopped'}"}
        whole.tests += [
            test.model_copy(update=spoiled) for test in cell.tests if test.id not in ran
        ]
        try:
            save_cell(self._out, cell, self._inputs.get(cell, ""), whole, files)
        except OSError as error:
            raise ZcbedError(f"cannot store a cell under {self._out}: {error}") from error
        self._enter(cell, whole)

    def _enter(self, cell: Cell, run: Run, remark: str = "") -> None:
        self._done[cell] = run
        place = f"[{len(self._done)}/{len(self._cells)}] {cell.variant.name}, {cell.topology}"
        self._progress(f"{place}: {describe_counts(run.counts())}{remark}")

    def _empty_run(self, cell: Cell) -> Run:
        request, now = cell.variant.request, datetime.now(UTC)
        kernel = self._kernels.get(request)
        return Run(
            started=now,
            finished=now,
            kernel=KernelInfo.of(request, kernel) if kernel else KernelInfo.unavailable(request),
            machine=MachineInfo(qemu="", append=cell.variant.append),
            selected=len(cell.tests),
            tests=[],
        )
