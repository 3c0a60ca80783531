"""An open /dev/vhost-net."""

import contextlib
import enum
import os
import struct
from typing import Any

from zcbed.errors import KernelFailure
from zcbed.guest.arguments import Out
from zcbed.guest.process import BackgroundCall, Call, GuestError, Process

F_VIRTIO_NET_HDR, F_INDIRECT_DESC, F_EVENT_IDX, F_VERSION_1 = (1 << n for n in (27, 28, 29, 32))
RX_QUEUE, TX_QUEUE = 0, 1


class Ioctl(enum.IntEnum):
    SET_OWNER, RESET_OWNER = 0xAF01, 0xAF02
    SET_FEATURES, SET_MEM_TABLE = 0x4008AF00, 0x4008AF03
    SET_VRING_NUM, SET_VRING_ADDR, SET_VRING_BASE = 0x4008AF10, 0x4028AF11, 0x4008AF12
    SET_VRING_KICK, SET_VRING_CALL, SET_VRING_ERR = 0x4008AF20, 0x4008AF21, 0x4008AF22
    SET_VRING_BUSYLOOP_TIMEOUT, SET_BACKEND = 0x4008AF23, 0x4008AF30


class VhostDevice:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.file = process.open("/dev/vhost-net", os.O_RDWR)
        flags = os.EFD_NONBLOCK | os.EFD_CLOEXEC
        events = [process.post("eventfd2", 0, flags) for _ in range(4)]
        self.kick, self.call, self.error, self._unused = self._events = list(map(int, events))
        self.open = True
        self.waiting: BackgroundCall | None = None
        """The last call that may wait for held frames, with the device locked."""

    @property
    def locked(self) -> bool:
        return self.waiting is not None and not self.waiting.done()

    def worker(self) -> int:
        """The thread that serves the device, if no other has got an owner since."""
        for thread in range(int(self.process.read_file("/proc/loadavg").split()[-1]), 0, -1):
            with contextlib.suppress(GuestError):
                if self.process.read_file(f"/proc/{thread}/comm").startswith("vhost-"):
                    return thread
        raise KernelFailure("/dev/vhost-net has an owner, but no worker")

    def arguments(
        self, request: Ioctl, value: bytes | int | None = None, queue: int = TX_QUEUE
    ) -> tuple[Call, int, bytes | None]:
        """Those of an ioctl. A number goes into a vhost_vring_state or a vhost_vring_file."""
        packed = struct.pack("Ii", queue, value) if isinstance(value, int) else value
        return self.file, request, packed

    def control(self, request: Ioctl, *value: Any) -> None:
        """Queue an ioctl."""
        self.process.post("ioctl", *self.arguments(request, *value)).name = f"VHOST_{request.name}"

    def start(self, request: Ioctl, *value: Any) -> BackgroundCall:
        self.waiting = self.process.start("ioctl", *self.arguments(request, *value))
        return self.waiting

    def queue_flush(self) -> None:
        """Wait until the worker has done what it was woken for, without waking it for more.

        Unbinding a kick does that. Nothing here kicks the receive queue.
        """
        self.control(Ioctl.SET_VRING_KICK, self._unused, RX_QUEUE)
        self.control(Ioctl.SET_VRING_KICK, -1, RX_QUEUE)

    def queue_kick(self) -> None:
        self.process.post("write", self.kick, struct.pack("Q", 1), 8)

    def queue_read(self, event: int) -> Call:
        """The call's status is positive if the event was signalled since the last read."""
        return self.process.submit("read", event, Out(8), 8)

    def close_events(self) -> None:
        """For a caller that closes the file itself."""
        self.open = False
        for event in self._events:
            self.process.post("close", event)

    def close(self) -> BackgroundCall:
        self.close_events()
        self.waiting = self.process.start("close", self.file)
        return self.waiting
