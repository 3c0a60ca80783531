"""What changed between two runs, test by test."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from zcbed.report.model import Result, Run

Kind = Literal["regressed", "unconfirmed", "undecided", "fixed", "changed", "added", "stayed"]
"""`unconfirmed` regressed once but not in the repeat. `undecided` has no answer on one side."""

_JUDGED = ("pass", "known", "fail")


@dataclass(frozen=True)
class Change:
    id: str
    kind: Kind
    before: Result | None
    after: Result | None


@dataclass(frozen=True)
class Comparison:
    before: Run
    after: Run
    changes: tuple[Change, ...]
    """One for every test of either run."""
    repeated: bool = False

    def of_kind(self, kind: Kind) -> list[Change]:
        return [change for change in self.changes if change.kind == kind]

    @property
    def doubt(self) -> str | None:
        """Why the lack of a regression would prove nothing."""
        after = self.after
        if undecided := len(self.of_kind("undecided")):
            return f"{undecided} {'test' if undecided == 1 else 'tests'} could not be compared"
        if len(after.tests) < after.selected:
            return f"the second run stopped after {len(after.tests)} of {after.selected} tests"
        if not any(map(_reached_its_subject, after.tests)):
            return "no test ran"
        return None

    def exit_status(self) -> int:
        return 1 if self.of_kind("regressed") else 2 if self.doubt else 0

    def confirmed_by(self, repeat: "Comparison") -> "Comparison":
        """Keep the first results, but call a regression only what the repeat bears out."""
        again = {change.id: change for change in repeat.changes}
        suspects = {change.id for change in self.of_kind("regressed")}
        some_confirmed = any(change.id in suspects for change in repeat.of_kind("regressed"))

        def kind(test_id: str) -> Kind:
            second = again.get(test_id)
            if second and _judged(second.before) and _judged(second.after):
                return "regressed" if second.kind == "regressed" else "unconfirmed"
            # A kernel that keeps crashing ends the repeat early.
            return "regressed" if some_confirmed else "undecided"

        changes = (replace(c, kind=kind(c.id)) if c.id in suspects else c for c in self.changes)
        return replace(self, changes=tuple(changes), repeated=True)


def compare_runs(before: Run, after: Run) -> Comparison:
    old, new = _by_id(before.tests), _by_id(after.tests)
    pairs = ((test_id, old.get(test_id), new.get(test_id)) for test_id in new | old)
    return Comparison(before, after, tuple(Change(i, _kind(a, b), a, b) for i, a, b in pairs))


def failed_to_boot(result: Result) -> bool:
    return result.message.startswith("the kernel panicked during boot")


def _by_id(results: Iterable[Result]) -> dict[str, Result]:
    return {result.id: result for result in results}


def _judged(result: Result | None) -> bool:
    return result is not None and result.outcome in _JUDGED


def _reached_its_subject(result: Result) -> bool:
    return _judged(result) and not failed_to_boot(result)


def _kind(before: Result | None, after: Result | None) -> Kind:
    if after is None or after.outcome == "error":
        return "undecided"
    if before is None or not _judged(before):
        if after.outcome == "fail":
            return "undecided"
        return "stayed" if before and before.outcome == after.outcome else "added"
    if after.outcome == "skip":
        return "undecided"
    if after.outcome == "pass":
        return "stayed" if before.outcome == "pass" else "fixed"
    if before.outcome == "pass":
        return "regressed"
    # Both failed. With --strict, a known fault has the outcome `fail`, so go by its name.
    if after.known_fault is None and (before.known_fault or (after.splat and not before.splat)):
        return "regressed"
    return "stayed" if before.known_fault == after.known_fault else "changed"
