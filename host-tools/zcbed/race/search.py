"""Choose the points at which to hold an operation, so that no other point could differ.

Hold the first operation after some access, and see which memory the second touches. While the
first then keeps clear of that memory, a later hold would show the second just the same. So the
next point is the first access that conflicts: both touch the same 8 bytes, and one of them writes.
"""

from collections.abc import Container, Generator, Iterable
from dataclasses import dataclass, field

from zcbed.machine.hold_plugin import WOKEN, WRITTEN, Interleaving, Point, Trace

_ATTEMPTS = 3


@dataclass
class Tally:
    held: list[Point] = field(default_factory=list)
    missed: list[Point] = field(default_factory=list)
    """Points that an operation reached when it ran alone, but not when it was to be held."""
    accesses: int = 0
    """How many the points stand for."""


def search(
    survey: Interleaving, tally: Tally, *, focused: bool, ignored: Container[int] = ()
) -> Generator[Point, Interleaving, None]:
    """Yield each point, and be sent what happened there. In `survey` nothing was held."""
    route = survey.first
    eligible = _in_focus(survey, ignored) if focused else b"\1" * len(route.cells)
    tally.accesses += eligible.count(1)
    position: int | None = 0
    while position is not None and (position := eligible.find(1, position)) >= 0:
        point = route.point(position)
        for _ in range(_ATTEMPTS):
            run = yield point
            if run.held_after and not run.timed_out:
                tally.held.append(point)
                following = _next_position(route, position, run, ignored)
                break
        else:
            tally.missed.append(point)
            following = None
        # One run alone, which an interrupt may have cut short, must not end the search.
        position = following or _conflict(route, position + 1, survey.second.cells, ignored)


def conflicting_instructions(run: Interleaving, ignored: Container[int] = ()) -> set[int]:
    touched = set(run.second.cells)
    accesses = zip(run.first.instructions, run.first.cells, strict=True)
    return {at for at, cell in accesses if _clashes(cell, touched) and cell not in ignored}


def _next_position(
    route: Trace, position: int, run: Interleaving, ignored: Container[int]
) -> int | None:
    conflict = _conflict(run.first, run.held_after, run.second.cells, ignored)
    if conflict is None:
        return None
    # Interrupts make each run a little different. Of the two ways to find the access on the route,
    # trust the earlier: too early costs a point, and too late would skip some.
    by_distance = position + 1 + conflict - run.held_after
    by_visit = route.position(run.first.point(conflict))
    return min(by_visit, by_distance) if by_visit and by_visit > position else by_distance


def _conflict(
    trace: Trace, start: int, others: Iterable[int], ignored: Container[int]
) -> int | None:
    touched, cells = set(others), trace.cells
    for index in range(start, len(cells)):
        if _clashes(cells[index], touched) and cells[index] not in ignored:
            return index
    return None


def _clashes(cell: int, touched: set[int]) -> bool:
    # A thread that is woken may run on the other CPU, and touch anything.
    return cell | WRITTEN in touched or cell ^ WRITTEN in touched or cell == WOKEN


def _in_focus(survey: Interleaving, ignored: Container[int]) -> bytes:
    """The accesses in a chosen function, and those that conflict with the other CPU's in one."""
    first, second = survey.first, survey.second
    touched = {cell for cell, flag in zip(second.cells, second.focused, strict=True) if flag}
    return bytes(
        bool(flag or (_clashes(cell, touched) and cell not in ignored and cell != WOKEN))
        for cell, flag in zip(first.cells, first.focused, strict=True)
    )
