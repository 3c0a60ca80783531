"""The cable between the guest's NICs: taps on a private bridge, or failing that a QEMU hub."""

import contextlib
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from zcbed.errors import MissingFeature, ZcbedError
from zcbed.machine import taps
from zcbed.machine.chips import E1000, VIRTIO_NET, Chip
from zcbed.tools import find_tool, search_path

_SIOCSIFFLAGS, _TUNSETSNDBUF, _TUNGETVNETHDRSZ = 0x8914, 0x400454D4, 0x800454D7
_FIRST_SLOT, _SLOTS = 8, 24
_QTEST_DEADLINE = 30.0
QTEST_CHARDEV = "qtest.port"


@dataclass(frozen=True)
class NicModel:
    """What must be decided about a NIC before QEMU starts."""

    options: tuple[tuple[str, str], ...] = ()
    queues: int = 1
    chip: Chip = VIRTIO_NET

    @property
    def tap_queues(self) -> int:
        """The queues of other chips meet inside QEMU."""
        return self.queues if self.chip == VIRTIO_NET else 1


@dataclass(frozen=True)
class Nic:
    name: str
    slot: int
    model: NicModel

    @property
    def pci_address(self) -> str:
        return f"0000:00:{self.slot:02x}.0"


class Fabric(ABC):
    """One NIC for the peer, and one for the sender in each model that the run needs."""

    description: str
    plain: NicModel
    """The peer's model, and the sender's unless a topology asks for another."""
    monitor: int
    """A descriptor that is readable when `read_frames` has something."""

    def __init__(self, models: Sequence[NicModel]) -> None:
        if len(models) >= _SLOTS:
            raise ZcbedError(f"one run can have at most {_SLOTS - 1} different sets of NIC options")
        self.peer = Nic("peer", _FIRST_SLOT, self.plain)
        self.senders = {
            model: Nic(f"sender{index}", _FIRST_SLOT + 1 + index, model)
            for index, model in enumerate(models)
        }
        self.nics = [self.peer, *self.senders.values()]
        self.qtest, self._qtest_end = socket.socketpair()
        """Leads to the NICs' registers."""
        self.qtest.settimeout(_QTEST_DEADLINE)
        self.qemu_descriptors = [self._qtest_end.fileno()]

    @property
    def driver_feature(self) -> str:
        return self.plain.chip.driver_feature

    def sender(self, model: NicModel) -> Nic:
        return self.senders[model]

    def qemu_arguments(self) -> list[str]:
        arguments = ["-chardev", f"socket,id={QTEST_CHARDEV},fd={self._qtest_end.fileno()}"]
        for nic in self.nics:
            device = ",".join(f"{key}={value}" for key, value in self.device(nic).items())
            arguments += ["-netdev", self._backend(nic), "-device", device]
        return arguments

    def device(self, nic: Nic) -> dict[str, str]:
        """The properties of a NIC, for `-device` and for `device_add`."""
        queues = nic.model.tap_queues
        return {
            "driver": nic.model.chip.qemu_device,
            "id": nic.name,
            "netdev": f"{nic.name}.cable",
            "addr": hex(nic.slot),
            "romfile": "",
            **({"mq": "on", "vectors": str(2 * queues + 2)} if queues > 1 else {}),
            **dict(nic.model.options),
        }

    @abstractmethod
    def _backend(self, nic: Nic) -> str: ...

    @abstractmethod
    def plug(self, nic: Nic, connected: bool) -> None:
        """Connect a NIC to the cable. An idle one must not collect frames for later."""

    @abstractmethod
    def stall(self, nic: Nic, stalled: bool) -> None:
        """Make the backend refuse frames, so that virtio-net stops taking from its ring."""

    @abstractmethod
    def read_frames(self) -> list[bytes]: ...

    @abstractmethod
    def inject(self, frame: bytes) -> None: ...

    def close(self) -> None:
        self.qtest.close()
        self._qtest_end.close()


