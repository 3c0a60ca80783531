"""The `--out` directory. Files that no run of zcbed wrote are left alone."""

import contextlib
import fcntl
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.report.html import html_page
from zcbed.report.junit import junit_xml
from zcbed.report.ktap import ktap
from zcbed.report.markdown import markdown
from zcbed.report.model import RESULTS_FILE, Run
from zcbed.report.overview import Overview
from zcbed.report.runset import RunSet, load_runs
from zcbed.report.services import Publication, kcidb_json, nipa_json

PAGE_FILE = "report.html"
_REPORTS = (
    *(RESULTS_FILE, "junit.xml", "results.ktap"),
    *("nipa.json", "kcidb.json", "summary.md", PAGE_FILE),
)


def make_directory(directory: Path) -> None:
    if os.path.lexists(directory) and not os.path.isdir(directory):
        raise ZcbedError(f"--out {directory} is a file, not a directory")
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ZcbedError(f"cannot create --out {directory}: {error.strerror}") from error
    if not os.access(directory, os.W_OK | os.X_OK):
        raise ZcbedError(f"cannot write to --out {directory}")


@contextlib.contextmanager
def claimed(directory: Path) -> Iterator[Path]:
    """Make the directory, and keep other runs out of it."""
    make_directory(directory)
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot lock a directory.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ZcbedError(f"another run is writing to --out {directory}") from None
        yield directory
    finally:
        os.close(descriptor)


def stored_file(directory: Path, name: str) -> Path | None:
    """A file that results name. They may come from anywhere, so it must lie inside."""
    with contextlib.suppress(OSError, ValueError):
        path = directory / name
        plain = not Path(name).is_absolute() and ".." not in Path(name).parts
        if plain and path.resolve().is_relative_to(directory.resolve()) and path.is_file():
            return path
    return None


def remove_earlier_run(directory: Path, *, keep_files: bool = False) -> None:
    """Leave nothing that could be taken for a result of the run that is starting."""
    with contextlib.suppress(ZcbedError):
        files = load_runs(directory).files
        for name in _REPORTS if keep_files else (*files, *_REPORTS):
            if path := stored_file(directory, name):
                path.unlink()


def write_file(path: Path, text: str | Iterable[str]) -> None:
    """Replace a file in one step, so that no reader sees half of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.writelines([text] if isinstance(text, str) else text)
        partial.replace(path)
    except OSError as error:
        raise ZcbedError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_run(directory: Path, run: Run) -> None:
    write_reports(directory, Overview(RunSet.of(run)))


def write_reports(
    directory: Path, overview: Overview, publication: Publication | None = None
) -> None:
    results = overview.results
    write_file(directory / RESULTS_FILE, results.as_json())
    write_file(directory / "junit.xml", junit_xml(results))
    write_file(directory / "results.ktap", ktap(results))
    write_file(directory / "nipa.json", nipa_json(results, publication or Publication()))
    write_file(directory / "kcidb.json", kcidb_json(results))
    write_file(directory / "summary.md", markdown(overview))
    write_page(directory, overview)


def write_page(directory: Path, overview: Overview | None, **sections: object) -> None:
    locate = functools.partial(stored_file, directory)
    write_file(directory / PAGE_FILE, html_page(overview, locate, **sections))
