"""How many objects a build will compile. kbuild cannot tell, so this is a guess, for a bar."""

import collections
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from zcbed.kernel.arch import Architecture

_LIST = re.compile(r"(?m)^\s*([\w-]+)-(?:y|m|objs|\$\(CONFIG_(\w+)\))\s*[+:]?=([^#\n]*)")


def stale_objects(
    src: Path, obj: Path, config: Mapping[str, str], arch: Architecture, changed: Sequence[str]
) -> int:
    if not (obj / "vmlinux").exists():
        top = {"x86_64": "x86"}.get(arch.kbuild, arch.kbuild)
        return sum(not (obj / name).exists() for name in set(_objects(src, Path(), config, top)))
    if not any(path.endswith(".h") for path in changed):
        return sum(path.endswith((".c", ".S")) for path in changed)
    names = {os.fsencode(f"{top}/{path}") for path in changed for top in (src, "../src")}
    return sum(not names.isdisjoint(file.read_bytes().split()) for file in obj.rglob(".*.o.cmd"))


def _objects(src: Path, directory: Path, config: Mapping[str, str], arch: str) -> Iterator[Path]:
    """By the plain lists of the makefiles, without their conditionals and functions."""
    files = filter(os.path.isfile, (src / directory / name for name in ("Kbuild", "Makefile")))
    text = next((file.read_text(errors="replace") for file in files), "")
    lists = collections.defaultdict[str, list[str]](list)
    for name, option, listed in _LIST.findall(text.replace("\\\n", " ")):
        if not option or option in config:
            lists[name] += listed.replace("$(SRCARCH)", arch).split()
    words = [*lists.pop("obj", ()), *lists.pop("lib", ())]
    for word in words:
        if re.fullmatch(r"([\w-]+/)+", word):
            yield from _objects(src, directory / word, config, arch)
        elif parts := lists.pop(word.removesuffix(".o"), None):
            words += parts
        elif word.endswith(".o"):
            yield directory / word
