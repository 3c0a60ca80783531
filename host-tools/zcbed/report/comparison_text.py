"""A comparison as plain text that can be pasted into a mail."""

import collections
import textwrap
from collections.abc import Iterable, Iterator

from zcbed.report.comparison import Change, Comparison, Kind
from zcbed.report.model import Result, Run
from zcbed.report.text import describe_counts, printable

_WIDTH, _LABEL = 72, 10
_HEADINGS: dict[Kind, str] = {
    "regressed": "Regressed",
    "unconfirmed": "Regressed once, but not in the repeat",
    "undecided": "Could not be compared",
    "fixed": "Fixed",
    "changed": "Fail in another way",
    "added": "Had no result before",
}
_TESTS_IN_FULL, _CELLS_SHOWN, _MESSAGE_LINES, _SPLAT_LINES = 5, 8, 8, 40


def conclusion(comparison: Comparison) -> str:
    if regressed := comparison.of_kind("regressed"):
        return f"REGRESSION in {len(regressed)} of {len(comparison.changes)} tests"
    if comparison.doubt:
        return f"NO VERDICT: {comparison.doubt}"
    if once := comparison.of_kind("unconfirmed"):
        return f"no regression confirmed, but {len(once)} of the tests failed once"
    return "no regression"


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
            confirmed = ", confirmed by a repeat" * (comparison.repeated and kind == "regressed")
            in_full = _TESTS_IN_FULL * (kind in ("regressed", "unconfirmed"))
            lines += ["", f"{heading}{confirmed} ({len(changes)}):", *_tests(changes, in_full)]

    stayed = comparison.of_kind("stayed")
    outcomes = collections.Counter(change.after.outcome for change in stayed if change.after)
    listed = [c for c in stayed if every_test or (c.after and c.after.outcome == "fail")]
    lines += ["", f"Stayed the same: {describe_counts(outcomes) if stayed else 'none'}"]
    return [printable(line).rstrip() for line in (*lines, *_tests(listed, 0))]


def _run(label: str, run: Run) -> Iterator[str]:
    kernel = run.kernel
    facts = [
        kernel.release,
        kernel.commit and f"commit {kernel.commit[:12]}{'-dirty' * ('-dirty' in kernel.commit)}",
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
    groups: dict[tuple[str, str], list[Change]] = collections.defaultdict(list)
    for change in changes:
        before, after = _outcome(change.before), _outcome(change.after)
        groups[change.id.partition("[")[0], f"{before} -> {after}"].append(change)
    for index, ((test, transition), group) in enumerate(groups.items()):
        yield from ("", f"  {test.removeprefix('guest-tests/')}")
        yield from _field("outcome", transition, indent=4)
        if cells := [c.id.partition("[")[2].removesuffix("]") for c in group if "[" in c.id]:
            more = f" and {len(cells) - _CELLS_SHOWN} more" * (len(cells) > _CELLS_SHOWN)
            yield from _field("in", ", ".join(cells[:_CELLS_SHOWN]) + more, indent=4)
        if result := group[0].after:
            yield from _evidence(result, in_full=index < in_full)


def _outcome(result: Result | None) -> str:
    if result is None:
        return "not run"
    if result.known_fault:
        return f"{result.outcome} ({result.known_fault})"
    return result.outcome


def _evidence(result: Result, *, in_full: bool) -> Iterator[str]:
    if in_full:
        yield from _field("promise", result.promise, indent=4)
    message = result.message.splitlines()[: _MESSAGE_LINES if in_full else 1]
    for number, line in enumerate(message):
        yield from _field("" if number else "happened", line[:400], indent=4)
    if in_full:
        # Traces and commands are useless once wrapped.
        splat = (result.splat or "").splitlines()
        yield from (f"      {line}" for line in splat[:_SPLAT_LINES])
        if len(splat) > _SPLAT_LINES:
            yield "      [...]"
        if result.repeat:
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
