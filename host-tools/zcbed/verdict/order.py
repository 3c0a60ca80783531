"""Which tests a patch needs, and in what order a fault in it shows soonest."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from zcbed.engine.plan import stands_alone
from zcbed.kernel.changed_code import ChangedCode
from zcbed.report.model import Result
from zcbed.report.text import abridged
from zcbed.verdict.code_map import CodeMap

_TESTS_FOR_A_BRANCH, _TESTS_OF_RARE_BRANCHES = 3, 100
# In seconds, roughly. They only rank tests.
_NEW_GUEST, _NEW_PATH = 1.0, 0.5


@dataclass(frozen=True)
class Order:
    description: str
    first: tuple[frozenset[str], ...] = ()
    needed: frozenset[str] = frozenset()
    left_out: frozenset[str] = frozenset()
    """The tests that cannot tell the patched kernel from its base."""
    reached: bool = True


def order_for(changed: ChangedCode, code_map: CodeMap, results: Mapping[str, Result]) -> Order:
    spans = [span for parts in changed.functions.values() for span in parts]
    known = code_map.guests.keys() & results.keys()
    reaching = code_map.reaching(spans) & known
    branches = [[test for test in tests if test in known] for tests in code_map.branches(spans)]
    chooser = _Chooser(results, code_map.guests)
    front = chooser.for_each_branch(branches)
    rare = chooser.all_of_rare_branches(branches)
    cells = chooser.one_of_each_kind({test for tests in branches for test in tests})
    first = tuple(
        frozenset(filter(stands_alone, group)) for group in (front, rare, cells, reaching)
    )
    if changed.doubts:
        return Order(cannot_tell(changed.doubts[0]).description, first)
    names = abridged([f"{name}()" for name in changed.functions])
    if not reaching:
        why = f"none of {len(known)} runs {names}" if names else "it changes no code of this kernel"
        return Order(f"no test reaches the patch: {why}", reached=False)
    description = f"{len(reaching)} of {len(results)} tests reach {names}"
    left_out = frozenset(filter(stands_alone, known - reaching))
    return Order(description, first, frozenset(results.keys() - left_out), left_out)


def cannot_tell(why: str) -> Order:
    return Order(f"any test may reach the patch, since {why}")


class _Chooser:
    """Takes quick tests, in as few guests and paths as will do."""

    def __init__(self, results: Mapping[str, Result], guests: Mapping[str, str]) -> None:
        self._results, self._guests = results, guests
        self._chosen: set[str] = set()
        self._booted, self._built = set[str](), set[tuple[str, str | None]]()

    def for_each_branch(self, branches: Sequence[Sequence[str]]) -> set[str]:
        """Different tests, since to run a faulty line is not yet to notice it. Rare ones first."""
        for wanted in range(1, _TESTS_FOR_A_BRANCH + 1):
            for tests in sorted(branches, key=len):
                had = set(map(_function, self._chosen.intersection(tests)))
                if len(had) < wanted:
                    self._take_cheapest(test for test in tests if _function(test) not in had)
        return set(self._chosen)

    def all_of_rare_branches(self, branches: Sequence[Sequence[str]]) -> set[str]:
        taken = set[str]()
        for tests in sorted(branches, key=len):
            if len(taken.union(tests)) <= _TESTS_OF_RARE_BRANCHES:
                taken.update(test for test in tests if not self._results[test].reach)
        self._chosen |= taken
        return set(self._chosen)

    def one_of_each_kind(self, tests: set[str]) -> set[str]:
        kinds = collections.defaultdict[tuple[str, str | None], list[str]](list)
        for test in sorted(tests):
            if not self._results[test].reach:  # Races are slow.
                kinds[_function(test), self._results[test].protocol].append(test)
        for cells in sorted(kinds.values(), key=len):
            if self._chosen.isdisjoint(cells):
                self._take_cheapest(cells)
        return set(self._chosen)

    def _take_cheapest(self, tests: Iterable[str]) -> None:
        if (test := min(tests, key=self._cost, default=None)) is not None:
            self._chosen.add(test)
            self._booted.add(self._guests[test])
            self._built.add((self._guests[test], self._results[test].topology))

    def _cost(self, test: str) -> tuple[bool, float]:
        result, guest = self._results[test], self._guests[test]
        seconds = result.seconds
        if guest not in self._booted:
            seconds += _NEW_GUEST
        if (guest, result.topology) not in self._built:
            seconds += _NEW_PATH
        return result.outcome != "pass" or bool(result.reach), seconds


def _function(test: str) -> str:
    return test.partition("[")[0]
