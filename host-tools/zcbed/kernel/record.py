"""The description that lets a cached kernel load without a look at its thousands of files."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.model import Kernel

FORMAT = 1
"""Part of each entry's name, so that releases with different formats can share a cache."""


class _Modules(Mapping[str, Path]):
    """Makes a Path only for the few modules that are asked for."""

    def __init__(self, root: Path, files: dict[str, str]) -> None:
        self._root, self._files = root, files

    def __getitem__(self, name: str) -> Path:
        return self._root / self._files[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def save_kernel(entry: Path, kernel: Kernel) -> None:
    """Describe a kernel in `entry`. Those of its files that are below it may move with it."""
    root = entry.resolve()

    def place(path: Path) -> str:
        return str(path.relative_to(root) if path.is_relative_to(root) else path)

    record = {field.name: getattr(kernel, field.name) for field in fields(kernel)}
    del record["trees"]  # They belong to a request.
    record["modules"] = dict(kernel.modules)
    text = json.dumps(record, default=place)
    (entry / "kernel.json").write_text(text)


def saved_kernel(entry: Path) -> Kernel:
    try:
        record = json.loads((entry / "kernel.json").read_bytes())
        (entry / record["image"]).stat()
    except (OSError, ValueError) as error:
        raise ZcbedError(f"the cache entry {entry} is damaged ({error}); delete it") from error
    record.update(
        image=entry / record["image"],
        version=tuple(record["version"]),
        modules=_Modules(entry, record["modules"]),
        vmlinux=record["vmlinux"] and entry / record["vmlinux"],
        patches=tuple(record["patches"]),
    )
    return Kernel(**record)
