"""A summary for a CI job's page. GitHub shows at most 1 MiB, so it names only the first few."""

import collections
import re
from collections.abc import Iterator

from zcbed.report.model import Result
from zcbed.report.text import describe_counts, describe_failure, printable
from zcbed.report.verdict import Verdict

_FAILURES_SHOWN, _ROWS_SHOWN, _COLUMNS_SHOWN, _DETAIL_LIMIT = 20, 100, 40, 8000


def markdown(verdict: Verdict) -> Iterator[str]:
    return (f"{line}\n" for line in _lines(verdict))


def _lines(verdict: Verdict) -> Iterator[str]:
    yield from (f"## zcbed: {verdict.headline()}", "")
    yield from (f"- {_text(note)}" for note in verdict.notes()[:_ROWS_SHOWN])
    names, grid = list(verdict.results.runs), verdict.grid()
    shown = names[:_COLUMNS_SHOWN]
    yield from ("", _row("topology", *shown), "|---" * (len(shown) + 1) + "|")
    for topology, row in list(grid.items())[:_ROWS_SHOWN]:
        yield _row(topology, *(describe_counts(row[name]) for name in shown))
    if len(names) > _COLUMNS_SHOWN or len(grid) > _ROWS_SHOWN:
        yield from ("", "report.html has the whole grid.")

    changes = sorted(verdict.changes(), key=lambda entry: entry[1].kind != "regressed")
    if changes:
        yield from ("", "### Changes", "", _row("change", "kernel", "test"), "|---|---|---|")
        yield from (_row(change.kind, name, change.id) for name, change in changes[:_ROWS_SHOWN])
        yield from _more(len(changes) - _ROWS_SHOWN)

    groups: dict[tuple[str, str], list[Result]] = collections.defaultdict(list)
    for name, result in verdict.results.results():
        if result.outcome in ("fail", "error"):
            groups[name, result.id.partition("[")[0]].append(result)
    for (name, _), (first, *others) in list(groups.items())[:_FAILURES_SHOWN]:
        cells = f", and in {len(others)} more cells" * bool(others)
        yield from (
            "",
            f"### {first.outcome.upper()} {_text(first.id)} on {_text(name)}{cells}",
            "",
        )
        # Unlike a fenced block, an indented one cannot be ended by its content.
        yield from (f"    {line}" for line in describe_failure(first)[:_DETAIL_LIMIT].splitlines())
    yield from _more(len(groups) - _FAILURES_SHOWN)


def _more(count: int) -> list[str]:
    return ["", f"report.html has {count} more."] * (count > 0)


def _row(*cells: str) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    line = " ".join(printable(text).split())[:500]
    return re.sub(r"[\\`*_\[\]|~#!$@]", r"\\\g<0>", line.replace("&", "&amp;")).replace("<", "&lt;")
