"""The series in vm/patches/, which `--patch` knows by name."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.resources import data_path

BASE_VERSION = "6.12"
BASE = f"debian-source:{BASE_VERSION}"
PROPOSALS = ("zc-notification", "splice-pair", "splice-pair-direct")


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
LATEST = Base("latest", (7, 3), or_later=True)
_BASES = {"fixes": (LATEST,), **dict.fromkeys(PROPOSALS, (_USUAL_BASE, LATEST))}


def shipped_series() -> dict[str, Path]:
    return {entry.name: entry for entry in data_path("vm/patches").glob("*/")}


def find_series(argument: str) -> Path | None:
    """A file or directory of that name comes first."""
    if argument and Path(argument).expanduser().exists():
        return None
    name = argument.strip().lower()
    return shipped_series().get(name) or _ports().get(name)


def port_of(argument: str) -> str | None:
    """What names this series' own patches for the latest source, if it needs any."""
    series = find_series(argument)
    return port if series and (port := f"{series.name}/{LATEST.debian}") in _ports() else None


def _ports() -> dict[str, Path]:
    ports = {name: data_path(f"vm/patches/{name}/{LATEST.debian}") for name in PROPOSALS}
    return {f"{name}/{port.name}": port for name, port in ports.items() if port.is_dir()}


def base_fragments(arguments: Iterable[str]) -> tuple[str, ...]:
    """The options that the series among these `--patch` arguments need, but do not add."""
    files = (series / "base.config" for series in map(find_series, arguments) if series)
    return tuple(str(file) for file in files if file.is_file())


def series_bases(arguments: Iterable[str]) -> dict[str, tuple[Base, ...]]:
    """Of each shipped series among these `--patch` arguments."""
    names = (argument.strip().lower() for argument in arguments if find_series(argument))
    return {
        name: (LATEST,) if name in _ports() else _BASES.get(name, (_USUAL_BASE,)) for name in names
    }


def wrong_base(series: str, bases: Iterable[Base], misfit: str) -> ZcbedError:
    sources = " or ".join(f"debian-source:{base.debian}" for base in bases)
    return ZcbedError(f"{misfit}; the series {series} needs --kernel {sources}")
