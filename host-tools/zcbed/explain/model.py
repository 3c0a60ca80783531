"""What was traced. Stored as explain.json."""

from typing import Literal

from pydantic import BaseModel, computed_field

from zcbed.explain.causes import Copy
from zcbed.net.topology import Family, Protocol

Shape = Literal["small", "one segment", "two segments", "IP fragments", "one call"]


class Send(BaseModel):
    protocol: Protocol
    family: Family
    shape: Shape
    size: int
    refused: str | None = None
    """The errno's name, if the send failed."""
    ee_code: Literal["zerocopy", "copied"] | None = None
    pinned: bool = False
    first_copy: Copy | None = None
    peer_got: Literal["old", "new", "other"] | None = None
    """The buffer is rewritten while the packet waits in the sender's qdisc."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def unreported_copy(self) -> bool:
        return self.ee_code == "zerocopy" and bool(self.first_copy or self.peer_got == "old")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def explained(self) -> bool:
        """Whether the probes account for what the peer got, and for ee_code."""
        if copy := self.first_copy:
            return self.peer_got == ("new" if copy.after_mark or copy.for_onlooker else "old")
        shared = self.pinned and self.peer_got == "new" and self.ee_code == "zerocopy"
        return shared or bool(self.refused)


class Survey(BaseModel):
    topology: str
    description: str
    sends: list[Send] = []
    missing: str | None = None
    """Why this kernel or host cannot set the topology up."""
    failure: str | None = None
    """What the kernel did wrong, after the sends that are listed."""


class Explanation(BaseModel):
    version: Literal[1] = 1
    kernel: str
    patches: tuple[str, ...] = ()
    surveys: list[Survey] = []
