"""The `--out` directory. Files that no run of zcbed wrote are left alone."""

import contextlib
import fcntl
import json
import os
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.report.junit import junit_xml
from zcbed.report.ktap import ktap
from zcbed.report.model import RESULTS_FILE, Run, load_run


def _results_json(run: Run) -> str:
    # Unlike pydantic, `json` can write the surrogates that stand for a file name's odd bytes.
    return (
        json.dumps(run.model_dump(exclude_none=True), indent=1, default=datetime.isoformat) + "\n"
    )


_WRITERS = {RESULTS_FILE: _results_json, "junit.xml": junit_xml, "results.ktap": ktap}


def make_directory(directory: Path) -> None:
    if os.path.lexists(directory) and not os.path.isdir(directory):
        raise ZcbedError(f"--out {directory} is a file, not a directory")
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ZcbedError(f"cannot create --out {directory}: {error.strerror}") from error
    if not os.access(directory, os.W_OK | os.X_OK):
        raise ZcbedError(f"cannot write to --out {directory}")


def claim_directory(directory: Path) -> Callable[[], None]:
    """Keep other runs out, until the returned function is called or this process ends."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise ZcbedError(f"another run is writing to --out {directory}") from None
    except OSError:
        pass  # Some network file systems cannot lock a directory.
    return lambda: os.close(descriptor)


def remove_earlier_run(directory: Path) -> None:
    """Leave nothing that could be taken for a result of the run that is starting."""
    with contextlib.suppress(ZcbedError):
        for name in (*load_run(directory).files, *_WRITERS):
            path = directory / Path(name).name
            if path.is_file():
                path.unlink()


def write_file(path: Path, text: str) -> None:
    """Replace a file in one step, so that no reader sees half of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise ZcbedError(f"cannot write {path}: {error.strerror}") from error


def write_run(directory: Path, run: Run) -> None:
    for name, render in _WRITERS.items():
        write_file(directory / name, render(run))
