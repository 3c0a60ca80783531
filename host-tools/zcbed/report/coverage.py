"""coverage.json: which lines of the zerocopy functions and of the patches the tests reached."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from pydantic import Field

from zcbed.kernel.gcov import LineHits, zerocopy_functions
from zcbed.report.text import printable
from zcbed.schema import Record

COVERAGE_FILE = "coverage.json"
FORMAT_VERSION = 1

_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_STATEMENT = re.compile(
    r"\s+((return|goto|if|while|for|switch)\b|[\w.>*\[\]-]+(\(| \S*= |\+\+|--))"
)


class Line(Record):
    number: int
    text: str


class Region(Record):
    """A function, or all that the patches add to a file."""

    file: str
    function: str | None = None
    reached: list[int]
    missed: list[Line]
    uncounted: list[Line] = Field(default_factory=list)
    """Statements without a counter: compiled out, or in code that cannot be instrumented."""


class Coverage(Record):
    version: int = FORMAT_VERSION
    functions: list[Region]
    patch: list[Region]


def measure(sources: Path, hits: LineHits, changed: Mapping[str, Sequence[int]]) -> Coverage:
    functions, patch = [], []
    for file, names in zerocopy_functions().items():
        lines = _read(sources / file)
        for name in names:
            region = _region(file, lines, _body(lines, name), hits)
            if region.reached or region.missed:
                functions.append(region.model_copy(update={"function": name}))
    for file, numbers in changed.items():
        if file.endswith((".c", ".h")):
            lines = _read(sources / file)
            region = _region(file, lines, numbers, hits)
            idle = _statements(lines).intersection(numbers).difference(hits.get(file, ()))
            region.uncounted = [_line(lines, number) for number in sorted(idle)]
            patch.append(region)
    return Coverage(functions=functions, patch=patch)


def describe_coverage(coverage: Coverage, *, brief: bool = False) -> list[str]:
    lines = []
    for region in coverage.functions:
        # Whoever tests a patch wants its lines, not a page about other code.
        if region.missed and not (brief or coverage.patch):
            lines.append(f"{region.file}: {region.function}(): {_share([region])}")
            lines += (f"  missed {line.number}: {line.text}" for line in region.missed)
    lines.append(f"Coverage of the zerocopy functions: {_share(coverage.functions)}")
    return [*map(printable, lines), *describe_patch(coverage)]


def describe_patch(coverage: Coverage) -> list[str]:
    lines = [f"Coverage of the patch: {_share(coverage.patch)}"] if coverage.patch else []
    for region in coverage.patch:
        for label, found in (("missed", region.missed), ("uncounted", region.uncounted)):
            lines += (f"  {label} {region.file}:{line.number}: {line.text}" for line in found)
    return [printable(line) for line in lines]


def _share(regions: Sequence[Region]) -> str:
    reached = sum(len(region.reached) for region in regions)
    total = reached + sum(len(region.missed) for region in regions)
    if not total:
        return "no line has a counter"
    # Rounded down: 100% must mean every line.
    return f"{reached} of {total} lines reached ({1000 * reached // total / 10}%)"


def _read(file: Path) -> list[str]:
    # Not splitlines(), which unlike the compiler also ends a line at a form feed.
    return file.read_text("utf-8", errors="replace").split("\n") if file.is_file() else []


def _line(lines: Sequence[str], number: int) -> Line:
    return Line(number=number, text=" ".join(lines[number - 1].split()))


def _region(file: str, lines: Sequence[str], numbers: Iterable[int], hits: LineHits) -> Region:
    ran = hits.get(file, {})
    counted = [number for number in numbers if number in ran]
    return Region(
        file=file,
        reached=[number for number in counted if ran[number]],
        missed=[_line(lines, number) for number in counted if not ran[number]],
    )


def _body(lines: Sequence[str], name: str) -> Iterator[int]:
    """The lines of a definition, by the kernel's style. gcov would credit inlined ones wrongly."""
    text = "\n".join(lines)
    definition = rf"(?m)^(?:\w[\w *]*[ *])?{name}\([^;{{]*\n\{{(?s:.*?)\n\}}"
    for found in re.finditer(definition, text):
        yield from range(
            text.count("\n", 0, found.start()) + 1, text.count("\n", 0, found.end()) + 2
        )


def _statements(lines: Sequence[str]) -> set[int]:
    """The lines on which a statement starts."""
    code = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), "\n".join(lines))
    starts, previous = set(), ";"
    for number, line in enumerate(code.split("\n"), start=1):
        if _STATEMENT.match(line) and previous.endswith((";", "{", "}", ")", ":", "else")):
            starts.add(number)
        if line.strip() and not line.startswith("#"):
            previous = line.rstrip()
    return starts
