"""The scenarios as tests: the suite states what each case must see."""

from collections.abc import Mapping, Sequence

from zcbed.errors import KernelFailure, ZcbedError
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
            results = []
            for case in scenario.cases:
                results.append(play(case, trial, family).result)
                if wrong := differences(results[-1].seen, expected[case.title]):
                    raise KernelFailure(f"{name}, {family}, {case.title}: {'; '.join(wrong)}")
            if (found := scenario.report(path, family, results).outcome) != outcome:
                raise KernelFailure(f"{name}, {family}: {found}, instead of {outcome}")


def differences(seen: Mapping[str, str], expected: Mapping[str, str]) -> list[str]:
    return [
        f"{point} shows {seen.get(point, 'nothing')} instead of {expected.get(point, 'nothing')}"
        for point in {**expected, **seen}
        if seen.get(point) != expected.get(point)
    ]
