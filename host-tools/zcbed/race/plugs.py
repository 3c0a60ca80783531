"""Holds of packets whose release is a step of a race."""

from zcbed.guest.process import Process
from zcbed.net.hold import BUFFER, RELEASE_INDEFINITE, Gate, Lane
from zcbed.race.operation import Step


class Plugs:
    """The lanes that one turn has closed."""

    def __init__(self, agent: Process) -> None:
        self._agent = agent
        self._closed: list[tuple[Gate, Lane]] = []

    def close(self, gate: Gate, lane: Lane = Lane.FIRST) -> Step:
        """Return the release. Whichever CPU makes it also transmits and frees the packets."""
        if (gate, lane) not in self._closed:
            self._closed.append((gate, lane))
            self._agent.post("sendto", *gate.plug_call(lane, BUFFER))
        return Step("sendto", *gate.plug_call(lane, RELEASE_INDEFINITE))

    def release_all(self) -> None:
        while self._closed:
            gate, lane = self._closed.pop()
            self._agent.post("sendto", *gate.plug_call(lane, RELEASE_INDEFINITE))
