"""KTAP, the format of the kernel's own test runners."""

from collections.abc import Iterator

from zcbed.report.model import Result, Run
from zcbed.report.runset import RunSet
from zcbed.report.text import describe_failure, printable


def ktap(results: RunSet) -> Iterator[str]:
    lines = _run(*results.runs.values()) if results.plain else _nested(results)
    return (f"{line}\n" for line in lines)


def _nested(results: RunSet) -> Iterator[str]:
    """A subtest for each kernel. A missing shard is planned, and has no result."""
    missing = len(results.matrix.missing) if results.matrix else 0
    yield from ("KTAP version 1", f"1..{len(results.runs) + missing}")
    yield from _comments(*results.gaps(), *results.notes)
    for number, (name, run) in enumerate(results.runs.items(), 1):
        yield from (f"  {line}" for line in _run(run))
        bad = run.verdict().failed or run.counts()["error"] or len(run.tests) < run.selected
        yield f"{'not ok' if bad else 'ok'} {number} {_one_line(name)}"


def _run(run: Run) -> Iterator[str]:
    yield from ("KTAP version 1", f"1..{max(run.selected, len(run.tests))}")
    yield from _comments(f"kernel: {run.kernel.release}", *run.notes)
    for number, result in enumerate(run.tests, 1):
        if result.outcome in ("fail", "error", "known"):
            yield from _comments(describe_failure(result))
        status = "not ok" if result.outcome in ("fail", "error") else "ok"
        yield f"{status} {number} {_one_line(result.id)}{_directive(result)}"


def _directive(result: Result) -> str:
    if result.outcome == "skip":
        return f" # SKIP {_one_line(result.message)}"
    if result.outcome == "known":
        return f" # XFAIL {_one_line(', '.join(result.known_faults()))}"
    return " # ERROR" if result.outcome == "error" else ""


def _one_line(text: str) -> str:
    return " ".join(printable(text).replace("#", "_").split())


def _comments(*texts: str) -> list[str]:
    return [f"# {line}" for text in texts for line in printable(text).splitlines()]
