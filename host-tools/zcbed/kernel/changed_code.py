"""The machine code of a base that a patch changes.

The source says which functions were edited, and the two builds say where those were inlined.
"""

import collections
import filecmp
from collections.abc import Iterator
from dataclasses import dataclass, field

from zcbed.kernel.model import Kernel
from zcbed.kernel.touched import Edit, edits_between
from zcbed.kernel.vmlinux import Symbol, Vmlinux

_FIELD = 4


@dataclass
class ChangedCode:
    functions: dict[str, list[range]] = field(default_factory=dict)
    """The addresses of each in the base, with its clones and cold parts."""
    doubts: list[str] = field(default_factory=list)
    """Why the patch may also matter to a test that runs none of them."""


def changed_code(base: Kernel, patched: Kernel) -> ChangedCode:
    assert base.trees and patched.trees
    old, new, changed = Vmlinux(base.vmlinux), Vmlinux(patched.vmlinux), ChangedCode()
    edits, changed.doubts = edits_between(
        base.trees.store, base.trees.patched, patched.trees.patched
    )
    changed.doubts += _doubts_about_builds(base, patched)
    parts = collections.defaultdict[str, list[Symbol]](list)
    for symbol, (_, _, size) in old.symbols.items():
        if size:
            parts[_function_of(symbol)].append(symbol)

    names = {
        _function_of(symbol)
        for symbol, (_, _, size) in old.symbols.items()
        if size and new.symbols.get(symbol, (0, 0, 0))[2] != size
    }
    built = set(parts)
    same_image = filecmp.cmp(base.image, patched.image, shallow=False)
    for edit in edits:
        for function in sorted(edit.touched):
            holders = set(_holders(function, edit, built))
            names |= holders & built
            if not same_image and (not holders or holders - built):
                changed.doubts.append(f"{function}() is new or has no symbol")
        for name in edit.callers.keys() & parts.keys() - names:
            if not all(_only_moved(symbol, old, new, edit) for symbol in parts[name]):
                names.add(name)

    for name in sorted(names):
        spans = changed.functions[name] = list(map(old.span, parts[name]))
        if any(span.start not in old.text for span in spans):
            changed.doubts.append(f"{name}() is init or exit code")
    if not (names or changed.doubts or same_image):
        changed.doubts.append("it changes the kernel, but no function that the base has")
    return changed


def _doubts_about_builds(base: Kernel, patched: Kernel) -> Iterator[str]:
    if base.config_hash != patched.config_hash:
        yield "it changes the config"
    if "LTO" in (base.config or {}):
        yield "with LTO, code is inlined across files"
    for name, file in patched.modules.items():
        if name not in base.modules or not filecmp.cmp(base.modules[name], file, shallow=False):
            yield f"it changes the module {name}"


def _function_of(symbol: Symbol) -> str:
    return symbol[0].partition(b".")[0].decode(errors="replace")


def _holders(function: str, edit: Edit, built: set[str]) -> Iterator[str]:
    """Itself, or its callers if it is new or wholly inlined. Those may be made by a macro."""
    names = [function]
    for name in names:
        if name in built or name.isupper():
            yield name
        else:
            names += edit.callers[name].difference(names)


def _only_moved(symbol: Symbol, old: Vmlinux, new: Vmlinux, edit: Edit) -> bool:
    """Whether all that differs is x86 addresses and line numbers of the same things."""
    before, after = old.code(symbol), new.code(symbol)
    start = old.span(symbol).start

    def shift(address: int) -> int | None:
        near = old.symbol_before(address % 2**64)  # Those of per-CPU data wrap around.
        return new.span(near).start - old.span(near).start if near in new.symbols else None

    def has_moved(at: int) -> bool:
        was, now = (
            int.from_bytes(c[at : at + _FIELD], "little", signed=True) for c in (before, after)
        )
        if (line := edit.macros["before"].get(was)) and edit.macros["after"].get(now) == line:
            return True
        own_shift = new.span(symbol).start - start
        absolute, relative = was, start + at + _FIELD + was
        return shift(absolute) == now - was or shift(relative) == now - was + own_shift

    explained = 0
    for index in (i for i, (a, b) in enumerate(zip(before, after, strict=True)) if a != b):
        if index >= explained:
            starts = range(min(index, len(before) - _FIELD), max(index - _FIELD, explained - 1), -1)
            if (found := next(filter(has_moved, starts), None)) is None:
                return False
            explained = found + _FIELD
    return True
