"""What a scenario saw. Stored as NAME.json."""

from typing import Literal

from pydantic import BaseModel, computed_field

from zcbed.explain.causes import Copy
from zcbed.net.topology import Family

Role = Literal["experiment", "control", "positive control"]
"""A control must not show the effect; a positive control must, by other means."""
Outcome = Literal["reproduced", "not reproduced", "control failed"]


class Step(BaseModel):
    point: str
    """Who acts or looks."""
    text: str
    seen: str | None = None
    """What an observation comes to, such as "old", "new" or "copied"; None for an action."""
    data: str | None = None
    """The payload at this point, in hexadecimal."""


class CaseResult(BaseModel):
    title: str
    role: Role
    effect: bool
    steps: list[Step]
    pcaps: list[str] = []
    prevented_by: str | None = None
    first_copy: Copy | None = None

    @property
    def seen(self) -> dict[str, str]:
        return {step.point: step.seen for step in self.steps if step.seen}

    @property
    def failed_control(self) -> bool:
        return self.role != "experiment" and self.effect != (self.role == "positive control")


class Report(BaseModel):
    version: Literal[1] = 1
    scenario: str
    summary: str
    kernel: str
    patches: tuple[str, ...]
    topology: str
    family: Family
    cases: list[CaseResult]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def outcome(self) -> Outcome:
        if any(case.failed_control for case in self.cases):
            return "control failed"
        shown = any(case.effect for case in self.cases if case.role == "experiment")
        return "reproduced" if shown else "not reproduced"
