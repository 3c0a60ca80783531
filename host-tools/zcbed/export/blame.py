"""From a failure to the claim about the kernel's answers that it lacked."""

from collections.abc import Iterator
from types import FrameType

from zcbed.export.script import Check, Claim
from zcbed.export.values import (
    WITNESS,
    Compared,
    Data,
    Event,
    FlagRead,
    Listing,
    Shown,
    Touched,
    Traced,
)

_IF_AND_RAISE = 2
"""How many lines a condition may stand above its `raise`."""


def check_of_assertion(frame: FrameType, line: int) -> Check | None:
    events = WITNESS.events
    own = [index for index, event in enumerate(events) if event.lines.get(frame, 0) >= line]
    shown = [index for index in own if isinstance(events[index], Shown)]
    if shown and isinstance(last := events[shown[-1]], Shown):
        got, wanted = _first_difference(last.got, last.wanted)
        if not (isinstance(got, Traced) or isinstance(wanted, Traced)):
            earlier = events[: shown[-1]]
            for sides in ((last.got, last.wanted), (last.wanted, last.got)):
                if claim := _of_flags(*sides, earlier) or _of_listing(*sides, earlier):
                    return Check((claim,))
            return None
    return _made_in(frame, line)


def check_of_raise(frame: FrameType, line: int) -> Check | None:
    return _made_in(frame, line - _IF_AND_RAISE)


def opposite(comparisons: list[Compared]) -> Check | None:
    """In `a or b` either would have done, and in `a and b` only the last was missing."""
    claims = [~each.truth for each in comparisons if each.outcome == comparisons[-1].outcome]
    return Check(tuple(dict.fromkeys(claims))) if claims else None


def _made_in(frame: FrameType, line: int) -> Check | None:
    """From the comparisons that a frame has made since it last came to a line."""
    made: list[Compared] = []
    for event in WITNESS.events:
        if event.lines.get(frame, line) < line:
            made.clear()
        elif isinstance(event, Compared) and next(iter(event.lines)) is frame:
            made.append(event)
    return opposite(made)


def _parts(got: object, wanted: object) -> Iterator[tuple[object, object]]:
    """The pair itself, and then the first pair of its members that differs, and so on."""
    yield got, wanted
    if isinstance(got, dict) and isinstance(wanted, dict) and got.keys() == wanted.keys():
        got, wanted = list(got.values()), [wanted[key] for key in got]
    if isinstance(got, list | tuple) and isinstance(wanted, list | tuple):
        pairs = [pair for pair in zip(got, wanted, strict=False) if pair[0] != pair[1]]
        if pairs and len(got) == len(wanted):
            yield from _parts(*pairs[0])


def _first_difference(got: object, wanted: object) -> tuple[object, object]:
    return list(_parts(got, wanted))[-1]


def _of_listing(got: object, wanted: object, earlier: list[Event]) -> Claim | None:
    touched = [event.explain for event in earlier if isinstance(event, Touched)]
    parts = list(_parts(got, wanted))
    for part, wish in parts:
        if isinstance(part, Listing | Data):
            return part.explain(part, wish)
    claims = (explain(*pair) for explain in touched[-1:] for pair in parts)
    return next(filter(None, claims), None)


def _of_flags(got: object, wanted: object, earlier: list[Event]) -> Claim | None:
    """If the booleans in `got` are those that were read last."""
    if not isinstance(_first_difference(got, wanted)[0], bool):
        return None
    values, wishes = _booleans(got), _booleans(wanted)
    events = [event for event in earlier if isinstance(event, FlagRead | Touched)]
    reads = [event for event in events[-len(values) :] if isinstance(event, FlagRead)]
    if [read.outcome for read in reads] != values or len(wishes) != len(values):
        return None
    return next(
        ~read.truth for read, wish in zip(reads, wishes, strict=True) if read.outcome != wish
    )


def _booleans(value: object) -> list[bool]:
    if isinstance(value, list | tuple):
        return [each for member in value for each in _booleans(member)]
    return [value] if isinstance(value, bool) else []
