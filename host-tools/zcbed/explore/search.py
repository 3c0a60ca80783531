"""Have Hypothesis choose the steps of a walk, and shrink one that fails."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import hypothesis
from hypothesis import Phase, stateful, strategies
from hypothesis.errors import HypothesisException

from zcbed.errors import KernelFailure
from zcbed.explore.walk import Walk
from zcbed.guest.process import GuestError
from zcbed.net.topology import Family, Protocol
from zcbed.zerocopy.trial import Trial

NewTrial = Callable[[], contextlib.AbstractContextManager[Trial]]

_SIZES = strategies.sampled_from((1000, 1, 100, 1400, 4096, 4097, 9000, 20_000))
_OFFSETS = strategies.sampled_from((0, 1, 4095))
_FLAGS = strategies.sampled_from((True, False))
_STEPS = 25


@dataclass
class Failure:
    what: str
    steps: Sequence[str]


@dataclass
class Outcome:
    walks: int = 0
    steps: int = 0
    failures: list[Failure] = field(default_factory=list)

    @property
    def shortest(self) -> Failure | None:
        return min(reversed(self.failures), key=lambda failure: len(failure.steps), default=None)


class _Machine(stateful.RuleBasedStateMachine):
    """Collects steps and walks them at the end, so that one `with` spans the whole trial."""

    def __init__(self, walk: Callable[[Sequence[tuple[str, dict[str, int]]]], None]) -> None:
        super().__init__()
        self._walk = walk
        self._steps: list[tuple[str, dict[str, int]]] = []

    @stateful.rule(size=_SIZES, offset=_OFFSETS, pieces=strategies.integers(1, 3))
    def send_flagged(self, **shape: int) -> None:
        self._steps.append(("send", shape))

    @stateful.rule(size=_SIZES, flagged=_FLAGS)
    def send_any(self, **shape: int) -> None:
        self._steps.append(("send", shape))

    @stateful.rule(name=strategies.sampled_from(("hold", "release", "drop")))
    def change_hold(self, name: str) -> None:
        self._steps.append((name, {}))

    @stateful.rule(name=strategies.sampled_from(("read", "rewrite", "send_unreadable", "close")))
    def act(self, name: str) -> None:
        self._steps.append((name, {}))

    @stateful.rule(name=strategies.sampled_from(("cork", "opt_in", "capture")), on=_FLAGS)
    def switch(self, name: str, on: bool) -> None:
        self._steps.append((name, {"on": on}))

    def teardown(self) -> None:
        self._walk([*self._steps, ("finish", {})])


def search(
    new_trial: NewTrial, protocol: Protocol, family: Family, *, seed: int, walks: int, shrink: bool
) -> Outcome:
    outcome = Outcome()

    def walk(steps: Sequence[tuple[str, dict[str, int]]]) -> None:
        outcome.walks += 1
        outcome.steps += len(steps)
        try:
            with new_trial() as trial:
                walker = Walk(trial, protocol, family)
                for name, arguments in steps:
                    getattr(walker, name)(**arguments)
        except (KernelFailure, GuestError) as failure:
            outcome.failures.append(Failure(str(failure), [_as_call(*step) for step in steps]))
            # One kind of error from one place, so that Hypothesis takes all for one bug.
            raise KernelFailure(str(failure)) from None

    settings = hypothesis.settings(
        max_examples=walks,
        stateful_step_count=_STEPS,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    factory: Any = hypothesis.seed(seed)(lambda: _Machine(walk))
    try:
        stateful.run_state_machine_as_test(factory, settings=settings)
    except (KernelFailure, HypothesisException):
        # A failure that does not repeat is one all the same.
        if not outcome.failures:
            raise
    return outcome


def _as_call(name: str, arguments: dict[str, int]) -> str:
    return f"walk.{name}({', '.join(f'{key}={value}' for key, value in arguments.items())})"
