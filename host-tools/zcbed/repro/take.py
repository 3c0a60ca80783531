"""One case of a scenario while it is played: its sends, its writes and what is seen of them."""

import contextlib
from collections.abc import Iterator

from zcbed.net.capture import Tcpdump
from zcbed.net.device import Device
from zcbed.net.hold import Hold
from zcbed.net.topology import Family, Protocol, Segments
from zcbed.repro.model import Step
from zcbed.zerocopy.abi import MSG_ZEROCOPY
from zcbed.zerocopy.flow import Flow
from zcbed.zerocopy.memory import Buffer
from zcbed.zerocopy.trial import Trial

CONTENTS = {"old": b"old ", "new": b"NEW!", "late": b"LATE"}
"""A buffer is filled with one of these words, so that it reads well in a capture."""

_PREVIEW = 12


def content(name: str, size: int) -> bytes:
    return (CONTENTS[name] * size)[:size]


def name_content(data: bytes, size: int, copied_head: int = 0) -> str:
    """Say which content `data` is. Its first `copied_head` bytes may have stayed old."""
    head = content("old", min(copied_head, size))
    for name in CONTENTS:
        if data in (whole := content(name, size), head + whole[len(head) :]):
            return name
    return "garbled" if data else "nothing"


def preview(data: bytes) -> str:
    start, end = (ascii(part.decode("latin-1")) for part in (data[:_PREVIEW], data[-_PREVIEW:]))
    return f"{len(data)} bytes, {start} ... {end}" if data else "nothing"


class Take:
    def __init__(self, trial: Trial, family: Family, cleanup: contextlib.ExitStack) -> None:
        self.guest = trial.guest
        self.path = trial.path
        self.family = family
        self.steps: list[Step] = []
        self.capture = b""
        """The file that tcpdump wrote in the guest, if it saw anything."""
        self.keep = cleanup.enter_context
        """Enters a context until the case is over."""
        self._trial = trial

    def flow(self, protocol: Protocol) -> Flow:
        return self._trial.flow(protocol, self.family)

    def note(self, point: str, text: str, data: bytes | None = None) -> None:
        self.steps.append(Step(point=point, text=text, data=None if data is None else data.hex()))

    def observe(self, point: str, seen: str, data: bytes | None = None) -> str:
        self.note(point, seen if data is None else preview(data), data)
        self.steps[-1].seen = seen
        return seen

    def observe_payload(self, point: str, data: bytes, flow: Flow) -> str:
        """Record what has become of the flow's first send at some point."""
        seen = name_content(data, len(flow.sent[0]), flow.copied_head())
        return self.observe(point, seen, data)

    def observe_ee_code(self, flow: Flow, point: str = "ee_code", *, wait: bool = True) -> str:
        """Record the completion of the flow's one outstanding send."""
        completions = flow.completions() if wait else flow.completed_so_far()
        codes = ("copied" if completion.copied else "zerocopy" for completion in completions)
        return self.observe(point, " and ".join(codes) or ("none" if wait else "pending"))

    def buffer(self, flow: Flow, segments: Segments = "one", name: str = "old") -> Buffer:
        # TCP small queues would keep a third segment out of a hold.
        buffer = flow.shaped_buffer(segments, count=2)
        buffer.write(content(name, len(buffer)))
        return buffer

    def send(self, flow: Flow, flags: int, segments: Segments = "one") -> Buffer:
        buffer = self.buffer(flow, segments)
        flow.send(buffer, flags)
        call = "send(MSG_ZEROCOPY)" if flags & MSG_ZEROCOPY else "send()"
        self.note(call, preview(buffer.data), buffer.data)
        return buffer

    def write(self, buffer: Buffer, name: str) -> None:
        data = buffer.rewrite(content(name, len(buffer)))
        self.note("write to buffer", preview(data), data)

    @contextlib.contextmanager
    def held(self, device: Device | None = None) -> Iterator[Hold]:
        name = (device or self.path.device).name
        with self.path.held(device=device) as hold:
            self.note("hold", f"packets wait in the qdisc of {name}")
            yield hold
        self.note("release", name)

    def await_packet(self, hold: Hold) -> None:
        self.guest.patience.until(hold.packets, "the packet did not reach the hold")

    @contextlib.contextmanager
    def tcpdump(self, device: Device) -> Iterator[Tcpdump]:
        with Tcpdump(self.guest, device) as tcpdump:
            self.note("start", f"tcpdump -i {device.name}, in namespace {device.namespace.name}")
            yield tcpdump
        self.capture = tcpdump.pcap()
        self.note("stop", "tcpdump")
