"""Whether a kernel is slower than its baseline."""

from dataclasses import dataclass
from typing import NamedTuple

from zcbed.bench.model import Measurement
from zcbed.errors import ZcbedError
from zcbed.machine.virtme import corrupts_flags
from zcbed.report.verdict import Verdict

DEFAULT_THRESHOLD = 3.0
_PHASES = ("send", "peer", "read", "system")
"""Of a zerocopy row each on its own: a few percent of the smallest would vanish in the sum."""
_ROWS_SHOWN = 12
_CMPXCHG16B_BIAS = 2.2


class Shift(NamedTuple):
    row: str
    phase: str
    before: float
    after: float

    @property
    def percent(self) -> float:
        return 100 * (self.after / self.before - 1)

    def __str__(self) -> str:
        costs = f"{self.before:.0f} -> {self.after:.0f} instructions"
        return f"{self.row}: {self.phase} {costs} ({self.percent:+.1f}%)"


@dataclass(frozen=True)
class Gate:
    threshold: float
    shifts: list[Shift]
    """The worst of each row, worst first."""
    missing: list[str]
    bias: float
    """By how many percent the same kernel may seem slower than in the baseline."""

    @property
    def slower(self) -> list[Shift]:
        return [shift for shift in self.shifts if shift.percent > self.threshold + self.bias]

    @property
    def verdict(self) -> Verdict:
        rows, margin = f"of {len(self.shifts)} gated rows", f"by more than {self.threshold:g}%"
        doubt = "the gated rows are not those of the baseline"
        if unclear := any(shift.percent > self.threshold for shift in self.shifts):
            doubt = f"an older zcbed counted up to {self.bias}% less; measure the baseline again"
        conclusions = (
            f"none {rows} is slower {margin}",
            f"SLOWER {margin} in {len(self.slower)} {rows}",
            f"NO VERDICT: {doubt}",
        )
        return Verdict.worded(conclusions, self.slower, unclear or self.missing or not self.shifts)

    def describe(self, *, every_row: bool = True) -> list[str]:
        shown = self.slower if every_row else self.slower[:_ROWS_SHOWN]
        lines = [f"slower: {shift}" for shift in shown]
        lines += [f"and {len(self.slower) - len(shown)} more"] if shown != self.slower else []
        lines += [f"worst: {shift}" for shift in self.shifts[:1] if not self.slower]
        return lines + [f"not measured: {name}" for name in self.missing]


def check_comparable(baseline: Measurement, **ours: str) -> None:
    theirs = {
        "benchmark": baseline.benchmark,
        "meter": baseline.meter,
        "architecture": baseline.kernel.arch,
        "QEMU": baseline.machine.qemu,
    }
    for what, value in ours.items():
        if theirs[what] != value:
            subject = what.replace("QEMU", "QEMU version")
            raise ZcbedError(f"the baseline's {subject} is '{theirs[what]}', not '{value}'")
    if not any(row.gated for row in baseline.rows):
        raise ZcbedError(
            "the baseline has no gated rows: only rows that never wait repeat, "
            "and only with --meter instructions"
        )


def gate(baseline: Measurement, current: Measurement, threshold: float) -> Gate:
    rows = {row.case: row for row in current.rows}
    shifts, missing = [], []
    for before in (row for row in baseline.rows if row.gated):
        if (after := rows.get(before.case)) is None:
            missing.append(before.case.name)
            continue
        # How a large copy's cost divides depends on the page allocator's state.
        gated = _PHASES if before.case.method == "zerocopy" else ("system",)
        costs = ((phase, getattr(before, phase), getattr(after, phase)) for phase in gated)
        phases = [
            Shift(before.case.name, phase, old, new) for phase, old, new in costs if old and new
        ]
        shifts += sorted(phases, key=lambda shift: shift.percent)[-1:]
    affected = corrupts_flags(baseline.kernel.arch, baseline.machine.qemu)
    bias = _CMPXCHG16B_BIAS if affected and baseline.version < 3 <= current.version else 0
    return Gate(threshold, sorted(shifts, key=lambda shift: -shift.percent), missing, bias)
