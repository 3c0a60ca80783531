"""What changed between two runs, finding by finding."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from zcbed.report.finding import Finding
from zcbed.report.model import Result, Run
from zcbed.report.verdict import Verdict

Kind = Literal["regressed", "unconfirmed", "undecided", "fixed", "changed", "added", "stayed"]
"""`unconfirmed` regressed once but not in the repeat. `undecided` has no answer on one side."""

_JUDGED = ("pass", "known", "fail")


@dataclass(frozen=True)
class Change:
    id: str
    kind: Kind
    before: Result | None
    after: Result | None

    def new_findings(self) -> list[Finding]:
        return _lacking(self.before, self.after)

    def is_borne_out_by(self, repeat: "Change | None") -> bool:
        return repeat is not None and repeat.kind == "regressed" and not _only_noise(self, repeat)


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

    def verdict(self) -> Verdict:
        if regressed := self.of_kind("regressed"):
            text = f"REGRESSION in {len(regressed)} of {len(self.changes)} tests"
        elif self.doubt:
            text = f"NO VERDICT: {self.doubt}"
        elif once := self.of_kind("unconfirmed"):
            text = f"no regression confirmed, but {len(once)} of the tests failed once"
        else:
            text = "no regression"
        return Verdict(text, bool(regressed), bool(self.doubt))

    def confirmed_by(self, repeat: "Comparison") -> "Comparison":
        """Keep the first results, but call a regression only what the repeat bears out."""
        again = {change.id: change for change in repeat.changes}
        suspects = {change.id for change in self.of_kind("regressed")}
        some_confirmed = any(change.id in suspects for change in repeat.of_kind("regressed"))

        def kind(first: Change) -> Kind:
            second = again.get(first.id)
            if second and _judged(second.before) and _judged(second.after):
                return "regressed" if first.is_borne_out_by(second) else "unconfirmed"
            # A kernel that keeps crashing ends the repeat early.
            return "regressed" if some_confirmed else "undecided"

        changes = (replace(c, kind=kind(c)) if c.id in suspects else c for c in self.changes)
        return replace(self, changes=tuple(changes), repeated=True)


def compare_runs(before: Run, after: Run) -> Comparison:
    old, new = _by_id(before.tests), _by_id(after.tests)
    pairs = ((test_id, old.get(test_id), new.get(test_id)) for test_id in new | old)
    return Comparison(before, after, tuple(Change(i, _kind(a, b), a, b) for i, a, b in pairs))


def regressed(before: Result | None, after: Result) -> Change | None:
    kind = _kind(before, after)
    return Change(after.id, kind, before, after) if kind == "regressed" else None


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
    if _lacking(before, after):
        return "regressed"
    if not _lacking(after, before):
        return "stayed"
    return "fixed" if after.outcome == "pass" else "changed"


def _failures(result: Result | None) -> list[Finding]:
    found = result.every_finding() if result else []
    return [finding for finding in found if finding.kind != "error"]


def _lacking(base: Result | None, other: Result | None) -> list[Finding]:
    """The findings of `other` that `base` does not have. All of one known fault count as one."""
    had = {key for old in _failures(base) for key in (old.fingerprint, old.known_fault) if key}
    found = _failures(other)
    new = [
        finding for finding in found if had.isdisjoint((finding.fingerprint, finding.known_fault))
    ]
    if base and not base.findings and len(new) < len(found):
        # It was stored when a test ended at its first failure, and says nothing of later ones.
        return [finding for finding in new if not finding.known_fault]
    return new


def _only_noise(first: Change, second: Change) -> bool:
    """Whether the base's own numbers differ from run to run, and nothing else is new."""

    one, other = ({f.fingerprint: f for f in _failures(c.before)} for c in (first, second))
    unsteady = {(one | other)[key].likeness for key in one.keys() ^ other.keys()}
    return all(finding.likeness in unsteady for finding in second.new_findings())
