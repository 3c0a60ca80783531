"""Finished cells under --out, from which an interrupted matrix resumes."""

import contextlib
import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

from zcbed.matrix.plan import Cell
from zcbed.report.directory import stored_file, write_file
from zcbed.report.model import FORMAT_VERSION, Run

_CELL_FILE = "cell.json"


def save_cell(out: Path, cell: Cell, inputs: str, run: Run, files: Mapping[str, bytes]) -> None:
    """`inputs` is a digest of all that the results depend on."""
    directory = out / cell.directory
    directory.mkdir(parents=True, exist_ok=True)
    _, earlier = _read(directory)
    (directory / _CELL_FILE).unlink(missing_ok=True)
    for name in earlier.files if earlier else ():
        if path := stored_file(directory, name):
            path.unlink()
    for name, content in files.items():
        (directory / Path(name).name).write_bytes(content)
    stored = {"version": FORMAT_VERSION, "inputs": inputs, "run": run.model_dump(exclude_none=True)}
    write_file(directory / _CELL_FILE, json.dumps(stored, default=datetime.isoformat) + "\n")


def finished_cell(out: Path, cell: Cell, inputs: str) -> Run | None:
    """A cell with an error has no verdict yet, and is tried again."""
    stored_inputs, run = _read(out / cell.directory)
    if run is None or stored_inputs != inputs or run.counts()["error"]:
        return None
    return run if {test.id for test in run.tests} == {test.id for test in cell.tests} else None


def _read(directory: Path) -> tuple[str, Run | None]:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads((directory / _CELL_FILE).read_bytes())
        if stored["version"] == FORMAT_VERSION:
            return stored["inputs"], Run.model_validate(stored["run"])
    return "", None
