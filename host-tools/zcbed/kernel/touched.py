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


class _Function(NamedTuple):
    name: str
    lines: range
    is_static: bool
    words: frozenset[str]


def touched_functions(store: Store, old: str, new: str) -> set[str] | None:
    """None if a change may concern any function, as one to a header does."""
    compare, names = ("diff-tree", "-r", "--diff-filter=AM", old, new), set[str]()
    for path in split_paths(store.read(*compare, "-z", "--name-only")):
        if path.startswith(("tools/", "samples/", "scripts/")) or not path.endswith((".c", ".h")):
            continue
        hunks = _HUNK.findall(store.read("--literal-pathspecs", *compare, "-U0", "--", path))
        # Where lines were only deleted, the one before them stands in.
        lines = (int(at) + n for at, count in hunks for n in range(int(count or 1) or 1))
        found = functions_at(store.read("cat-file", "blob", f"{new}:{path}"), lines)
        if found is None or path.endswith(".h"):
            return None
        names |= found
    return names


def functions_at(source: str, lines: Iterable[int]) -> set[str] | None:
    """Those that hold the lines, and those of the file into which they may have been inlined."""
    code = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), source)
    functions, text = list(_definitions(code)), ["", *code.split("\n")]
    touched = set()
    for line in lines:
        holders = [function for function in functions if line in function.lines]
        if not holders and not _HARMLESS.match(text[line]):
            return None
        touched.update(holders)
    if any(function.name.isupper() for function in touched):
        return None  # A macro such as SYSCALL_DEFINE2 makes up the name.
    callees = list(touched)
    for callee in callees:
        callers = {function for function in functions if callee.name in function.words} - touched
        touched |= callers
        callees += (caller for caller in callers if caller.is_static)
    return {function.name for function in touched}


def _definitions(code: str) -> Iterable[_Function]:
    for found in _DEFINITION.finditer(code):
        if name := _NAME.search(found["head"]):
            first, last = (code.count("\n", 0, offset) + 1 for offset in found.span())
            words = frozenset(re.findall(r"\w+", found["body"]))
            yield _Function(name[1], range(first, last + 1), "static" in found["head"], words)
