"""Write docs/promises.md from the suite: each test's docstring is the promise that it checks.

The tables of docs/findings.md are written, or checked, along with it.
"""

import ast
import itertools
import sys
from pathlib import Path

import findings

CHECKOUT = Path(__file__).resolve().parents[1]
PAGE = CHECKOUT / "docs/promises.md"
_INTRODUCTION = """\
# Promises and their tests

`make docs` writes this page from the tests' docstrings. A test's name works with `zcbed run -k`.
Beyond its own promise, every test is [audited](writing-tests.md#what-every-test-checks). Where
released kernels break a promise, [findings.md](findings.md) says so.
"""


def headline(node: ast.Module | ast.FunctionDef) -> str:
    return " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())


def section(file: Path) -> list[str]:
    module = ast.parse(file.read_text())
    lines = [f"### [{file.name}](../{file.relative_to(CHECKOUT)})", "", headline(module), ""]
    lines += ["| Promise | Test |", "|---|---|"]
    for node in module.body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
            if not (promise := headline(node).replace("|", r"\|")):
                raise SystemExit(f"{file}: {node.name} states no promise")
            lines.append(f"| {promise} | `{node.name}` |")
    return [*lines, ""]


def page() -> str:
    lines = [_INTRODUCTION]
    files = sorted((CHECKOUT / "guest-tests").rglob("test_*.py"))
    for directory, group in itertools.groupby(files, lambda file: file.parent.name):
        lines += [f"## {directory}", "", *itertools.chain.from_iterable(map(section, group))]
    return "\n".join(lines)


if __name__ == "__main__":
    for file, text in ((PAGE, page()), (findings.PAGE, findings.page())):
        if sys.argv[1:] != ["--check"]:
            file.write_text(text)
        elif file.read_text() != text:
            sys.exit(f"{file} is out of date; run `make docs`")
