"""Where the shipped data and the user's cache are."""

import contextlib
import functools
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs

from zcbed.errors import ZcbedError


@functools.cache
def data_path(name: str) -> Path:
    """Return `guest-tests`, `topologies`, `vm` or a path below them, in a wheel or a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "data"
    return (installed if installed.is_dir() else package.parents[1]) / name


def cache_dir(section: str) -> Path:
    path = platformdirs.user_cache_path("zcbed").absolute() / section
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ZcbedError(f"cannot use the cache {path}: {error.strerror}") from error
    return path


def digest(*parts: bytes | str) -> str:
    """Name content: equal parts give equal names."""
    combined = hashlib.sha256()
    for part in parts:
        combined.update(hashlib.sha256(os.fsencode(part)).digest())
    return combined.hexdigest()[:16]


def cached(section: str, key: str, fill: Callable[[Path], None]) -> Path:
    """Return a cache entry, calling `fill` on an empty directory if there is none yet.

    An entry appears by rename, so a killed run leaves no half of one.
    """
    entry = cache_dir(section) / key
    if not entry.is_dir():
        with filelock.FileLock(f"{entry}.lock"):
            if not entry.is_dir():
                partial = Path(f"{entry}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    fill(partial)
                    partial.rename(entry)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    mark_used(entry)
    return entry


def mark_used(entry: Path) -> None:
    """Pruning goes by the time of last use."""
    with contextlib.suppress(OSError):  # A cache that is only readable still serves.
        os.utime(entry)
