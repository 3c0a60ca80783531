"""What a set of runs comes to, alone or against a baseline."""

import collections
import functools
from dataclasses import dataclass, field

from zcbed.errors import ZcbedError
from zcbed.options import NO_TOPOLOGY
from zcbed.report.comparison import Change, Comparison, compare_runs
from zcbed.report.comparison_text import describe_comparison
from zcbed.report.model import Outcome, Run, verdict_on
from zcbed.report.runset import RunSet
from zcbed.report.text import aligned, caveat, describe_counts, failures, printable
from zcbed.report.verdict import Verdict

_HEADING_LIMIT = 30

Grid = dict[str, dict[str, collections.Counter[Outcome]]]


@dataclass(frozen=True)
class Overview:
    results: RunSet
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    """With a baseline: one for each kernel."""

    @classmethod
    def of(cls, results: RunSet, baseline: RunSet | None = None) -> "Overview":
        if baseline is None:
            return cls(results)
        names = results.matrix.kernels if results.matrix else list(results.runs)
        partners = pair_names(names, baseline)
        comparisons = {
            name: compare_runs(_limited_to(run, partners.get(name)), run)
            for name, run in results.runs.items()
        }
        return cls(results, comparisons)

    def changes(self) -> list[tuple[str, Change]]:
        return [
            (name, change)
            for name, comparison in self.comparisons.items()
            for change in comparison.changes
            if change.kind != "stayed"
        ]

    @functools.cached_property
    def verdict(self) -> Verdict:
        counts, gaps = self.results.counts(), self.results.gaps()
        if not self.comparisons:
            return verdict_on(counts, complete=not gaps)
        kinds = {change.kind for _, change in self.changes()}
        executed = counts["pass"] + counts["known"] + counts["fail"]
        words = ("NO REGRESSION", "REGRESSION", "NO VERDICT")
        return Verdict.worded(
            words, "regressed" in kinds, gaps or "undecided" in kinds or not executed
        )

    def headline(self) -> str:
        incomplete = ", INCOMPLETE" if self.results.gaps() else ""
        counts = describe_counts(self.results.counts()) + caveat(self.results.runs.values())
        return f"{self.verdict.conclusion}{incomplete}: {counts}"

    def notes(self) -> list[str]:
        results = self.results
        notes = [*(f"incomplete: {gap}" for gap in results.gaps()), *results.notes]
        for name, run in results.runs.items():
            notes += (note if results.plain else f"{name}: {note}" for note in run.notes)
        if self.comparisons:
            kinds = collections.Counter(change.kind for _, change in self.changes())
            changed = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
            notes.append(f"against the baseline: {changed or 'no change'}")
        return notes

    def grid(self) -> Grid:
        """The outcomes by topology and kernel."""
        grid: Grid = collections.defaultdict(
            lambda: {name: collections.Counter() for name in self.results.runs}
        )
        for name, result in self.results.results():
            grid[result.topology or NO_TOPOLOGY][name][result.outcome] += 1
        return dict(sorted(grid.items(), key=lambda row: (row[0] == NO_TOPOLOGY, row[0])))

    def describe(self) -> str:
        """For the terminal. The last line is the verdict."""
        lines: list[str] = []
        for name, run in self.results.runs.items():
            comparison = self.comparisons.get(name)
            if comparison and any(change.kind != "stayed" for change in comparison.changes):
                lines += [f"== {name}", *describe_comparison(comparison), ""]
            elif not comparison and (details := failures(run)):
                lines += [f"== {name}", *details]
        rows = [[name, *map(describe_counts, row.values())] for name, row in self.grid().items()]
        headings = list(self.results.runs)
        if len(headings) > 1 and max(map(len, headings)) > _HEADING_LIMIT:
            lines += (f"[{number}] {name}" for number, name in enumerate(headings, 1))
            headings = [f"[{number}]" for number, _ in enumerate(headings, 1)]
        lines += [*aligned([["topology", *headings], *rows]), ""]
        lines += [*(f"note: {note}" for note in self.notes()), self.headline()]
        return printable("\n".join(lines))


def pair_names(names: list[str], baseline: RunSet) -> dict[str, Run]:
    """The baseline's run for each kernel. A single run is the baseline of any single kernel."""
    if len(names) == 1 and baseline.plain:
        return {names[0]: next(iter(baseline.runs.values()))}
    partners = {name: baseline.runs[name] for name in names if name in baseline.runs}
    if not partners:
        raise ZcbedError(
            f"the baseline is from another matrix: it has {', '.join(baseline.runs)}, "
            f"and none of {', '.join(names)}"
        )
    return partners


def _limited_to(run: Run, before: Run | None) -> Run:
    """A shard or a selection is not to blame for the tests that it leaves out."""
    ids = {result.id for result in run.tests}
    tests = [result for result in before.tests if result.id in ids] if before else []
    return (before or run).model_copy(update={"tests": tests, "selected": len(tests)})
