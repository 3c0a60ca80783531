"""A scenario, and how its cases are played."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from zcbed.net.path import NetworkPath
from zcbed.net.topology import Family, Topology, load_topology
from zcbed.net.wire import Frame
from zcbed.repro.model import CaseResult, Report, Role
from zcbed.repro.take import Take
from zcbed.zerocopy.trial import Trial


class Case(NamedTuple):
    role: Role
    title: str
    play: Callable[[Take], bool]
    """Returns whether the scenario's effect showed."""


@dataclass(frozen=True)
class Scenario:
    name: str
    summary: str
    cases: tuple[Case, ...]
    topologies: tuple[str, ...] = ("virtio",)
    """Where it can be played. The first is the default."""
    setting: Callable[[NetworkPath], contextlib.AbstractContextManager[object]] = (
        contextlib.nullcontext
    )
    """What all cases need, such as rules."""

    def load_topologies(self) -> dict[str, Topology]:
        return {topology.name: topology for topology in map(load_topology, self.topologies)}

    def report(self, path: NetworkPath, family: Family, cases: list[CaseResult]) -> Report:
        return Report(
            scenario=self.name,
            summary=self.summary,
            kernel=path.guest.kernel.release,
            patches=path.guest.kernel.patches,
            topology=path.topology.name,
            family=family,
            cases=cases,
        )


class Played(NamedTuple):
    result: CaseResult
    wire: list[Frame]
    capture: bytes


def play(case: Case, trial: Trial, family: Family) -> Played:
    """The scenario's setting must be in place."""
    wire = trial.path.wire
    assert wire
    start = len(wire.frames())
    trial.guest.timeline.append(f"{family}, {case.role}: {case.title}")
    with contextlib.ExitStack() as cleanup:
        take = Take(trial, family, cleanup)
        effect = case.play(take)
    result = CaseResult(title=case.title, role=case.role, effect=effect, steps=take.steps)
    return Played(result, wire.frames()[start:], take.capture)
