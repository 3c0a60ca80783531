"""What is known of a test while it is recorded, and how its calls get there."""

import contextlib
import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from zcbed.export.script import HOST, Check, Claim, Command, Step, looking_anew
from zcbed.export.values import WITNESS, Number
from zcbed.guest.namespace import Namespace

T = TypeVar("T")
Translator = Callable[..., Any]
"""Takes the original function, bound to its arguments, and then these."""

Promise = Callable[[str], Check | None]
"""Given a ledger's complaint, the check that says the same."""


WIRE = "needs the host's view of the wire"


class Tape:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.modules: dict[str, None] = {}
        self.namespaces: list[str] = []
        self.nic_namespace: str | None = None
        self.in_setup = False
        self.descriptors: dict[int, str] = {}
        self.mappings: dict[range, str] = {}
        self.devices: dict[int, str] = {}
        self.names: dict[object, str] = {}
        """The variable of each ring, frame, call and output."""
        self.promise: Promise = lambda _: None
        """That of the ledger which was asked last."""
        self.unmet: Check | None = None
        """What the last wait was for."""
        self.last_result = ""
        self.saw_the_wire = False
        self._numbers = itertools.count()

    @property
    def position(self) -> int:
        return len(self.steps)

    def add(self, code: str, **details: Any) -> None:
        self.steps.append(Step(code, **details))

    def define(self, stem: str, code: str, **details: Any) -> str:
        variable = f"@{stem.lower()}{next(self._numbers)}"
        self.add(code, variable=variable, **details)
        return variable

    def look(self, stem: str, code: str, value: int) -> Number:
        return Number(value, self.define(stem, code, look=True))

    def command(
        self, namespace: Namespace | str, *words: str, stdin: str = "", **details: Any
    ) -> None:
        command = Command(name_of(namespace), words, stdin)
        self.steps.append(Step(command, role="setup" if self.in_setup else "action", **details))

    def obstacle(self, what: str) -> None:
        self.add(what, role="obstacle")

    def settle(self) -> None:
        self.add("settle()", role="wait")

    def wait(self, *claims: Claim) -> None:
        condition = " && ".join(str(looking_anew(claim, self.steps)) for claim in claims)
        self.add(f"await({condition})", role="wait")

    def claim(self, left: str, operator: str, right: object) -> Claim:
        """About the kernel as it is now."""
        return Claim(left, operator, str(right), self.position)

    def waiting(self, function: Callable[[], T], *claims: Claim) -> T:
        """Translate a function that waits until the claims are true."""
        self.unmet = Check(claims[-1:]) if claims else None
        value, self.unmet = quietly(function), None
        for claim in claims:
            self.wait(claim)
        return value

    def keeping(self, *promises: tuple[str, Callable[..., Claim], bool]) -> None:
        """Each is a pattern of a complaint, the claim for its groups, and if that is universal."""

        def promise(complaint: str) -> Check | None:
            for pattern, claim, universal in promises:
                if found := re.search(pattern, complaint):
                    self.settle()
                    return Check(
                        (replace(claim(*found.groups()), position=self.position),), universal
                    )
            return None

        self.promise = promise

    def fd(self, descriptor: Any) -> str:
        value = int(descriptor)
        if value >= 0 and value not in self.descriptors:
            self.obstacle("uses a file that zcbed itself had opened")
        return self.descriptors.get(value, str(value))

    def pointer(self, address: int) -> str | None:
        for span, variable in reversed(self.mappings.items()):
            if address in span:
                offset = address - span.start
                return variable if offset == 0 else f"{variable} + {offset}"
        return None if address else "NULL"

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        earlier, self.in_setup = self.in_setup, True
        try:
            yield
        finally:
            self.in_setup = earlier


TAPE = Tape()


def name_of(namespace: object) -> str:
    return namespace if isinstance(namespace, str) else getattr(namespace, "name", None) or HOST


def quietly(function: Callable[[], T]) -> T:
    """Record nothing of what it does."""
    earlier, WITNESS.muted = WITNESS.muted, True
    try:
        return function()
    finally:
        WITNESS.muted = earlier


def translates(owner: Any, *names: str, always: bool = False) -> Callable[[Translator], Translator]:
    """Put the translator in the place of a class's methods, or of a module's functions.

    This is for good, so only a process that is there to record may import a translator.
    """

    def install(translator: Translator) -> Translator:
        for name in names:
            original = getattr(owner, name)
            replacement = _translating(original, translator, always)
            importers = [m for key, m in sys.modules.items() if key.startswith("zcbed.")]
            for holder in [owner] if isinstance(owner, type) else importers:
                if getattr(holder, name, None) is original:
                    setattr(holder, name, replacement)
        return translator

    return install


def _translating(original: Callable[..., Any], translator: Translator, always: bool) -> Any:
    @functools.wraps(original)
    def replacement(*arguments: Any, **options: Any) -> Any:
        call = functools.partial(original, *arguments, **options)
        return call() if WITNESS.muted and not always else translator(call, *arguments, **options)

    return replacement


def leave_out(owner: Any, *names: str) -> None:
    """These only serve the testbed, or only read what no check is made of."""
    translates(owner, *names)(lambda call, *_, **__: quietly(call))


def refuse(owner: Any, names: Sequence[str], what: str) -> None:
    @translates(owner, *names)
    def obstacle(call: Callable[[], Any], *_: Any, **__: Any) -> Any:
        TAPE.obstacle(what)
        return quietly(call)


def watch(owner: type, name: str, traced: Callable[[Any, Any], Any]) -> None:
    """Pass each read of an attribute through a function of the object and the value."""

    def read(instance: Any) -> Any:
        value = vars(instance)[name]
        return value if WITNESS.muted else traced(instance, value)

    setattr(
        owner, name, property(read, lambda instance, value: vars(instance).update({name: value}))
    )
