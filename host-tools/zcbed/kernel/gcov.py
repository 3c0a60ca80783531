"""Building with gcov for a few files: the whole kernel would be slow to build and to run."""

import json
import os
import re
import shutil
import tempfile
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from zcbed.kernel.apply import editing
from zcbed.kernel.arch import Architecture
from zcbed.kernel.git import Store
from zcbed.resources import data_path
from zcbed.tools import run_tool

LineHits = dict[str, dict[int, bool]]
"""By file and line number, whether the line ran. A line without code has no entry."""

# gcc places its counters after these passes, which leave `return ERR_PTR(...)` without one.
_FLAGS = "$(CFLAGS_GCOV) -fdisable-tree-early_optimizations"

# Code that runs before or outside the kernel proper cannot count.
_EXEMPT = ("arch/", "scripts/", "tools/", "usr/", "kernel/gcov/", "drivers/firmware/efi/libstub/")


def zerocopy_functions() -> dict[str, list[str]]:
    """By file. Every file is instrumented, also one without functions."""
    return dict(tomllib.loads(data_path("vm/config/coverage.toml").read_text())["functions"])


def instrument(store: Store, tree: str, files: Collection[str], arch: Architecture) -> str:
    """Return the tree with makefiles that build gcov's runtime, and these files with counters."""
    sources = [
        PurePosixPath(file)
        for file in sorted(files)
        if re.fullmatch(r"[\w./+-]+\.c", file) and not file.startswith(_EXEMPT)
    ]
    runtime = _runtime(arch)
    with editing(store, tree) as editor:
        editor.open([*runtime, *(name for source in sources for name in _makefiles(source))])
        root = editor.checkout.files

        def extend(makefile: str, line: str) -> None:
            with (root / makefile).open("a") as file:
                file.write(f"\n{line}\n")

        for makefile, line in runtime.items():
            if (root / makefile).is_file():
                extend(makefile, line)
        for source in sources:
            if nearest := next((m for m in _makefiles(source) if (root / m).is_file()), None):
                target = source.relative_to(PurePosixPath(nearest).parent).with_suffix(".o")
                vetoed = f"$(filter n,$(GCOV_PROFILE_{target}) $(GCOV_PROFILE))"
                extend(nearest, f"CFLAGS_{target} += $(if {vetoed},,{_FLAGS})")
        return editor.tree()


def keep_notes(src: Path, obj: Path, files: Collection[str], target: Path) -> None:
    """Copy what gcov needs beside the guest's counters, before the next build replaces it."""
    target.mkdir()
    for file in map(Path, files):
        notes = [(obj, file.with_suffix(".gcno"))] if _counts(obj, file) else []
        for root, path in [(src, file), *notes]:
            if (root / path).is_file():
                (target / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(root / path, target / path)


def add_hits(hits: LineHits, notes: Path, counters: Mapping[str, bytes]) -> None:
    """Add the counters of one guest, given by the path of their .gcda in that guest."""
    kept = [str(file.relative_to(notes)) for file in notes.rglob("*") if file.is_file()]
    for note in (Path(file) for file in kept if file.endswith(".gcno")):
        with tempfile.TemporaryDirectory(prefix="zcbed-") as scratch:
            shutil.copyfile(notes / note, Path(scratch, note.name))
            # A module that was never loaded has no counters, and gcov then takes them for 0.
            for path, content in counters.items():
                if _named(path.removesuffix(".gcda") + ".gcno", kept) == str(note):
                    Path(scratch, note.stem + ".gcda").write_bytes(content)
            output = run_tool(["gcov", "--json-format", "--stdout", note.name], cwd=Path(scratch))
        for source in json.loads(output)["files"]:
            if file := _named(source["file"], kept):
                lines = hits.setdefault(file, {})
                for line in source["lines"]:
                    number = line["line_number"]
                    lines[number] = lines.get(number, False) or line["count"] > 0


def _named(path: str, files: Collection[str]) -> str | None:
    """Which file of the tree a path of the build ends in."""
    path = f"/{os.path.normpath(path)}"
    return max((file for file in files if path.endswith(f"/{file}")), key=len, default=None)


def _runtime(arch: Architecture) -> dict[str, str]:
    """By makefile, what CONFIG_GCOV_KERNEL would do there. The option itself recompiles all."""
    arch_directory = PurePosixPath(arch.image).parents[1]
    return {
        "kernel/Makefile": "obj-y += gcov/",
        # That gives main.o its own struct module. In BTF every type that leads to it would then
        # exist twice, and the verifier would tell one struct sock from the other.
        "init/Makefile": (
            "CFLAGS_main.o += -DCONFIG_CONSTRUCTORS $(if $(CONFIG_DEBUG_INFO_BTF),-g0)"
        ),
        f"{arch_directory}/kernel/Makefile": "CPPFLAGS_vmlinux.lds += -DCONFIG_CONSTRUCTORS",
    }


def _counts(obj: Path, file: Path) -> bool:
    """A module registers its counters only if the config itself has constructors."""
    command = obj / file.with_name(f".{file.stem}.o.cmd")
    if file.suffix != ".c" or not command.is_file():
        return False
    words = command.read_bytes().split()
    if b"-DMODULE" in words and b"CONFIG_CONSTRUCTORS=y" not in (obj / ".config").read_bytes():
        return False
    return b"-ftest-coverage" in words


def _makefiles(source: PurePosixPath) -> list[str]:
    return [f"{parent}/{name}" for parent in source.parents[:-1] for name in ("Kbuild", "Makefile")]
