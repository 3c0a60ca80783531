"""The series in vm/patches/, which `--patch` knows by name."""

from collections.abc import Iterable
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.resources import data_path

BASE_VERSION = "6.12"
BASE = f"debian-source:{BASE_VERSION}"


def shipped_series() -> dict[str, Path]:
    return {entry.name: entry for entry in data_path("vm/patches").glob("*/")}


def find_series(argument: str) -> Path | None:
    """A file or directory of that name comes first."""
    if argument and Path(argument).expanduser().exists():
        return None
    return shipped_series().get(argument.strip().lower())


def base_fragments(arguments: Iterable[str]) -> tuple[str, ...]:
    """The options that the series among these `--patch` arguments need, but do not add."""
    files = (series / "base.config" for series in map(find_series, arguments) if series)
    return tuple(str(file) for file in files if file.is_file())


def refuse_base(arguments: Iterable[str], misfit: str) -> None:
    """If a shipped series is among these `--patch` arguments, say what it needs instead."""
    if series := next(filter(None, map(find_series, arguments)), None):
        raise ZcbedError(f"{misfit}; the series {series.name} needs --kernel {BASE}")
