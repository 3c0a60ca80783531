"""Trace one real send of each protocol and size, with a rewrite as the independent witness."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from zcbed.errors import KernelFailure, MissingFeature
from zcbed.explain.causes import SMALLEST_PAYLOAD, first_copy, was_pinned, without_strays
from zcbed.explain.model import Send, Shape, Survey
from zcbed.explain.tracer import Tracer, Untraceable
from zcbed.guest.process import GuestError
from zcbed.net.lab import Lab
from zcbed.net.path import NetworkPath
from zcbed.net.topology import FAMILIES, PROTOCOLS, Family, Protocol, Topology
from zcbed.zerocopy.flow import SEGMENT_SIZE, Flow
from zcbed.zerocopy.memory import Buffer
from zcbed.zerocopy.trial import Trial

SIZES = range(SMALLEST_PAYLOAD, 60_001)
"""The largest fits into a datagram and into one GSO packet."""

# The witness is one byte in the first segment, behind what kernels before 6.0 copy of a datagram.
_WITNESS_OFFSET = 500
_INVERTED = bytes(range(255, -1, -1))


class Selection(NamedTuple):
    protocols: Sequence[Protocol] = PROTOCOLS
    families: Sequence[Family] = FAMILIES
    sizes: Sequence[int] = ()
    """With none, one size of each shape that the kernel treats in its own way."""

    def sends(self) -> Iterator[tuple[Protocol, Family, Shape, int]]:
        usual: list[tuple[Shape, int]] = [
            ("small", SMALLEST_PAYLOAD),
            ("one segment", SEGMENT_SIZE),
            ("two segments", 0),
            ("IP fragments", 2 * SEGMENT_SIZE),
        ]
        shapes: list[tuple[Shape, int]] = [("one call", size) for size in self.sizes]
        for protocol, (shape, size), family in itertools.product(
            self.protocols, shapes or usual, self.families
        ):
            if (protocol, shape) != ("tcp", "IP fragments"):
                yield protocol, family, shape, size


def take_surveys(lab: Lab, topologies: Iterable[Topology], wanted: Selection) -> Iterator[Survey]:
    """A kernel that fails on one topology is booted again for the next."""
    tracers = functools.cache(Tracer)
    # Modules that a topology loads cost the next one a boot.
    for topology in sorted(topologies, key=lambda topology: topology.file.loads):
        survey = Survey(topology=topology.name, description=topology.file.description)
        try:
            with lab.watching_health():
                path = lab.path(topology)
                survey.sends.extend(trace_sends(path, tracers(path.guest), wanted))
                lab.discard_path()
        except (KernelFailure, GuestError) as failure:
            if lab.boot_failed:
                raise
            survey.failure = str(failure)
            lab.discard_guest()
        except Untraceable:
            raise
        except MissingFeature as missing:
            survey.missing = str(missing)
        yield survey


def trace_sends(path: NetworkPath, tracer: Tracer, wanted: Selection) -> Iterator[Send]:
    families = [family for family in wanted.families if family in path.families]
    if not families:
        raise MissingFeature("the kernel lacks CONFIG_IPV6")
    for protocol, family, shape, size in wanted._replace(families=families).sends():
        with Trial(path.guest, path) as trial:
            flow = trial.flow(protocol, family)
            # TCP small queues would keep a third segment back until the release.
            buffer = flow.buffer(size) if size else flow.shaped_buffer("many", count=2)
            send = _trace_send(flow, shape, buffer, tracer)
        yield send


def _trace_send(flow: Flow, shape: Shape, buffer: Buffer, tracer: Tracer) -> Send:
    send = Send(protocol=flow.protocol, family=flow.family, shape=shape, size=len(buffer))
    old = buffer.data
    with tracer.recording() as events:
        with flow.path.held():
            if (result := flow.try_send(buffer)) == "sent":
                flow.path.barrier()
            tracer.mark()
            new = buffer.rewrite(old.translate(_INVERTED))
        if result != "sent":
            flow.stray_ids()
            return send.model_copy(update={"refused": result})
        at = min(_WITNESS_OFFSET, len(flow.sent[0]) - 1)
        byte = flow.received()[at]
        send.ee_code = "copied" if flow.completions()[0].copied else "zerocopy"
    send.peer_got = "old" if byte == old[at] else "new" if byte == new[at] else "other"
    send.pinned = was_pinned(events)
    send.first_copy = first_copy(without_strays(events), len(buffer))
    return send
