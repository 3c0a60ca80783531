"""Trace one real send of each protocol and size, with a rewrite as the independent witness."""

import itertools
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, computed_field

from zcbed.explain.causes import Copy, first_copy, was_pinned
from zcbed.explain.tracer import Tracer
from zcbed.net.path import Path
from zcbed.net.topology import Family, Protocol
from zcbed.zerocopy.flow import SEGMENT_SIZE, Flow
from zcbed.zerocopy.trial import Trial

Shape = Literal["one segment", "two segments", "IP fragments"]
_SHAPES: tuple[tuple[Protocol, Shape], ...] = (
    ("tcp", "one segment"),
    ("tcp", "two segments"),
    ("udp", "one segment"),
    ("udp", "two segments"),
    ("udp", "IP fragments"),
)
# Compared at the payload's end, since kernels before 6.0 copy a datagram's first bytes.
_TAIL = 64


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
    def witness_agrees(self) -> bool:
        frozen = self.first_copy is not None and not self.first_copy.after_mark
        return bool(self.refused) or self.peer_got == ("old" if frozen else "new")


class Survey(BaseModel):
    topology: str
    description: str
    sends: list[Send] = []
    missing: str | None = None
    """Why this kernel or host cannot set the topology up."""


class Explanation(BaseModel):
    version: Literal[1] = 1
    kernel: str
    surveys: list[Survey] = []


def trace_sends(path: Path, tracer: Tracer) -> Iterator[Send]:
    for (protocol, shape), family in itertools.product(_SHAPES, path.families):
        with Trial(path.guest, path) as trial:
            send = _trace_send(trial.flow(protocol, family), shape, tracer)
        yield send


def _trace_send(flow: Flow, shape: Shape, tracer: Tracer) -> Send:
    if shape == "IP fragments":
        buffer = flow.buffer(2 * SEGMENT_SIZE)
    else:
        # TCP small queues would keep a third segment back until the release.
        buffer = flow.shaped_buffer("one" if shape == "one segment" else "many", count=2)
    send = Send(protocol=flow.protocol, family=flow.family, shape=shape, size=len(buffer))
    old = buffer.data
    with tracer.recording() as events:
        with flow.path.held():
            if (result := flow.try_send(buffer)) == "sent":
                flow.path.barrier()
            tracer.mark()
            new = buffer.rewrite()
        if result != "sent":
            flow.failure_used_an_id()
            return send.model_copy(update={"refused": result})
        tail = flow.received()[-_TAIL:]
        send.ee_code = "copied" if flow.completions()[0].copied else "zerocopy"
    send.peer_got = "old" if tail == old[-_TAIL:] else "new" if tail == new[-_TAIL:] else "other"
    send.pinned, send.first_copy = was_pinned(events), first_copy(events)
    return send
