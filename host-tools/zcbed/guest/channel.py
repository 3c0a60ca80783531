"""Requests to the agent and its replies, as vm/agent/agent.h defines them."""

import select
import socket
import struct
import time
from collections.abc import Mapping
from typing import NamedTuple

from zcbed.errors import KernelFailure

REQUEST = struct.Struct("<IHBBiIIIQ6Q")
BACKGROUND, COUNTED = 0x1, 0x2
TAG_STARTED = 0x80000000
_REPLY = struct.Struct("<IIq")


class Reply(NamedTuple):
    result: int
    data: bytes


class GuestLost(KernelFailure):
    """The guest crashed or hangs."""


class Channel:
    """Queues requests, and sends them together once somebody needs a reply."""

    def __init__(self, port: socket.socket, call_numbers: Mapping[str, int]) -> None:
        self.call_numbers = call_numbers
        port.setblocking(False)
        self._port = port
        self._poll = select.poll()
        self._outgoing = bytearray()
        self._incoming = bytearray()
        self._replies: dict[int, Reply] = {}
        self._last_tag = 0
        self.lost: GuestLost | None = None

    def new_tag(self) -> int:
        self._last_tag += 1
        return self._last_tag

    def queue(self, request: bytes) -> None:
        self._outgoing += request

    def arrived(self, tag: int, seconds: float = 0) -> bool:
        """Send what is queued, and wait up to `seconds` for the reply to `tag`."""
        deadline = time.monotonic() + seconds
        while tag not in self._replies:
            if self.lost:
                raise self.lost.with_traceback(None)
            if not self._exchange(deadline - time.monotonic()):
                return False
        return True

    def reply(self, tag: int, seconds: float, what: str) -> Reply:
        if not self.arrived(tag, seconds):
            self.lost = GuestLost(f"the guest hangs: {what} did not return in {seconds:.0f} s")
            raise self.lost
        return self._replies.pop(tag)

    def greeting(self, seconds: float) -> bytes | None:
        """The agent's first words, if it comes up in time."""
        return self._replies.pop(0).data if self.arrived(0, seconds) else None

    def _exchange(self, seconds: float) -> bool:
        try:
            if self._outgoing:
                del self._outgoing[: self._send()]
            self._poll.register(self._port, select.POLLIN | select.POLLOUT * bool(self._outgoing))
            events = self._poll.poll(max(seconds, 0) * 1000)
            if events and events[0][1] != select.POLLOUT:
                self._receive()
        except (ConnectionError, EOFError):
            self.lost = GuestLost("the guest died")
            return True
        return bool(events)

    def _send(self) -> int:
        try:
            return self._port.send(self._outgoing)
        except BlockingIOError:
            return 0

    def _receive(self) -> None:
        data = self._port.recv(1 << 18)
        if not data:
            raise EOFError
        incoming = self._incoming
        incoming += data
        while len(incoming) >= _REPLY.size:
            tag, size, result = _REPLY.unpack_from(incoming)
            end = _REPLY.size + size
            if len(incoming) < end:
                break
            self._replies[tag] = Reply(result, bytes(incoming[_REPLY.size : end]))
            del incoming[:end]