class TapFabric(Fabric):
    description = "virtio-net on bridged taps"
    plain = NicModel()

    def __init__(self, models: Sequence[NicModel]) -> None:
        super().__init__(models)
        try:
            self._descriptors = _make_taps({nic.name: nic.model.tap_queues for nic in self.nics})
        except BaseException:
            super().close()
            raise
        self._control, self.monitor, _stall, *rest = self._descriptors
        self.qemu_descriptors += rest
        self._queues = {n: [rest.pop(0) for _ in range(n.model.tap_queues)] for n in self.nics}

    def _backend(self, nic: Nic) -> str:
        return f"tap,id={nic.name}.cable,fds={':'.join(map(str, self._queues[nic]))}"

    def plug(self, nic: Nic, connected: bool) -> None:
        request = struct.pack("16sH22x", nic.name.encode(), connected)
        fcntl.ioctl(self._control, _SIOCSIFFLAGS, request)

    def stall(self, nic: Nic, stalled: bool) -> None:
        queues = self._queues[nic]
        # QEMU sizes the virtio header by the features that the guest accepts.
        (header,) = struct.unpack("i", fcntl.ioctl(queues[0], _TUNGETVNETHDRSZ, bytes(4)))
        if stalled:
            destination = bytes.fromhex(taps.STALL_MAC.replace(":", ""))
            filler = destination + b"\x02\0\0\0\0\xfe\x88\xb5" + bytes(46)
            for queue in queues * 8:
                os.write(queue, bytes(header) + filler)
        fcntl.ioctl(queues[0], _TUNSETSNDBUF, struct.pack("i", 1 if stalled else 2**31 - 1))
        if not stalled:
            # A QEMU that polls with io_uring sees the room only when a freed frame wakes it.
            # The bridge drops this one, for its source address.
            for queue in queues:
                with contextlib.suppress(OSError):  # Down or out of use, so nothing waits.
                    os.write(queue, bytes(header + 60))

    def read_frames(self) -> list[bytes]:
        frames = []
        with contextlib.suppress(BlockingIOError):
            while True:
                frames.append(os.read(self.monitor, 65536))
        return frames

    def inject(self, frame: bytes) -> None:
        os.write(self.monitor, frame)

    def close(self) -> None:
        super().close()
        while self._descriptors:
            os.close(self._descriptors.pop())


class HubFabric(Fabric):
    """virtio-net would offer no scatter-gather here, so the NICs are e1000."""

    plain = NicModel(chip=E1000)

    def __init__(self, reason: str) -> None:
        super().__init__([self.plain])
        self.description = f"e1000 on a hub, since no tap could be made ({reason})"
        self._monitor, self._qemu_end = socket.socketpair()
        self.monitor = self._monitor.fileno()
        self.qemu_descriptors.append(self._qemu_end.fileno())
        self._unread = bytearray()

    def sender(self, model: NicModel) -> Nic:
        if model not in (NicModel(), self.plain):
            name = model.chip.name
            raise MissingFeature(f"this {name} NIC needs a tap, and this host gives none")
        return super().sender(self.plain)

    def _backend(self, nic: Nic) -> str:
        return f"hubport,id={nic.name}.cable,hubid=0"

    def qemu_arguments(self) -> list[str]:
        return [
            *super().qemu_arguments(),
            *("-netdev", f"socket,id=monitor,fd={self._qemu_end.fileno()}"),
            *("-netdev", "hubport,id=monitor.port,hubid=0,netdev=monitor"),
        ]

    def plug(self, nic: Nic, connected: bool) -> None:
        """There is one sender, so no NIC idles while frames flow."""

    def stall(self, nic: Nic, stalled: bool) -> None:
        raise MissingFeature("a device hold needs a tap, and this host gives none")

    def read_frames(self) -> list[bytes]:
        with contextlib.suppress(BlockingIOError):
            while data := self._monitor.recv(1 << 20, socket.MSG_DONTWAIT):
                self._unread += data
        frames = []
        while (end := 4 + int.from_bytes(self._unread[:4])) <= len(self._unread):
            frames.append(bytes(self._unread[4:end]))
            del self._unread[:end]
        return frames

    def inject(self, frame: bytes) -> None:
        self._monitor.sendall(len(frame).to_bytes(4) + frame)

    def close(self) -> None:
        super().close()
        self._monitor.close()
        self._qemu_end.close()


class _NoTap(ZcbedError):
    pass


def make_fabric(models: Sequence[NicModel]) -> Fabric:
    try:
        return TapFabric(models)
    except _NoTap as error:
        return HubFabric(str(error))


def _make_taps(queues: dict[str, int]) -> list[int]:
    if os.geteuid() == 0:
        # Root in a container may lack the capabilities, and still get a user namespace.
        with contextlib.suppress(_NoTap):
            return _make_taps_in_namespace(queues)
    return _make_taps_in_namespace(queues, "--map-root-user")


def _make_taps_in_namespace(queues: dict[str, int], *as_owner: str) -> list[int]:
    parent, child = socket.socketpair()
    with parent, child:
        script = [sys.executable, "-ISP", taps.__file__, str(child.fileno()), json.dumps(queues)]
        done = subprocess.run(
            [find_tool("unshare"), "--net", *as_owner, *script],
            pass_fds=[child.fileno()],
            env={"PATH": search_path(), "LC_ALL": "C"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise _NoTap(done.stderr.strip().partition("\n")[0])
        descriptors = socket.recv_fds(parent, 16, 253)[1]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return descriptors
