"""An epoll instance in the guest that watches one socket."""

import os
import struct

from zcbed.guest.arguments import Out
from zcbed.guest.process import BackgroundCall
from zcbed.guest.sockets import Descriptor, Socket

_EPOLL_CTL_ADD = 1


class Epoll(Descriptor):
    def __init__(self, sock: Socket, events: int) -> None:
        super().__init__(sock.process, sock.process.call("epoll_create1", os.O_CLOEXEC))
        event = struct.pack("I12x", events)
        self.process.call("epoll_ctl", self.fd, _EPOLL_CTL_ADD, sock.fd, event)
        self._event = Out(len(event))

    @property
    def last_events(self) -> int:
        return int(struct.unpack_from("I", self._event.data)[0])

    def events(self) -> int:
        """Return what is ready now."""
        ready = self.process.call("epoll_pwait", self.fd, self._event, 1, 0, None, 0)
        return self.last_events if ready else 0

    def start_waiting(self) -> BackgroundCall:
        return self.process.start("epoll_pwait", self.fd, self._event, 1, -1, None, 0)
