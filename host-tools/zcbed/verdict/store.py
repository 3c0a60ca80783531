"""What the cache keeps of a base: a file for its results, and one for its map."""

import contextlib
import importlib.metadata
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import zstandard

import zcbed
from zcbed.engine.plan import Plan
from zcbed.guest.boot import kvm_obstacle
from zcbed.kernel.model import Kernel, KernelRequest, Progress
from zcbed.machine.userland import guest_programs
from zcbed.machine.virtme import qemu_version
from zcbed.report.text import abridged, printable
from zcbed.resources import cache_dir, data_path, digest, mark_used
from zcbed.verdict.suite import Subject

_FORMAT = 1
_SIZE_LIMIT = 1 << 29
_LIBRARIES = ("hypothesis", "pytest", "scapy", "virtme-ng")

ContentT = TypeVar("ContentT")


class BaseStore:
    """Each file is replaced in one step, so of two runs that make it the later one wins."""

    def __init__(self, key: str, title: str, progress: Progress) -> None:
        self._entry = cache_dir("bases") / f"{key}-v{_FORMAT}"
        self._title, self._progress = title, progress

    def load(self, name: str, parse: Callable[[bytes], ContentT]) -> ContentT | None:
        file, label = self._entry / name, self._label(name)
        try:
            with file.open("rb") as stream:
                packed = stream.read(_SIZE_LIMIT)
            if not 0 <= zstandard.frame_content_size(packed) <= _SIZE_LIMIT:
                raise ValueError
            content = zstandard.ZstdDecompressor().decompress(packed, allow_extra_data=False)
            if not (
                content.startswith(label) and zstandard.get_frame_parameters(packed).has_checksum
            ):
                raise ValueError
            parsed = parse(content[len(label) :])
        except FileNotFoundError:
            return None
        except (OSError, ValueError, zstandard.ZstdError):
            self._progress(f"{file} is damaged or out of place; making it again")
            return None
        mark_used(self._entry)
        return parsed

    def save(self, name: str, content: bytes) -> None:
        packed = zstandard.ZstdCompressor(write_checksum=True).compress(self._label(name) + content)
        try:
            self._entry.mkdir(exist_ok=True)
            (self._entry / "title").write_text(self._title)
            with tempfile.TemporaryDirectory(dir=self._entry) as scratch:
                Path(scratch, name).write_bytes(packed)
                Path(scratch, name).replace(self._entry / name)
        except OSError as error:
            self._progress(f"cannot remember the base in {self._entry}: {error.strerror}")

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            (self._entry / "results").unlink()

    def _label(self, name: str) -> bytes:
        return f"{self._entry.name}/{name}\n".encode()


def is_emulated(plan: Plan, kernel: Kernel) -> bool:
    accel = plan.options.accel
    return accel == "tcg" or (accel == "auto" and bool(kvm_obstacle(kernel.arch)))


def store_for(
    plan: Plan, base: Subject, users_files: Iterable[str], progress: Progress
) -> BaseStore:
    plan = replace(plan, options=replace(plan.options, kernel=base.request))
    selection = [*filter(None, [plan.keyword]), *plan.tests, *plan.options.topologies]
    title = f"results of {base.built.release} for {abridged(selection) or 'all tests'}"
    return BaseStore(base_key(plan, base.built, users_files), printable(title), progress)


def base_key(plan: Plan, kernel: Kernel, users_files: Iterable[str]) -> str:
    """Names all that a result depends on, but the functions that are raced."""
    options = plan.options
    rest = replace(options, kernel=KernelRequest(), out=None, races=None, known_faults=())
    # The names of the fragments select the tests of a series.
    fragments = [Path(name).stem for name in options.kernel.fragments]
    libraries = map(importlib.metadata.version, _LIBRARIES)
    return digest(
        kernel.fingerprint,
        *(qemu_version(kernel), str(is_emulated(plan, kernel)), sys.version, *libraries),
        repr((rest, fragments, plan.keyword, plan.tests, plan.topologies, plan.faults)),
        *_contents([Path(zcbed.__file__).parent, *map(data_path, ("guest-tests", "topologies"))]),
        *_contents(part for part in sorted(data_path("vm").iterdir()) if part.name != "patches"),
        *_contents([*guest_programs(kernel.architecture), *map(Path, users_files)]),
    )


def _contents(places: Iterable[Path]) -> Iterator[str | bytes]:
    for place in places:
        if place.is_file():
            yield from (place.name, place.read_bytes())
        for parent, directories, files in os.walk(place):
            # A wheel's `data` holds the other places.
            directories[:] = sorted(set(directories) - {"__pycache__", "data"})
            for file in (Path(parent, name) for name in sorted(files)):
                if file.is_file():
                    yield from (str(file.relative_to(place)), file.read_bytes())
