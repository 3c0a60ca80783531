"""A summary for a CI job's page. GitHub shows at most 1 MiB, so it names only the first few."""

import re
from collections.abc import Iterator

from zcbed.report.overview import Overview
from zcbed.report.text import alike, describe_counts, describe_failure, printable

_FAILURES_SHOWN, _ROWS_SHOWN, _COLUMNS_SHOWN, _DETAIL_LIMIT = 20, 100, 40, 8000


def markdown(overview: Overview) -> Iterator[str]:
    return (f"{line}\n" for line in _lines(overview))


def _lines(overview: Overview) -> Iterator[str]:
    yield from (f"## zcbed: {overview.headline()}", "")
    yield from (f"- {_text(note)}" for note in overview.notes()[:_ROWS_SHOWN])
    names, grid = list(overview.results.runs), overview.grid()
    shown = names[:_COLUMNS_SHOWN]
    yield from ("", _row("topology", *shown), "|---" * (len(shown) + 1) + "|")
    for topology, row in list(grid.items())[:_ROWS_SHOWN]:
        yield _row(topology, *(describe_counts(row[name]) for name in shown))
    if len(names) > _COLUMNS_SHOWN or len(grid) > _ROWS_SHOWN:
        yield from ("", "report.html has the whole grid.")

    changes = sorted(overview.changes(), key=lambda entry: entry[1].kind != "regressed")
    if changes:
        yield from ("", "### Changes", "", _row("change", "kernel", "test"), "|---|---|---|")
        yield from (_row(change.kind, name, change.id) for name, change in changes[:_ROWS_SHOWN])
        yield from _more(len(changes) - _ROWS_SHOWN)

    runs = overview.results.runs.items()
    groups = [(name, group) for name, run in runs for group in alike(run.tests)]
    for name, (first, *others) in groups[:_FAILURES_SHOWN]:
        cells = f", and in {len(others)} more cells" if others else ""
        yield from (
            "",
            f"### {first.outcome.upper()} {_text(first.id)} on {_text(name)}{cells}",
            "",
        )
        # Unlike a fenced block, an indented one cannot be ended by its content.
        yield from (f"    {line}" for line in describe_failure(first, _DETAIL_LIMIT).splitlines())
    yield from _more(len(groups) - _FAILURES_SHOWN)


def _more(count: int) -> list[str]:
    return ["", f"report.html has {count} more."] if count > 0 else []


def _row(*cells: str) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    line = " ".join(printable(text).split())[:500]
    return re.sub(r"[\\`*_\[\]|~#!$@]", r"\\\g<0>", line.replace("&", "&amp;")).replace("<", "&lt;")
