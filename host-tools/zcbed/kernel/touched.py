"""The functions that a patch touches, by the kernel's coding style."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from zcbed.kernel.git import Store, split_paths

_DEFINITION = re.compile(
    r"^(?P<head>\w[^;{}#]*?\([^;{}#]*)\n\{\n(?P<body>.*?)^\}", re.MULTILINE | re.DOTALL
)
_NAME = re.compile(r"\b(?!__(?:printf|attribute__|aligned|section)\b)(\w+)\s*\(")
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_HARMLESS = re.compile(r"\s*$|#\s*include\b|EXPORT_\w+\(|MODULE_\w+\(")
_HUNK = re.compile(r"^@@ \S+ \+(\d+)(?:,(\d+))? @@", re.MULTILINE)
_MACRO = re.compile(r"\b[A-Z][A-Z_]{3,}\(")
_NOT_BUILT = re.compile(r"(Documentation|samples|tools/testing|LICENSES)/.*|MAINTAINERS|CREDITS")


class _Function(NamedTuple):
    name: str
    lines: range
    is_static: bool
    words: frozenset[str]


class Edit(NamedTuple):
    """Of one C file."""

    touched: set[str]
    callers: dict[str, set[str]]
    """For each of its functions, those that name it."""
    macros: dict[str, dict[int, str]]
    """Before and after: the lines that call a macro, which may use their numbers."""


def edits_between(store: Store, old: str, new: str) -> tuple[list[Edit], list[str]]:
    """With a sentence on each change that is not one to the body of a function."""
    edits, others = [], []
    fields = split_paths(store.read("diff-tree", "-r", "-z", "--name-status", old, new))
    for status, path in zip(fields[::2], fields[1::2], strict=True):
        if _NOT_BUILT.fullmatch(path):
            continue
        # Some code of an architecture runs at other addresses than its symbols have.
        if status != "M" or not path.endswith(".c") or path.startswith("arch/"):
            others.append(f"it changes {path}")
            continue
        edits.append(edit := Edit(set(), {}, {}))
        for side, trees in (("after", (old, new)), ("before", (new, old))):
            hunks = _hunks(store, *trees, path)
            lines = (int(at) + n for at, count in hunks for n in range(int(count or 1)))
            source = store.read("cat-file", "blob", f"{trees[1]}:{path}")
            functions, touched, outside = _locate(source, lines)
            numbered = enumerate(source.split("\n"), start=1)
            edit.macros[side] = {number: line for number, line in numbered if _MACRO.search(line)}
            edit.touched.update(function.name for function in touched)
            for function in functions:
                edit.callers.setdefault(function.name, set())
            for function in functions:
                for callee in edit.callers.keys() & function.words:
                    edit.callers[callee].add(function.name)
            if outside:
                others.append(f"it changes {path} outside of a function")
    return edits, others


def touched_functions(store: Store, old: str, new: str) -> set[str] | None:
    """None if a change may concern any function, as one to a header does."""
    compare, names = ("diff-tree", "-r", "--diff-filter=AM", old, new), set[str]()
    for path in split_paths(store.read(*compare, "-z", "--name-only")):
        if path.startswith(("tools/", "samples/", "scripts/")) or not path.endswith((".c", ".h")):
            continue
        hunks = _hunks(store, old, new, path)
        # Where lines were only deleted, the one before them stands in.
        lines = (int(at) + n for at, count in hunks for n in range(int(count or 1) or 1))
        found = functions_at(store.read("cat-file", "blob", f"{new}:{path}"), lines)
        if found is None or path.endswith(".h"):
            return None
        names |= found
    return names


def functions_at(source: str, lines: Iterable[int]) -> set[str] | None:
    """Those that hold the lines, and those of the file into which they may have been inlined."""
    functions, touched, outside = _locate(source, lines)
    # A macro such as SYSCALL_DEFINE2 makes up the name.
    if outside or any(function.name.isupper() for function in touched):
        return None
    callees = list(touched)
    for callee in callees:
        callers = {function for function in functions if callee.name in function.words} - touched
        touched |= callers
        callees += (caller for caller in callers if caller.is_static)
    return {function.name for function in touched}


def _hunks(store: Store, old: str, new: str, path: str) -> list[tuple[str, str]]:
    return _HUNK.findall(
        store.read("--literal-pathspecs", "diff-tree", "-U0", old, new, "--", path)
    )


def _locate(source: str, lines: Iterable[int]) -> tuple[list[_Function], set[_Function], bool]:
    """All functions, those that hold the lines, and whether a line that matters is in none."""
    code = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), source)
    functions, text = list(_definitions(code)), ["", *code.split("\n")]
    touched, outside = set(), False
    for line in lines:
        holders = [function for function in functions if line in function.lines]
        outside |= not (holders or _HARMLESS.match(text[line]))
        touched.update(holders)
    return functions, touched, outside


def _definitions(code: str) -> Iterable[_Function]:
    for found in _DEFINITION.finditer(code):
        if name := _NAME.search(found["head"]):
            first, last = (code.count("\n", 0, offset) + 1 for offset in found.span())
            words = frozenset(re.findall(r"\w+", found["body"]))
            yield _Function(name[1], range(first, last + 1), "static" in found["head"], words)
