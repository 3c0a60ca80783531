"""The text of the kernel's trace buffer, as events with call chains."""

import re
from dataclasses import dataclass, field

from zcbed.errors import ZcbedError

MARK = "tracing_mark_write"

_COUNTS = re.compile(r"entries-in-buffer/entries-written: (\d+)/(\d+)")
_LINE = re.compile(r" \d+\.\d+: (?:<stack trace>|(?P<name>\w+): (?P<text>.*))$")
_FRAME = re.compile(r" => (\w+)")
_CALLER = re.compile(r"\bcaller=(\w+)")
_SIZE = re.compile(r"\blen=(\d+)")


@dataclass
class Event:
    name: str
    """The probed function, the tracepoint, or MARK."""
    text: str = ""
    stack: list[str] = field(default_factory=list)

    @property
    def size(self) -> int | None:
        found = _SIZE.search(self.text)
        return int(found[1]) if found else None

    @property
    def callers(self) -> list[str]:
        """Innermost first, without the compiler's suffixes such as `.isra.0`."""
        stack = self.stack
        if self.name in stack:
            stack = stack[stack.index(self.name) + 1 :]
        # At a function's first instruction, a frame pointer walk skips the direct caller.
        caller = _CALLER.search(self.text)
        return [caller[1], *stack] if caller and stack[:1] != [caller[1]] else stack


def parse_trace(text: str) -> list[Event]:
    if (counts := _COUNTS.search(text)) and counts[1] != counts[2]:
        raise ZcbedError(f"the guest's trace buffer kept {counts[1]} of {counts[2]} events")
    events: list[Event] = []
    # An interrupt can put its own events between an event and that event's stack.
    awaiting_stack: list[Event] = []
    stack: list[str] = []
    for line in text.splitlines():
        if frame := _FRAME.match(line):
            stack.append(frame[1])
        elif (found := _LINE.search(line)) and found["name"]:
            events.append(Event(found["name"], found["text"]))
            if found["name"] != MARK:
                awaiting_stack.append(events[-1])
        elif found:
            stack = awaiting_stack.pop().stack if awaiting_stack else []
    return events
