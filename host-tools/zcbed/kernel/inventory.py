"""What is in the cache, and removing it without harm to a run in progress."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from zcbed.errors import ZcbedError
from zcbed.kernel.record import saved_kernel
from zcbed.resources import cache_dir

_DAY = 86400


@dataclass(frozen=True)
class Entry:
    path: Path
    last_used: float

    @property
    def name(self) -> str:
        """The `--kernel` spec that made a Debian entry, and otherwise the path in the cache."""
        section = self.path.parent.name
        if section in ("debian", "debian-source") and not self.unfinished:
            return f"{section}:{self.path.name.partition('-')[0]}"
        return f"{section}/{self.path.name}"

    @property
    def unfinished(self) -> bool:
        return self.path.suffix == ".partial"

    @property
    def idle_days(self) -> float:
        return (time.time() - self.last_used) / _DAY

    def contents(self) -> str:
        if not (self.path / "kernel.json").exists():
            return ""
        try:
            kernel = saved_kernel(self.path)
        except ZcbedError:
            return "damaged"
        has = {"KASAN": "KASAN" in (kernel.config or {}), "gcov": (self.path / "coverage").is_dir()}
        checkers = [name for name, present in has.items() if present]
        return ", ".join([kernel.release, *checkers, *(f"+ {title}" for title in kernel.patches)])

    def size(self) -> int:
        blocks = 0
        for parent, _, files in os.walk(self.path):
            for file in files:
                with contextlib.suppress(FileNotFoundError):  # A build may be at work here.
                    blocks += os.lstat(os.path.join(parent, file)).st_blocks
        return blocks * 512

    def remove(self) -> bool:
        """Return False, and leave the entry, if a run is filling it or building in it."""
        whole = str(self.path).removesuffix(".partial")
        partial = Path(f"{whole}.partial")
        try:
            with filelock.FileLock(f"{whole}.lock", blocking=False):
                if partial.exists():
                    shutil.rmtree(partial)
                # By way of a rename, so that a killed removal leaves no half of an entry.
                if self.path.exists():
                    shutil.rmtree(self.path.rename(partial))
        except filelock.Timeout:
            return False
        except OSError as error:
            raise ZcbedError(f"cannot remove {self.path}: {error}") from error
        return True


def keep_newest(section: str, count: int) -> None:
    """For entries that are large, and quick to make again."""
    for entry in sorted(entries(section), key=lambda entry: -entry.last_used)[count:]:
        entry.remove()


def entries(section: str = "*") -> Iterator[Entry]:
    for path in sorted(cache_dir("").glob(f"{section}/*")):
        with contextlib.suppress(FileNotFoundError):  # It may have been renamed since the listing.
            if path.is_dir() and not path.is_symlink():
                yield Entry(path, path.stat().st_mtime)
