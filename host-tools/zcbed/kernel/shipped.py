"""The series in vm/patches/, which `--patch` knows by name."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.resources import data_path

BASE_VERSION = "6.12"
BASE = f"debian-source:{BASE_VERSION}"


@dataclass(frozen=True)
class Base:
    """What a series was written for."""

    debian: str
    version: tuple[int, int]
    or_later: bool = False

    def fits(self, version: tuple[int, ...]) -> bool:
        return version >= self.version if self.or_later else version == self.version

    def __str__(self) -> str:
        return "Linux {}.{}".format(*self.version) + (" or later" if self.or_later else "")


_USUAL_BASE = Base(BASE_VERSION, (6, 12))
_BASES = {"fixes": Base("latest", (7, 3), or_later=True)}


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


def series_bases(arguments: Iterable[str]) -> dict[str, Base]:
    """Of each shipped series among these `--patch` arguments."""
    names = (series.name for series in map(find_series, arguments) if series)
    return {name: _BASES.get(name, _USUAL_BASE) for name in names}


def wrong_base(series: str, base: Base, misfit: str) -> ZcbedError:
    return ZcbedError(f"{misfit}; the series {series} needs --kernel debian-source:{base.debian}")
