"""A test's calls as C statements and commands, and the one check at their end."""

import re
import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

VARIABLE = re.compile(r"@([a-z_]+)\d+")
"""How a variable is written until it gets its name. No literal has an @."""

HOST = "host"
"""The namespace that stands in for the guest's initial one."""

IPROUTE_TOOLS = ("ip", "tc", "bridge")

Wiring = Literal["dummy", "veth", "nic"]
_OPPOSITE = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


@dataclass(frozen=True)
class Command:
    namespace: str
    words: tuple[str, ...]
    stdin: str = ""

    def __str__(self) -> str:
        tool, *rest = self.words
        words = [tool, "-n", self.namespace, *rest]
        if tool not in IPROUTE_TOOLS:
            words = ["ip", "netns", "exec", self.namespace, *self.words]
        feed = f"printf %s {shlex.quote(self.stdin)} | " if self.stdin else ""
        return feed + shlex.join(words)


@dataclass(frozen=True, eq=False)
class Step:
    code: str | Command
    """A statement without its semicolon, or the value of `variable`."""
    namespace: str | None = None
    """Where the statement has to be made, if that matters."""
    variable: str | None = None
    type: str = "int"
    otherwise: str | None = None
    """The statement if nothing uses the variable. With none, the step has no effect."""
    look: bool = False
    """Whether it can be repeated until its value is right."""
    needed_by: str | None = None
    """With this pattern, it is left out unless another step matches."""
    role: Literal["action", "setup", "wait", "payload", "obstacle"] = "action"
    """`setup` goes into run.sh. For an `obstacle`, the code says what no program can do."""

    @property
    def text(self) -> str:
        return str(self.code)

    @property
    def uses(self) -> set[str]:
        return variables_in(self.text if isinstance(self.code, str) else "")

    @property
    def inert(self) -> bool:
        return bool(self.variable) and self.otherwise is None


@dataclass(frozen=True)
class Claim:
    left: str
    operator: str
    right: str
    position: int = 0
    """How many steps precede it, at least."""

    def __str__(self) -> str:
        return f"{self.left} {self.operator} {self.right}"

    def __invert__(self) -> "Claim":
        return replace(self, operator=_OPPOSITE[self.operator])


@dataclass(frozen=True)
class Check:
    claims: tuple[Claim, ...]
    """A sound kernel makes one of them true."""
    universal: bool = False
    """Whether that is so whatever the program does before."""


@dataclass(frozen=True)
class Script:
    steps: tuple[Step, ...]
    check: Check
    repeated: bool
    """Whether the check can be made again, until it holds."""
    nic_namespace: str | None = None
    wiring: Wiring = "nic"

    @classmethod
    def ending_in(cls, check: Check, steps: list[Step], nic_namespace: str | None) -> Self:
        """The steps up to the last one that the check is about."""
        used = variables_in(*map(str, check.claims))
        ends = [index + 1 for index, step in enumerate(steps) if step.variable in used]
        before = steps[: max([*ends, *(claim.position for claim in check.claims)])]
        claims = tuple(looking_anew(claim, before) for claim in check.claims)
        repeated = claims != check.claims or any(claim.position for claim in claims)
        return cls(tuple(before), replace(check, claims=claims), repeated, nic_namespace).pruned()

    @property
    def checked(self) -> set[str]:
        return variables_in(*map(str, self.check.claims))

    @property
    def first_namespace(self) -> str:
        """Where the program starts."""
        return next((step.namespace for step in self.steps if step.namespace), HOST)

    @property
    def needs_nics(self) -> bool:
        return self.nic_namespace is not None and self.wiring == "nic"

    def pruned(self) -> Self:
        """Without the steps that nothing needs."""
        used, kept = self.checked, []
        for step in reversed(self.steps):
            if step.variable in used or not step.inert:
                kept.append(step)
                used |= step.uses
        texts = [*(step.text for step in kept if not step.needed_by), *map(str, self.check.claims)]
        steps: list[Step] = []
        for step in reversed(kept):
            needed = not step.needed_by or any(re.search(step.needed_by, text) for text in texts)
            if needed and not (step.role == "wait" and steps and steps[-1].code == step.code):
                steps.append(step)
        return replace(self, steps=tuple(steps))

    def without(self, dropped: Collection[Step]) -> Self | None:
        """Also without what uses their variables. None if the check does."""
        gone: set[str | None] = set()
        kept = []
        for step in self.steps:
            if step in dropped or step.uses & gone:
                gone.add(step.variable)
            else:
                kept.append(step)
        return None if gone & self.checked else replace(self, steps=tuple(kept)).pruned()


def variables_in(*texts: str) -> set[str]:
    return {found[0] for text in texts for found in VARIABLE.finditer(text)}


def looking_anew(claim: Claim, steps: Iterable[Step]) -> Claim:
    """With the looks that no action has followed in the place of their variables."""
    fresh: dict[str | None, str] = {}
    for step in steps:
        if step.look:
            fresh[step.variable] = step.text
        elif step.role != "wait" and not step.inert:
            fresh.clear()

    def inline(text: str) -> str:
        return VARIABLE.sub(lambda found: fresh.get(found[0], found[0]), text)

    return replace(claim, left=inline(claim.left), right=inline(claim.right))
