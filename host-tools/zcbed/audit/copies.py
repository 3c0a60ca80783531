"""How many of a run's sends were zerocopy, how many were copied, and where."""

import collections
from collections.abc import Sequence

from zcbed.audit.events import Observation, Send
from zcbed.explain.causes import SEND_CALL, first_copy, was_pinned
from zcbed.explain.events import MARK, Event

_ZEROCOPY, _UNKNOWN = "zerocopy", "unknown"
_UNTRACED = "reported as copied, in a place that no probe saw"


def count_copies(seen: Observation, events: Sequence[Event]) -> list[str]:
    traces: dict[int, list[Event]] = collections.defaultdict(list)
    number = -1
    for event in events:
        if event.name == MARK and event.text.isdecimal():
            number = int(event.text)
        else:
            traces[number].append(event)
    sends = [send for send in seen.sends.values() if send.taken]
    alike = collections.defaultdict(list)
    for send in sends:
        alike[send.trace, send.size].append(send)
    fates = collections.Counter(
        _fate(send, group[0], traces.get(send.trace, []))
        for group in alike.values()
        for send in group
    )
    zerocopy, unknown = fates.pop(_ZEROCOPY, 0), fates.pop(_UNKNOWN, 0)
    total = f"of {counted(len(sends), 'send')}, {zerocopy} zerocopy and {fates.total()} copied"
    total += f"; nothing tells about the other {unknown}" if unknown else ""
    return [total, *(f"{count} {fate}" for fate, count in fates.most_common())]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _fate(send: Send, traced: Send, trace: Sequence[Event]) -> str:
    # A trace stands for later sends only while the kernel reports the same of them.
    if trace and (send.copied == traced.copied or None in (send.copied, traced.copied)):
        if copy := first_copy(trace, send.taken):
            return f"copied in {copy}{', although reported as zerocopy' * (send.copied is False)}"
        if not was_pinned(trace):
            return f"copied in {SEND_CALL}"
        if not send.copied:
            return _ZEROCOPY
    return {True: _UNTRACED, False: _ZEROCOPY, None: _UNKNOWN}[send.copied]
