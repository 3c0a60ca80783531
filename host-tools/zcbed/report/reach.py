"""How much of the kernel the races of a run have covered."""

import textwrap
from collections.abc import Iterable, Sequence

import pydantic

from zcbed.schema import Record


class Reach(Record):
    points: int = 0
    """At which a CPU was held."""
    accesses: int = 0
    """To memory, and calls and returns. A hold at any of them equals one at some point."""
    missed: list[str] = pydantic.Field(default_factory=list)
    """Points that an operation passed when it ran alone, but not when it was to be held."""
    reached: list[str] = pydantic.Field(default_factory=list)
    unreached: list[str] = pydantic.Field(default_factory=list)
    absent: list[str] = pydantic.Field(default_factory=list)
    """The functions of interest: those that ran on the held CPU, the others, and the nameless."""


def describe_points(reaches: Sequence[Reach]) -> list[str]:
    if not reaches:
        return []
    points, accesses = sum(r.points for r in reaches), sum(r.accesses for r in reaches)
    tests = sum(bool(reach.points) for reach in reaches)
    return [f"held a CPU at {points} points in {tests} tests; they stand for {accesses} accesses"]


def describe_gaps(reaches: Sequence[Reach]) -> list[str]:
    reached = {name for reach in reaches for name in reach.reached}
    unreached = {name for reach in reaches for name in reach.unreached} - reached
    absent = {name for reach in reaches for name in reach.absent} - reached - unreached
    return [
        *_listing("functions reached", reached),
        *_listing("not reached", unreached),
        *_listing("inlined, or not in this kernel and its loaded modules", absent),
        *_listing("points that did not come again", {p for r in reaches for p in r.missed}),
    ]


def _listing(title: str, names: Iterable[str]) -> list[str]:
    ordered = sorted(names)
    text = f"{title} ({len(ordered)}): {', '.join(ordered)}"
    return textwrap.wrap(text, 72, subsequent_indent="  ") if ordered else []
