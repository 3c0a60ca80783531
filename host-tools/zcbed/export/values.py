"""Values that remember which C expression gives them, and tell when a test compares them."""

import errno
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Self

from zcbed.export import literals
from zcbed.export.script import Claim

Explanation = Callable[[Any, Any], Claim | None]
"""Given what a test got and wanted, the claim that is missing. None if it got that elsewhere."""

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "/", "truediv": "/"}
_ARITHMETIC |= {"mod": "%", "and": "&", "rshift": ">>"}
_BYSTANDERS = ("zcbed.export.", "zcbed.guest.checks", "zcbed.guest.patience")


def callers(frame: FrameType | None) -> dict[FrameType, int]:
    """The line that each frame is at, from the innermost that is no bystander up to pytest's."""
    lines = {}
    while frame and not (module := frame.f_globals.get("__name__", "")).startswith("_pytest"):
        if not module.startswith(_BYSTANDERS):
            lines[frame] = frame.f_lineno
        frame = frame.f_back
    return lines


@dataclass
class Event:
    lines: dict[FrameType, int] = field(
        default_factory=lambda: callers(sys._getframe()), init=False
    )


@dataclass
class Compared(Event):
    claim: Claim
    outcome: bool

    @property
    def truth(self) -> Claim:
        return self.claim if self.outcome else ~self.claim


class FlagRead(Compared):
    """Python has no other booleans than its own two, so to read one counts as a comparison."""


@dataclass
class Touched(Event):
    explain: Explanation


@dataclass
class Shown(Event):
    """The two sides of a comparison that failed a test."""

    got: object
    wanted: object


@dataclass
class Witness:
    events: list[Event] = field(default_factory=list)
    muted: bool = True

    def note(self, event: Event) -> None:
        # A call's own look at its result is no check.
        place = next(iter(event.lines), None)
        if not self.muted and place and place.f_globals["__name__"] != "zcbed.guest.process":
            self.events.append(event)


WITNESS = Witness()


class Traced:
    expression: str

    def _compare(self, name: str, other: object, plain: Any) -> Any:
        outcome = getattr(plain, f"__{name}__")(other)
        if name in ("eq", "ne") and outcome is NotImplemented:
            outcome = name == "ne"
        if claim := _claim(self.expression, _COMPARISONS[name], other):
            WITNESS.note(Compared(claim, bool(outcome)))
        return outcome


def _claim(left: str, symbol: str, other: object) -> Claim | None:
    if left.startswith("(") and " & " not in left:
        left = left[1:-1]
    if isinstance(other, Traced):
        return Claim(left, symbol, other.expression)
    if isinstance(other, int):
        return Claim(left, symbol, literals.status(int(other)))
    if isinstance(other, str) and other in ("ok", "sent") and symbol in ("==", "!="):
        return Claim(left, ">=" if symbol == "==" else "<", "0")
    if isinstance(other, str) and isinstance(getattr(errno, other, None), int):
        return Claim(left, symbol, f"-{other}")
    return None


class Number(Traced, int):
    def __new__(cls, value: int, expression: str) -> Self:
        number = super().__new__(cls, value)
        number.expression = expression
        return number

    def __getnewargs__(self) -> Any:
        return int(self), self.expression

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return int.__hash__(self)

    def _combine(self, name: str, other: object, swapped: bool) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        theirs = other.expression if isinstance(other, Number) else str(int(other))
        sides = [(int(self), self.expression), (int(other), theirs)]
        (first, left), (second, right) = reversed(sides) if swapped else sides
        value = getattr(operator, f"__{name}__")(first, second)
        if name in ("floordiv", "truediv") and first % second:
            # C rounds a quotient towards 0, and only a shift rounds it down.
            shifts = name == "floordiv" and second.bit_count() == 1 and not swapped
            return Number(value, f"({left} >> {second.bit_length() - 1})") if shifts else value
        return Number(int(value), f"({left} {_ARITHMETIC[name]} {right})")


class Outcome(Traced, str):
    """How a call ended, in the words of `outcome_of`. The expression gives its result."""

    def __new__(cls, value: str, expression: str) -> Self:
        outcome = super().__new__(cls, value)
        outcome.expression = expression
        return outcome

    def __eq__(self, other: object) -> Any:
        return self._compare("eq", other, str(self))

    def __ne__(self, other: object) -> Any:
        return self._compare("ne", other, str(self))

    def __hash__(self) -> int:
        return str.__hash__(self)


def _give_operators_to_number() -> None:
    def comparison(name: str) -> Callable[[Number, object], Any]:
        def compare(self: Number, other: object) -> Any:
            return self._compare(name, other, int(self))

        return compare

    def arithmetic(name: str, swapped: bool) -> Callable[[Number, object], Any]:
        return lambda self, other: self._combine(name, other, swapped)

    for name in _COMPARISONS:
        setattr(Number, f"__{name}__", comparison(name))
    for name in _ARITHMETIC:
        setattr(Number, f"__{name}__", arithmetic(name, swapped=False))
        setattr(Number, f"__r{name}__", arithmetic(name, swapped=True))


_give_operators_to_number()


class Listing(list[Any]):
    """Tests make other values of it, so `explain` has to recognise those."""

    def __init__(self, items: Any, explain: Explanation) -> None:
        super().__init__(items)
        self.explain = explain
        WITNESS.note(Touched(explain))

    def __iter__(self) -> Iterator[Any]:
        WITNESS.note(Touched(self.explain))
        return super().__iter__()

    def __len__(self) -> int:
        WITNESS.note(Touched(self.explain))
        return super().__len__()

    def __bool__(self) -> bool:
        if len(self):
            WITNESS.note(Shown(self, []))
        return bool(super().__len__())


class Data(bytes):
    explain: Explanation


def flag(value: bool, claim: Claim) -> bool:
    """`claim` says in C that it is true."""
    WITNESS.note(FlagRead(claim, value))
    return value
