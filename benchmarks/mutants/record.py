"""What is known of one kernel's mutants. Each fact is a line, so a run may end at any time."""

import contextlib
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SOUND = ("pass", "known")


@dataclass(frozen=True)
class Survey:
    """A test's run without any mutant."""

    outcome: str
    seconds: float
    reached: list[int]
    reached_at_boot: list[int]


class Record:
    def __init__(self, file: Path) -> None:
        self._file = file
        self.surveys: dict[str, Survey] = {}
        self.caught_by: dict[int, str] = {}
        self.survived = defaultdict[int, set[str]](set)
        self.seconds: dict[int, float] = {}
        for line in file.read_text().splitlines() if file.exists() else ():
            with contextlib.suppress(json.JSONDecodeError):  # Its run was ended.
                self._learn(json.loads(line))

    def add(self, **fact: Any) -> None:
        with self._file.open("ab", buffering=0) as file:
            file.write(f"\n{json.dumps(fact)}".encode())
        self._learn(fact)

    def sound_tests(self) -> list[str]:
        return [test for test, survey in self.surveys.items() if survey.outcome in SOUND]

    def tests_for(self, mutant: int) -> tuple[list[str], bool]:
        """The tests that it may fail, and whether only their boot reaches it."""
        sound = {test: self.surveys[test] for test in self.sound_tests()}
        if tests := [test for test, survey in sound.items() if mutant in survey.reached]:
            return tests, False
        return [test for test, survey in sound.items() if mutant in survey.reached_at_boot], True

    def _learn(self, fact: dict[str, Any]) -> None:
        if "test" in fact:
            self.surveys[fact["test"]] = Survey(**fact["survey"])
            return
        mutant = fact["mutant"]
        self.survived[mutant].update(fact["survived"])
        self.seconds[mutant] = self.seconds.get(mutant, 0) + fact["seconds"]
        if fact["caught_by"]:
            self.caught_by[mutant] = fact["caught_by"]
