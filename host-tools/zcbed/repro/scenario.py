"""A scenario, and how its cases are played."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from zcbed.net.path import NetworkPath
from zcbed.net.topology import Family
from zcbed.net.wire import write_pcap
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


def play(case: Case, trial: Trial, family: Family, pcaps: Path | None = None) -> CaseResult:
    """The scenario's setting must be in place. The capture files' names begin with `pcaps`."""
    wire = trial.path.wire
    assert wire
    start = len(wire.frames())
    trial.guest.timeline.append(f"{family}, {case.role}: {case.title}")
    with contextlib.ExitStack() as cleanup:
        take = Take(trial, family, cleanup)
        effect = case.play(take)
    result = CaseResult(title=case.title, role=case.role, effect=effect, steps=take.steps)
    if pcaps:
        result.pcaps.append(f"{pcaps.name}-wire.pcap")
        write_pcap(pcaps.with_name(result.pcaps[-1]), wire.frames()[start:])
    if pcaps and take.capture:
        result.pcaps.append(f"{pcaps.name}-guest.pcap")
        pcaps.with_name(result.pcaps[-1]).write_bytes(take.capture)
    return result
