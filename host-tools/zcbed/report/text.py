"""Results as plain text, for the terminal and for other formats to embed."""

import collections
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence

from zcbed.errors import without_numbers
from zcbed.options import NO_TOPOLOGY
from zcbed.report.model import OUTCOMES, Outcome, Result, Run
from zcbed.report.reach import describe_points

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_TIMELINE_SHOWN, _FAILURES_SHOWN, _NAMES_SHOWN = 12, 20, 8


def printable(text: str) -> str:
    """Spell out control characters, which would steer a terminal and are illegal in XML."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def abridged(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else shown


def likeness(result: Result | None) -> list[str]:
    """Equal for results that say the same but for their numbers, so that one can stand for all."""
    found = result.every_finding() if result else []
    # The same mistake in another line of a program is another mistake.
    places = {finding.place or "" for finding in found if finding.kind == "program"}
    return sorted({without_numbers(finding.headline) for finding in found} | places)


def finding_parts(result: Result) -> list[tuple[str, str]]:
    """The labelled texts that tell what happened."""
    parts = [("happened", result.message if result.outcome == "skip" else None)]
    for finding in result.every_finding():
        parts += [("happened", finding.happened), ("race", finding.interleaving)]
        parts += [("evidence", finding.evidence)]
        parts += [("kernel", finding.report), ("known as", finding.known_fault)]
    return [(label, text) for label, text in parts if text]


def describe_failure(result: Result, limit: int = sys.maxsize) -> str:
    """Within `limit` characters, which the parts share so that no finding crowds out another."""
    events = result.timeline[-_TIMELINE_SHOWN:]
    parts = [
        ("promise", result.promise),
        *finding_parts(result),
        ("timeline", "\n".join(events if events == result.timeline else ["...", *events])),
        ("files", " ".join(filter(None, (result.console, result.pcap)))),
        ("repeat", result.repeat),
        ("explain", result.explain),
    ]
    texts = [
        printable(f"{label + ':':10}{textwrap.indent(text, ' ' * 10).lstrip()}")
        for label, text in parts
        if text
    ]
    share = limit // len(texts) - 1 if sum(map(len, texts)) + len(texts) > limit else limit
    return "\n".join(text[:share] for text in texts)


def alike(results: Iterable[Result]) -> list[list[Result]]:
    """The failures and errors, in groups of which the first says it all."""
    groups: dict[tuple[str, ...], list[Result]] = collections.defaultdict(list)
    for result in results:
        if result.outcome in ("fail", "error"):
            # One broken environment spoils many tests in the same words.
            cause = result.id.partition("[")[0] if result.outcome == "fail" else result.message
            groups[cause, *likeness(result)].append(result)
    return list(groups.values())


def failures(run: Run) -> list[str]:
    lines = []
    for index, (first, *others) in enumerate(alike(run.tests)):
        lines.append(f"{first.outcome.upper()} {first.id}")
        if index < _FAILURES_SHOWN:
            lines.append(describe_failure(first))
        else:
            lines += (f"{'happened:':10}{finding.headline}" for finding in first.every_finding())
        if others:
            lines.append(f"{'also in:':10}{abridged([_cell_or_name(r, first) for r in others])}")
        lines.append("")
    return list(map(printable, lines))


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


def caveat(runs: Iterable[Run]) -> str:
    """For a verdict's own line, which may be all that anyone reads."""
    lacking = any(run.machine.lacks_virtio_net for run in runs)
    return "; virtio-net was NOT TESTED, for lack of taps" if lacking else ""


def summary(run: Run) -> list[str]:
    machine = ", ".join(filter(None, (run.machine.accel, run.machine.network)))
    lines = [*topology_table(run.tests), ""] if run.tests else []
    reasons = collections.Counter(
        f"known fault: {name}" for result in run.tests for name in result.known_faults()
    )
    reasons.update(f"skipped: {result.message}" for result in run.tests if result.outcome == "skip")
    lines += (f"{reason} ({count})" for reason, count in reasons.items())
    lines += describe_points(run.reaches())
    lines += (f"note: {note}" for note in run.notes)
    if len(run.tests) < run.selected:
        lines.append(f"note: the run stopped after {len(run.tests)} of {run.selected} tests")
    lines.append(f"kernel: {run.kernel.release} ({run.kernel.image}); {machine or 'not booted'}")
    lines.append(f"{run.verdict().conclusion}: {describe_counts(run.counts())}{caveat([run])}")
    return [printable(line) for line in lines]
