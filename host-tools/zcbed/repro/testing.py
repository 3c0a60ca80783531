"""The scenarios as tests: the suite states what each case must see."""

from collections.abc import Mapping, Sequence

from zcbed.errors import ZcbedError
from zcbed.net.topology import Family
from zcbed.repro.catalog import find_scenario
from zcbed.repro.model import Outcome
from zcbed.repro.scenario import play
from zcbed.zerocopy.trial import Trial


def play_and_expect(
    trial: Trial,
    name: str,
    outcome: Outcome,
    expected: Mapping[str, Mapping[str, str]],
    families: Sequence[Family] = (),
) -> None:
    """`expected` has, by the title of each case, all its observations by their points."""
    scenario, path = find_scenario(name), trial.path
    if list(expected) != (titles := [case.title for case in scenario.cases]):
        raise ZcbedError(f"the cases of {name} are {titles}")
    with scenario.setting(path):
        for family in families or path.families:
            results = [play(case, trial, family) for case in scenario.cases]
            for result in results:
                seen, wanted = result.seen, expected[result.title]
                for point in {**wanted, **seen}:
                    where = f"{name}, {family}, {result.title}: {point}"
                    trial.check.equal(seen.get(point), wanted.get(point), where)
            found = scenario.report(path, family, results).outcome
            trial.check.equal(found, outcome, f"{name}, {family}")
