"""Join runs, cells or shards into one set of runs."""

import collections
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.report.directory import stored_file
from zcbed.report.model import KernelInfo, Result, Run
from zcbed.report.runset import MatrixInfo, RunSet, load_runs

Copies = dict[str, Path]
"""The logs and captures to copy, by their new names."""


def join_runs(parts: Sequence[Run]) -> Run:
    """Parts of a run on one kernel. The order of the result does not depend on theirs."""
    best = max(parts, key=lambda part: (bool(part.kernel.release), bool(part.machine.accel)))
    tests = sorted((result for part in parts for result in part.tests), key=_place)
    return Run(
        started=min(part.started for part in parts),
        finished=max(part.finished for part in parts),
        kernel=best.kernel,
        machine=best.machine,
        selected=sum(part.selected for part in parts),
        notes=_distinct(note for part in parts for note in part.notes),
        files=_distinct(name for part in parts for name in part.files),
        tests=tests,
    )


def moved(run: Run, directory: str) -> Run:
    """The same run, with its files in a subdirectory."""

    def move(result: Result) -> Result:
        names = {"console": result.console, "pcap": result.pcap}
        update = {key: f"{directory}/{name}" for key, name in names.items() if name}
        return result.model_copy(update=update) if update else result

    files = [f"{directory}/{name}" for name in run.files]
    return run.model_copy(update={"files": files, "tests": list(map(move, run.tests))})


def merge(directories: Sequence[Path]) -> tuple[RunSet, Copies]:
    sets = [load_runs(directory) for directory in directories]
    matrix = _common_matrix(directories, sets)
    parts: dict[str, list[Run]] = {name: [] for name in matrix.kernels} if matrix else {}
    sources: dict[str, dict[str, Path]] = collections.defaultdict(dict)
    copies: Copies = {}
    for number, (directory, results) in enumerate(zip(directories, sets, strict=True), 1):
        # A matrix gives each cell a directory, but every plain run has a console-1.log.
        prefix = "" if matrix or len(sets) == 1 else f"run-{number}"
        for name, run in results.runs.items():
            if matrix:
                _check_same_kernel(name, parts.get(name, []), run, directory)
            else:
                name = _free_name(name, parts, run)
            for result in run.tests:
                if (first := sources[name].setdefault(result.id, directory)) is not directory:
                    raise ZcbedError(f"{first} and {directory} both have {result.id} on {name}")
            home = directory if directory.is_dir() else directory.parent
            for file in run.files:
                if source := stored_file(home, file):
                    copies[str(Path(prefix, file))] = source
            parts.setdefault(name, []).append(moved(run, prefix) if prefix else run)
    runs = {name: join_runs(group) for name, group in parts.items() if group}
    return RunSet(runs, matrix, _distinct(note for one in sets for note in one.notes)), copies


def copy_files(copies: Copies, out: Path) -> None:
    for name, source in copies.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, out / name)


def _common_matrix(directories: Sequence[Path], sets: Sequence[RunSet]) -> MatrixInfo | None:
    first, holders = sets[0].matrix, dict[int, Path]()
    for directory, matrix in zip(directories, (one.matrix for one in sets), strict=True):
        if (matrix and matrix.id) != (first and first.id):
            raise ZcbedError(
                f"{directory} is from another matrix, selection or zcbed than {directories[0]}"
            )
        if matrix and first and matrix.shards != first.shards:
            raise ZcbedError(
                f"{directory} is one of {matrix.shards} shards, "
                f"and {directories[0]} one of {first.shards}"
            )
        for index in matrix.present if matrix else ():
            if (holder := holders.setdefault(index, directory)) is not directory:
                raise ZcbedError(f"{holder} and {directory} both hold shard {index}")
    if first is None:
        return None
    missing = [index for index in range(1, first.shards + 1) if index not in holders]
    return first.model_copy(update={"present": sorted(holders), "missing": missing})


def _check_same_kernel(name: str, earlier: list[Run], run: Run, directory: Path) -> None:
    """Two machines build a kernel with different fingerprints, so go by what it was made from."""

    def origin(kernel: KernelInfo) -> tuple[object, ...]:
        return kernel.release, kernel.commit, kernel.patches

    for other in earlier:
        known = other.kernel.release and run.kernel.release
        if known and origin(other.kernel) != origin(run.kernel):
            raise ZcbedError(f"in {directory}, {name} is another kernel than in an earlier shard")


def _free_name(name: str, parts: dict[str, list[Run]], run: Run) -> str:
    """One SPEC can name two kernels, as a tree does before and after an edit."""
    if name in parts and parts[name][0].kernel.fingerprint != run.kernel.fingerprint:
        return f"{name} {run.kernel.fingerprint[:8]}"
    return name


def _place(result: Result) -> tuple[bool, bool, str]:
    return result.topology is None, result.topology != "virtio", result.topology or ""


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))
