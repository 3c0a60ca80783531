"""Take the cells of a matrix to their results."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.model import Kernel, KernelRequest, Progress
from zcbed.kernel.resolve import resolve
from zcbed.machine.virtme import qemu_version
from zcbed.matrix.batch import Batch, CellReport
from zcbed.matrix.farm import Farm
from zcbed.matrix.file import Matrix, Variant
from zcbed.matrix.plan import Cell, batches, describe_tests
from zcbed.matrix.store import finished_cell, save_cell
from zcbed.plugin.known_faults import KnownFaults
from zcbed.report.merge import join_runs, moved
from zcbed.report.model import KernelInfo, MachineInfo, Run
from zcbed.report.text import describe_counts
from zcbed.resources import digest

_IDLE_ROUNDS_LIMIT = 3
"""So many rounds in a row may lose their workers without finishing a cell."""


class Execution:
    def __init__(
        self, matrix: Matrix, cells: Sequence[Cell], accel: str, out: Path, progress: Progress
    ) -> None:
        self._matrix, self._cells, self._accel = matrix, cells, accel
        self._out, self._progress = out, progress
        self._kernels: dict[KernelRequest, Kernel] = {}
        self._inputs: dict[Cell, str] = {}
        self._done: dict[Cell, Run] = {}

    def run(self, farm: Farm) -> None:
        for request in dict.fromkeys(cell.variant.request for cell in self._cells):
            self._obtain(request)
        idle_rounds = 0
        while (pending := self._pending()) and idle_rounds < _IDLE_ROUNDS_LIMIT:
            kernels = [self._kernels[cell.variant.request] for cell in pending]
            if not (workers := farm.muster({kernel.fingerprint: kernel for kernel in kernels})):
                break
            groups = batches(pending, workers)
            farm.run(list(map(self._batch, groups)), functools.partial(self._receive, groups))
            idle_rounds = (idle_rounds + 1) * (self._pending() == pending)
        for cell in pending:
            self._finish(cell, None, {}, (farm.troubles or ["no worker reported it"])[-1])

    def runs(self) -> dict[str, Run]:
        """A cell that has not finished counts as selected, and has no results."""
        parts: dict[Variant, list[Run]] = {}
        for cell in self._cells:
            run = self._done.get(cell) or self._empty_run(cell)
            parts.setdefault(cell.variant, []).append(moved(run, cell.directory))
        runs = {variant: join_runs(group) for variant, group in parts.items()}
        known_faults = KnownFaults(self._matrix.options.known_faults)
        for variant, run in runs.items():
            if kernel := self._kernels.get(variant.request):
                run.notes += known_faults.vanished(kernel.version, run.tests)
        return {variant.name: run for variant, run in runs.items()}

    def _pending(self) -> list[Cell]:
        return [cell for cell in self._cells if cell not in self._done]

    def _obtain(self, request: KernelRequest) -> None:
        cells = [cell for cell in self._cells if cell.variant.request == request]
        try:
            kernel = self._kernels[request] = resolve(request, self._progress)
        except ZcbedError as error:
            self._progress(f"{cells[0].variant.name}: {error}")
            for cell in cells:
                self._finish(cell, None, {}, str(error))
            return
        host = [self._accel]
        with contextlib.suppress(ZcbedError):  # Only remote workers may have a QEMU.
            host.append(qemu_version(kernel))
        for cell in cells:
            tests = describe_tests(self._matrix, cell)
            self._inputs[cell] = digest(tests, kernel.fingerprint, str(kernel.config_hash), *host)
            if run := finished_cell(self._out, cell, self._inputs[cell]):
                run.kernel = KernelInfo.of(request, kernel)
                self._enter(cell, run, " (kept from an earlier run)")

    def _batch(self, cells: list[Cell]) -> Batch:
        matrix, variant = self._matrix, cells[0].variant
        names = tuple(cell.topology for cell in cells)
        append = (variant.append,) * bool(variant.append)
        options = replace(matrix.options, kernel=variant.request, accel=self._accel)
        return Batch(
            kernel=self._kernels[variant.request].fingerprint,
            options=replace(options, topologies=names, append=append),
            tests=matrix.tests,
            topologies={
                name: matrix.topologies[name] for name in names if name in matrix.topologies
            },
            known_faults=tuple(file.read_bytes() for file in matrix.options.known_faults),
            cells={cell.topology: [test.id for test in cell.tests] for cell in cells},
        )

    def _receive(self, groups: list[list[Cell]], index: int, report: CellReport) -> None:
        cell = next(cell for cell in groups[index] if cell.topology == report.topology)
        run = Run.model_validate(json.loads(report.run)) if report.run else None
        self._finish(cell, run, report.files, report.problem)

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
