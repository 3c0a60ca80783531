"""A comparison as plain text that can be pasted into a mail."""

import collections
import textwrap
from collections.abc import Iterable, Iterator

from zcbed.report.comparison import Change, Comparison, Kind
from zcbed.report.model import Result, Run
from zcbed.report.text import abridged, caveat, describe_counts, likeness, printable

_WIDTH, _LABEL = 72, 10
_HEADINGS: dict[Kind, str] = {
    "regressed": "Regressed",
    "unconfirmed": "Regressed once, but not in the repeat",
    "undecided": "Could not be compared",
    "fixed": "Fixed",
    "changed": "Fail with fewer findings",
    "added": "Had no result before",
}
_TESTS_IN_FULL, _MESSAGE_LINES, _SPLAT_LINES = 5, 8, 40


def describe_comparison(comparison: Comparison, *, every_test: bool = False) -> list[str]:
    """With `every_test`, also name the tests that passed or were skipped in both runs."""
    before, after = comparison.before, comparison.after
    lines = [*_run("Before", before), *_run("After", after)]
    for machine in dict.fromkeys(map(_machine, (before, after))):
        lines += _field("Machine", machine)
    for note in after.notes:
        lines += _field("Note", note if note in before.notes else f"only after: {note}")
    for note in before.notes:
        lines += [] if note in after.notes else _field("Note", f"only before: {note}")

    for kind, heading in _HEADINGS.items():
        if changes := comparison.of_kind(kind):
            confirmed = (
                ", confirmed by a repeat" if comparison.repeated and kind == "regressed" else ""
            )
            in_full = _TESTS_IN_FULL if kind in ("regressed", "unconfirmed") else 0
            lines += ["", f"{heading}{confirmed} ({len(changes)}):", *_tests(changes, in_full)]

    stayed = comparison.of_kind("stayed")
    outcomes = collections.Counter(change.after.outcome for change in stayed if change.after)
    listed = [c for c in stayed if every_test or (c.after and c.after.outcome == "fail")]
    lines += ["", f"Stayed the same: {describe_counts(outcomes) if stayed else 'none'}"]
    lines += _tests(listed, 0)
    if lack := caveat([before, after]):
        lines += ["", f"{lack.removeprefix('; ')}."]
    return [printable(line).rstrip() for line in lines]


def describe_changes(changes: Iterable[Change]) -> list[str]:
    return [printable(line).rstrip() for line in _tests(changes, _TESTS_IN_FULL)]


def _run(label: str, run: Run) -> Iterator[str]:
    kernel = run.kernel
    facts = [
        kernel.release,
        kernel.commit
        and f"commit {kernel.commit[:12]}{'-dirty' if '-dirty' in kernel.commit else ''}",
        kernel.config_hash and f"config {kernel.config_hash}",
        kernel.profile != "default" and f"profile {kernel.profile}",
    ]
    yield from _field(label, ", ".join(fact for fact in facts if fact))
    for title in kernel.patches:
        yield from _field("", f"+ {title}")
    yield from _field("", describe_counts(run.counts()))


def _machine(run: Run) -> str:
    machine = run.machine
    qemu = machine.qemu.replace(" emulator version", "").partition(" (")[0]
    return ", ".join(filter(None, (qemu, machine.accel, machine.network, machine.append)))


def _tests(changes: Iterable[Change], in_full: int) -> Iterator[str]:
    """The cells of one test that changed in the same way share an entry."""
    groups: dict[tuple[str, ...], list[Change]] = collections.defaultdict(list)
    for change in changes:
        transition = f"{_outcome(change.before)} -> {_outcome(change.after)}"
        groups[change.id.partition("[")[0], transition, *likeness(change.after)].append(change)
    for index, ((test, transition, *_), group) in enumerate(groups.items()):
        yield from ("", f"  {test.removeprefix('guest-tests/')}")
        yield from _field("outcome", transition, indent=4)
        if cells := [c.id.partition("[")[2].removesuffix("]") for c in group if "[" in c.id]:
            yield from _field("in", abridged(cells), indent=4)
        yield from _evidence(group[0], in_full=index < in_full)


def _outcome(result: Result | None) -> str:
    if result is None:
        return "not run"
    if result.known_fault:
        return f"{result.outcome} ({result.known_fault})"
    return result.outcome


def _evidence(change: Change, *, in_full: bool) -> Iterator[str]:
    if (result := change.after) is None:
        return
    if in_full:
        yield from _field("promise", result.promise, indent=4)
    if result.outcome == "skip":
        yield from _field("happened", result.message[:400], indent=4)
    new = change.new_findings()
    for finding in result.every_finding():
        as_before = new and finding not in new and finding.kind != "error"
        lines = finding.happened.splitlines()[:_MESSAGE_LINES]
        for number, line in enumerate(lines if in_full and not as_before else [finding.headline]):
            yield from _field(
                "" if number else "before" if as_before else "happened", line[:400], 4
            )
        if in_full and not as_before:
            # Traces and commands are useless once wrapped.
            splat = "\n".join(filter(None, (finding.interleaving, finding.report))).splitlines()
            yield from (f"      {line}" for line in splat[:_SPLAT_LINES])
            if len(splat) > _SPLAT_LINES:
                yield "      [...]"
    if in_full and result.repeat:
        yield f"    {'repeat:':{_LABEL}}{result.repeat}"


def _field(label: str, text: str, indent: int = 0) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=f"{' ' * indent}{label and label + ':':{_LABEL}}",
        subsequent_indent=" " * (indent + _LABEL),
        break_long_words=False,
        break_on_hyphens=False,
    )
