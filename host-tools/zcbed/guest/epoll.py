"""An epoll instance in the guest that watches one socket."""

import os
import struct
from typing import Self

from zcbed.guest.arguments import Out
from zcbed.guest.process import BackgroundCall
from zcbed.guest.sockets import Socket

_EPOLL_CTL_ADD = 1
_EVENT_SIZE = 16


class Epoll:
    def __init__(self, sock: Socket, events: int) -> None:
        self._process = sock.process
        self._fd = self._process.call("epoll_create1", os.O_CLOEXEC)
        event = struct.pack("I12x", events)
        self._process.call("epoll_ctl", self._fd, _EPOLL_CTL_ADD, sock.fd, event)
        self._event = Out(_EVENT_SIZE)

    @property
    def last_events(self) -> int:
        return int(struct.unpack_from("I", self._event.data)[0])

    def events(self) -> int:
        """Return what is ready now."""
        ready = self._process.call("epoll_pwait", self._fd, self._event, 1, 0, None, 0)
        return self.last_events if ready else 0

    def start_waiting(self) -> BackgroundCall:
        return self._process.start("epoll_pwait", self._fd, self._event, 1, -1, None, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.post("close", self._fd)
