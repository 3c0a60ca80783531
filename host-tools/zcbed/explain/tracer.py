"""Kprobes on every function through which a payload can leave the sender's pages."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import NamedTuple

from zcbed.errors import MissingFeature
from zcbed.explain import causes
from zcbed.explain.events import Event, parse_trace
from zcbed.guest.guest import Guest
from zcbed.guest.process import AT_FDCWD

TRACEFS = "/run/zcbed-tracing"
_GROUP = "events/zcbed"
_FILTER = f"len >= {causes.SMALLEST_PAYLOAD}"
_TRACEPOINTS = {
    f"events/net/{causes.RECEIVE}": _FILTER,
    f"events/net/{causes.TRANSMIT}": "data_len > 0",
}


class Untraceable(MissingFeature):
    """The kernel lacks kprobes, or one of the probe points."""


class Probe(NamedTuple):
    symbols: tuple[str, ...]
    """The names that the function has in different kernels."""
    size_argument: int | None = None


PROBES = (
    Probe(causes.SEND),
    Probe((causes.PIN,)),
    Probe((causes.ORPHAN,)),
    *(Probe((symbol,), 4) for symbol in causes.FROM_PACKET),
    Probe(causes.FORWARD),
)


class Tracer(contextlib.AbstractContextManager["Tracer"]):
    def __init__(self, guest: Guest, probes: tuple[Probe, ...] = PROBES) -> None:
        """Raise Untraceable unless every probe can be set: a partial trace would mislead."""
        for option in ("KPROBE_EVENTS", "STACKTRACE"):
            if not guest.has(option):
                raise Untraceable(f"the kernel lacks CONFIG_{option}")
        if guest.has("IPV6"):
            guest.require("IPV6")  # A module has probe points once loaded.
        self._guest = guest
        guest.agent.submit("mkdirat", AT_FDCWD, TRACEFS, 0o755).status()
        if guest.agent.submit("mount", "tracefs", TRACEFS, "tracefs", 0, None).status() < 0:
            raise Untraceable("the kernel has no tracefs (CONFIG_FTRACE)")
        with contextlib.ExitStack() as undo:
            undo.callback(guest.agent.call, "umount2", TRACEFS, 0)
            if not guest.exists(f"{TRACEFS}/kprobe_events"):
                raise Untraceable("the kernel lacks CONFIG_KPROBE_EVENTS")
            self._write("tracing_on", "0")
            undo.callback(self._write, "kprobe_events", "")
            for probe in probes:
                self._define(probe)
            for tracepoint, condition in _TRACEPOINTS.items():
                if not guest.exists(f"{TRACEFS}/{tracepoint}"):
                    raise Untraceable(f"the kernel lacks {tracepoint}")
                self._write(f"{tracepoint}/filter", condition)
            enables = (f"{events}/enable" for events in (_GROUP, *_TRACEPOINTS))
            for switch in ("options/stacktrace", *enables):
                self._write(switch, "1")
                undo.callback(self._write, switch, "0")
            self._undo = undo.pop_all()

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Event]]:
        """The list is filled when the block ends."""
        events: list[Event] = []
        self._write("trace", "")
        self._write("tracing_on", "1")
        yield events
        self._write("tracing_on", "0")
        events += parse_trace(self._guest.read(f"{TRACEFS}/trace"))

    def mark(self) -> None:
        self._write("trace_marker", "mark")

    def __exit__(self, *_: object) -> None:
        if not self._guest.agent.channel.lost:
            self._undo.close()

    def _define(self, probe: Probe) -> None:
        agent, refusals = self._guest.agent, []
        size = f" len=$arg{probe.size_argument}:u32" if probe.size_argument else ""
        for symbol in probe.symbols:
            line = f"p:zcbed/{symbol} {symbol} caller=$stack0:symbol{size}\n".encode()
            file = agent.open(f"{TRACEFS}/kprobe_events", os.O_WRONLY | os.O_APPEND)
            status = agent.submit("write", file, line, len(line)).status()
            agent.call("close", file)
            if status < 0:
                refusals.append(f"{symbol} ({errno.errorcode[-status]})")
            elif size:
                self._write(f"{_GROUP}/{symbol}/filter", _FILTER)
        if len(refusals) == len(probe.symbols):
            raise Untraceable(f"the kernel has no probe point {' or '.join(refusals)}")

    def _write(self, file: str, content: str) -> None:
        self._guest.write(f"{TRACEFS}/{file}", content)
