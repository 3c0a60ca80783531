"""The runs of one report: a single one, or one for each kernel of a matrix or a merge."""

import collections
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import pydantic

from zcbed.errors import ZcbedError
from zcbed.report.model import FORMAT_VERSION, RESULTS_FILE, SIZE_LIMIT, Outcome, Result, Run
from zcbed.schema import Record, load_json


class MatrixInfo(Record):
    id: str
    """The same for all shards of one matrix and selection."""
    kernels: list[str]
    shards: int = pydantic.Field(ge=1, le=100_000)
    present: list[int]
    missing: list[int] = pydantic.Field(default_factory=list)
    """The shards that a merge lacks. One shard on its own lacks none."""


@dataclass
class RunSet:
    runs: dict[str, Run]
    """By the name of the kernel."""
    matrix: MatrixInfo | None = None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, run: Run) -> "RunSet":
        return cls({run_name(run): run})

    @property
    def plain(self) -> bool:
        """Whether a test's id alone is unique, also in any later merge."""
        return self.matrix is None and len(self.runs) == 1

    @property
    def started(self) -> datetime:
        return min(run.started for run in self.runs.values())

    @property
    def finished(self) -> datetime:
        return max(run.finished for run in self.runs.values())

    @property
    def files(self) -> list[str]:
        return [name for run in self.runs.values() for name in run.files]

    def results(self) -> Iterator[tuple[str, Result]]:
        return ((name, result) for name, run in self.runs.items() for result in run.tests)

    def counts(self) -> collections.Counter[Outcome]:
        return collections.Counter(result.outcome for _, result in self.results())

    def gaps(self) -> list[str]:
        """Why the report is incomplete."""
        gaps = [
            f"{name} has results for {len(run.tests)} of {run.selected} tests"
            for name, run in self.runs.items()
            if len(run.tests) < run.selected
        ]
        if self.matrix and (missing := self.matrix.missing):
            shown = ", ".join(f"{index}/{self.matrix.shards}" for index in missing[:20])
            gaps.insert(0, f"missing {'shards' if len(missing) > 1 else 'shard'} {shown}")
        return gaps

    def as_json(self) -> Iterator[str]:
        """With a line for each test, so that no size needs much memory."""
        heads = {name: _fields(run, "tests") for name, run in self.runs.items()}
        head = next(iter(heads.values()))
        if not self.plain:
            head = {
                "version": FORMAT_VERSION,
                "started": self.started,
                "finished": self.finished,
                **({"matrix": _fields(self.matrix)} if self.matrix else {}),
                "notes": self.notes,
                "runs": [{"name": name, **fields} for name, fields in heads.items()],
            }
        # Unlike pydantic, `json` can write the surrogates that stand for a file name's odd bytes.
        yield json.dumps(head, indent=1, default=datetime.isoformat).removesuffix("\n}")
        yield ',\n "tests": ['
        for index, (name, result) in enumerate(self.results()):
            fields = _fields(result) if self.plain else {"run": name, **_fields(result)}
            yield f"{',' if index else ''}\n  {json.dumps(fields)}"
        yield "\n ]\n}\n"


def run_name(run: Run) -> str:
    kernel = run.kernel
    return kernel_name(kernel.spec, kernel.patches, kernel.profile, kernel.arch, run.machine.append)


def kernel_name(spec: str, patches: list[str], profile: str, arch: str, append: str) -> str:
    variants = [word for word in (profile, arch) if word not in ("default", "x86_64")]
    return " ".join([spec, *(f"+{patch}" for patch in patches), *variants, append]).strip()


def load_runs(directory: Path) -> RunSet:
    path = directory / RESULTS_FILE if directory.is_dir() else directory
    return load_json(path, FORMAT_VERSION, SIZE_LIMIT, _parse)


def load_run(directory: Path) -> Run:
    first, *others = load_runs(directory).runs.values()
    if others:
        raise ZcbedError(f"{directory} holds the results of several kernels")
    return first


class _Stored(Record):
    matrix: MatrixInfo | None = None
    notes: list[str] = pydantic.Field(default_factory=list)
    runs: list[dict[str, Any]] = pydantic.Field(min_length=1, fail_fast=True)
    tests: list[dict[str, Any]] = pydantic.Field(fail_fast=True)


def _parse(fields: Any) -> RunSet:
    if not (isinstance(fields, dict) and "runs" in fields):
        return RunSet.of(Run.model_validate(fields))
    stored = _Stored.model_validate(fields)
    runs = {str(head.get("name")): Run.model_validate(head | {"tests": []}) for head in stored.runs}
    for test in stored.tests:
        if (run := runs.get(str(test.get("run")))) is None:
            raise ValueError(f"the test {test.get('id')} belongs to none of the runs")
        run.tests.append(Result.model_validate(test))
    return RunSet(runs, stored.matrix, stored.notes)


def _fields(record: Record, *without: str) -> dict[str, Any]:
    return record.model_dump(exclude_none=True, exclude=set(without) or None)
