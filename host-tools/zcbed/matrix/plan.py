"""The cells of a matrix, and how they are dealt to shards."""

import collections
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from zcbed.engine.local import collect
from zcbed.engine.plan import Plan
from zcbed.errors import ZcbedError
from zcbed.kernel.model import KernelRequest
from zcbed.matrix.file import Matrix, Variant
from zcbed.options import NO_TOPOLOGY
from zcbed.report.model import Result
from zcbed.resources import data_path, digest

_SETUP_IN_TESTS = 20
"""Building a path takes about as long as this many tests."""


@dataclass(frozen=True)
class Cell:
    variant: Variant
    topology: str
    tests: Sequence[Result] = field(compare=False)
    """As collected, before they ran."""

    @property
    def weight(self) -> int:
        return len(self.tests) + _SETUP_IN_TESTS

    @property
    def directory(self) -> str:
        name = self.variant.name
        readable = re.sub(r"[^\w.+-]+", "-", name, flags=re.ASCII)[-60:].strip("-.")
        return f"cells/{readable}-{digest(name)[:6]}/{self.topology}"


def plan_cells(matrix: Matrix) -> list[Cell]:
    @functools.cache
    def selected(patches: tuple[str, ...], fragments: tuple[str, ...]) -> list[Result]:
        """Of a kernel, only these can bring tests of their own."""
        options = replace(
            matrix.options, kernel=KernelRequest(patches=patches, fragments=fragments)
        )
        return collect(Plan(options, matrix.keyword, matrix.tests))

    cells: list[Cell] = []
    for variant in matrix.variants:
        tests = collections.defaultdict(list)
        for test in selected(variant.request.patches, variant.request.fragments):
            tests[test.topology or NO_TOPOLOGY].append(test)
        cells += (Cell(variant, name, tests[name]) for name in variant.topologies if tests[name])
    if not cells:
        raise ZcbedError("no selected test runs in any cell of the matrix")
    return cells


def describe_tests(matrix: Matrix, cell: Cell) -> str:
    """A digest of all that decides a cell's results, apart from the kernel and the host."""
    topology, options = matrix.topologies.get(cell.topology), matrix.options
    own_files = sorted({test.id.partition("::")[0] for test in cell.tests} - _shipped_tests())
    return digest(
        suite_digest(),
        repr((cell.variant.name, cell.variant.append, cell.topology, options.strict)),
        topology.file.model_dump_json() if topology else "",
        "\n".join(test.id for test in cell.tests),
        *(_text(file) for file in (*options.known_faults, *map(Path, own_files))),
    )


def matrix_id(matrix: Matrix, cells: Sequence[Cell]) -> str:
    return digest(*(describe_tests(matrix, cell) for cell in cells))


@functools.cache
def suite_digest() -> str:
    """Names this zcbed and its tests, the same from a checkout and from a wheel."""
    package = Path(__file__).parents[1]
    files = sorted(f for f in package.rglob("*.py") if not f.is_relative_to(package / "data"))
    for directory in ("guest-tests", "topologies", "vm/agent"):
        found = data_path(directory).rglob("*")
        files += sorted(file for file in found if file.suffix in (".py", ".toml", ".c", ".h"))
    return digest(*(file.read_bytes() for file in files))


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not found:
        raise ZcbedError(f"--shard takes I/N, such as 1/4, not '{text}'")
    index, count = int(found[1]), int(found[2])
    if not 1 <= index <= count:
        raise ZcbedError(f"shard {index}/{count} is out of range: shards count from 1 to N")
    return index, count


def shard_of(cells: Sequence[Cell], index: int, count: int) -> list[Cell]:
    if count > len(cells):
        raise ZcbedError(f"{count} shards are more than the matrix has cells ({len(cells)})")
    return deal(cells, count)[index - 1]


def deal(cells: Sequence[Cell], hands: int) -> list[list[Cell]]:
    """Round by round, the heaviest cell goes to the lightest hand. Each keeps the cells' order."""
    heaviest_first = sorted(cells, key=lambda cell: (-cell.weight, cell.topology))
    loads, owner = [0] * hands, {}
    for start in range(0, len(cells), hands):
        lightest_first = sorted(range(hands), key=loads.__getitem__)
        for hand, cell in zip(lightest_first, heaviest_first[start : start + hands], strict=False):
            loads[hand] += cell.weight
            owner[cell] = hand
    dealt: list[list[Cell]] = [[] for _ in range(hands)]
    for cell in cells:
        dealt[owner[cell]].append(cell)
    return dealt


@functools.cache
def _shipped_tests() -> set[str]:
    return {str(f.relative_to(data_path(""))) for f in data_path("guest-tests").rglob("*.py")}


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8-sig", errors="replace")
