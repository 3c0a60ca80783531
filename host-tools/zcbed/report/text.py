"""Results as plain text, for the terminal and for other formats to embed."""

import collections
import re
import textwrap
from collections.abc import Iterable, Sequence

from zcbed.report.model import NO_TOPOLOGY, OUTCOMES, Outcome, Result, Run

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_TIMELINE_SHOWN, _FAILURES_SHOWN = 12, 20


def printable(text: str) -> str:
    """Spell out control characters, which would steer a terminal and are illegal in XML."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def describe_failure(result: Result) -> str:
    earlier = ["..."] * (len(result.timeline) > _TIMELINE_SHOWN)
    parts = {
        "promise": result.promise,
        "happened": result.message,
        "timeline": "\n".join(earlier + result.timeline[-_TIMELINE_SHOWN:]),
        "kernel": result.splat,
        "files": " ".join(filter(None, (result.console, result.pcap))),
        "repeat": result.repeat,
        "explain": result.explain,
    }
    return printable(
        "\n".join(
            f"{label + ':':10}{textwrap.indent(text, ' ' * 10).lstrip()}"
            for label, text in parts.items()
            if text
        )
    )


def failures(run: Run) -> list[str]:
    """One cell of each failing test in full, since its other cells mostly say the same."""
    groups: dict[tuple[str, Outcome], list[Result]] = collections.defaultdict(list)
    for result in run.tests:
        if result.outcome in ("fail", "error"):
            # One broken environment spoils many tests in the same words.
            cause = result.id.partition("[")[0] if result.outcome == "fail" else result.message
            groups[cause, result.outcome].append(result)
    lines = []
    for index, (first, *others) in enumerate(groups.values()):
        lines.append(printable(f"{first.outcome.upper()} {first.id}"))
        if index < _FAILURES_SHOWN:
            lines.append(describe_failure(first))
        if others:
            cells = [_cell_or_name(result, first) for result in others]
            more = f" and {len(cells) - 8} more" * (len(cells) > 8)
            lines.append(printable(f"{'also in:':10}{', '.join(cells[:8])}{more}"))
        lines.append("")
    return lines


def _cell_or_name(result: Result, first: Result) -> str:
    test, _, cell = result.id.partition("[")
    same_test = test == first.id.partition("[")[0]
    return cell.removesuffix("]") if same_test else result.id.partition("::")[2]


def describe_counts(counts: collections.Counter[Outcome]) -> str:
    def shout(outcome: Outcome) -> str:
        return outcome.upper() if outcome in ("fail", "error") else outcome

    return ", ".join(f"{counts[name]} {shout(name)}" for name in OUTCOMES if counts[name]) or "-"


def topology_table(results: Iterable[Result]) -> list[str]:
    cells: dict[str, dict[str, collections.Counter[Outcome]]] = collections.defaultdict(
        lambda: collections.defaultdict(collections.Counter)
    )
    for result in results:
        column = f"{result.protocol}-{result.family}" if result.protocol else "other"
        cells[result.topology or NO_TOPOLOGY][column][result.outcome] += 1
    columns = sorted(
        {name for row in cells.values() for name in row}, key=lambda n: (n == "other", n)
    )
    rows = [["topology", *columns]]
    rows += [[name, *(describe_counts(cells[name][c]) for c in columns)] for name in sorted(cells)]
    return aligned(rows)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def summary(run: Run) -> list[str]:
    machine = ", ".join(filter(None, (run.machine.accel, run.machine.network)))
    lines = [*topology_table(run.tests), ""] if run.tests else []
    for outcome, label in (("known", "known fault"), ("skip", "skipped")):
        reasons = collections.Counter(
            result.known_fault or result.message
            for result in run.tests
            if result.outcome == outcome
        )
        lines += (f"{label}: {reason} ({count})" for reason, count in reasons.items())
    lines += (f"note: {note}" for note in run.notes)
    if len(run.tests) < run.selected:
        lines.append(f"note: the run stopped after {len(run.tests)} of {run.selected} tests")
    verdict = ("PASS", "FAIL", "NO VERDICT")[run.exit_status()]
    lines.append(f"kernel: {run.kernel.release} ({run.kernel.image}); {machine or 'not booted'}")
    lines.append(f"{verdict}: {describe_counts(run.counts())}")
    return [printable(line) for line in lines]
