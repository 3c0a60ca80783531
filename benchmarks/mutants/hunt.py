"""Learn which mutants each test reaches, and then run each mutant's tests until one fails."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from mutants.record import SOUND, Record, Survey
from mutants.sites import Mutant
from mutants.suite import NO_MUTANT, Suite

_LIKELY, _LEAST_WAIT, _SECONDS_FOR_BOOTS = 4, 1.0, 60


def survey(suite: Suite, record: Record, known: set[str], share: int, shares: int) -> None:
    tests = [test for test in suite.items if test not in known]
    for test in tests[len(tests) * share // shares : len(tests) * (share + 1) // shares]:
        result = suite.run(test, NO_MUTANT)
        found = Survey(result.outcome, suite.seconds, [*suite.reached], [*suite.reached_at_boot])
        record.add(test=test, survey=asdict(found))


class Hunter:
    def __init__(self, suite: Suite, record: Record, mutants: Sequence[Mutant]) -> None:
        self._suite, self._record = suite, record
        self._mutants = {mutant.number: mutant for mutant in mutants}

    def hunt(self, mutant: Mutant, seconds: float) -> None:
        """Try its tests for about so long: those that it has not met yet, or that -k names."""
        tests, from_boot = self._record.tests_for(mutant.number)
        if self._suite.keyword and self._suite.items.keys().isdisjoint(tests):
            # A forced condition also loses its side effects, where it has that value anyway.
            tests, from_boot = self._record.sound_tests(), False
        # In a shared guest, a field that it leaves unset may still have the right value.
        from_boot |= mutant.number in self._record.seconds and " drops " in mutant.name
        start, survived, caught_by = time.monotonic(), [], None
        for test in self._in_order(mutant, self._suite.items.keys() & tests, seconds):
            if self._catches(test, mutant.number, from_boot, likely=not survived):
                caught_by = test
                break
            survived.append(test)
            if time.monotonic() - start > seconds + _SECONDS_FOR_BOOTS:
                break
        spent = round(time.monotonic() - start, 2)
        self._record.add(
            mutant=mutant.number, survived=survived, caught_by=caught_by, seconds=spent
        )

    def _catches(self, test: str, mutant: int, from_boot: bool, *, likely: bool) -> bool:
        """Guests are shared, so the test must pass without the mutant just before it fails."""
        suite = self._suite
        # Most mutants lose something. A wait that is too short fails the control as well.
        wait = _LEAST_WAIT + self._record.surveys[test].seconds / 2

        def fails() -> bool:
            return suite.run(test, mutant, wait, from_boot=from_boot).outcome == "fail"

        def is_sound() -> bool:
            return suite.run(test, NO_MUTANT, wait).outcome in SOUND

        if (from_boot or not likely) and not fails():
            return False
        if not is_sound():
            suite.discard_guest()
            if not is_sound():
                return False
        # Once is enough if it has cost the guest, and once more would cost a boot.
        return fails() and (not suite.has_guest or fails())

    def _in_order(self, mutant: Mutant, tests: set[str], seconds: float) -> Iterator[str]:
        """First what caught its neighbours, and then as many kinds of test as fit into the time."""
        record, place = self._record, self._suite.place
        kills = Counter[str]()
        for number, test in record.caught_by.items():
            if test in tests and (other := self._mutants[number]).file == mutant.file:
                kills[test] += 10 if other.function == mutant.function else 1
        yield from (likely := [test for test, _ in kills.most_common(_LIKELY)])

        tests = tests - {*likely, *(() if self._suite.keyword else record.survived[mutant.number])}
        met = Counter(map(_kind, [*record.survived[mutant.number], *likely]))
        rounds = {}
        for test in (test for test in self._suite.items if test in tests):
            rounds[test] = met[_kind(test)]
            met[_kind(test)] += 1
        chosen = []
        for test in sorted(rounds, key=lambda test: (rounds[test], record.surveys[test].seconds)):
            if seconds > 0:
                chosen.append(test)
                seconds -= record.surveys[test].seconds
        here = self._suite.last_place
        yield from sorted(
            chosen, key=lambda t: (place(t)[0] != here[0], place(t) != here, place(t))
        )


def _kind(test: str) -> str:
    return test.partition("[")[0]
