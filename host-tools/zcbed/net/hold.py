"""Park packets in a `plug` qdisc, which needs no timer and changes nothing about them."""

import contextlib
import enum
import errno
import socket
import struct
from collections.abc import Iterator

from zcbed.guest import netlink
from zcbed.guest.arguments import Argument
from zcbed.guest.process import GuestError
from zcbed.net.device import Device

_RTM_NEWQDISC, _RTM_DELQDISC, _RTM_GETQDISC = 36, 37, 38
_TCA_KIND, _TCA_OPTIONS, _TCA_STATS = 1, 2, 3
_ROOT, _PRIO = 0xFFFFFFFF, 0x1_0000
BUFFER, RELEASE_ONE, RELEASE_INDEFINITE = 0, 1, 2
LIMIT, ROOM = 3, 1 << 30


class Lane(enum.IntEnum):
    """A socket's SO_PRIORITY chooses which hold its packets meet."""

    FIRST = 0
    SECOND = 1
    BYPASS = 6


_BYPASS_BAND = 2
"""The other two lanes have the `prio` band of their own number."""
PRIOMAP = tuple(min(priority, _BYPASS_BAND) for priority in range(16))
ALWAYS_PASSES = _PRIO + _BYPASS_BAND + 1
"""An SO_PRIORITY that names the bypass's class, so that neither map nor filter is asked."""


@contextlib.contextmanager
def _unless_device_is_gone() -> Iterator[None]:
    try:
        yield
    except GuestError as error:
        if error.errno != errno.ENODEV:
            raise


class Gate:
    """A root qdisc with an open plug for each lane. What the kernel itself sends bypasses them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._index = device.index
        self._socket = netlink.open_socket(device.namespace)
        options = struct.pack("i16B", _BYPASS_BAND + 1, *PRIOMAP)
        self._root = self._header(_PRIO, _ROOT)
        self._change(self._root, "prio", options, netlink.CREATE | netlink.REPLACE)
        self._plugged: set[Lane] = set()

    @property
    def descriptor(self) -> int:
        """The agent's, of the netlink socket."""
        return int(self._socket.fd)

    def plug(self, lane: Lane, action: int) -> None:
        if lane not in self._plugged:
            self._plugged.add(lane)
            self._change(self._plug(lane), "plug", struct.pack("iI", 0, ROOM), netlink.CREATE)
            self.plug(lane, RELEASE_INDEFINITE)
        self._change(self._plug(lane), "plug", struct.pack("iI", action, 0))

    def limit(self, lane: Lane, size: int) -> None:
        self._change(self._plug(lane), "plug", struct.pack("iI", LIMIT, size))

    def plug_call(self, lane: Lane, action: int) -> tuple[Argument, ...]:
        """The arguments of a `sendto` that does what `plug` does, and asks for no answer."""
        if lane not in self._plugged:
            self.plug(lane, RELEASE_INDEFINITE)
        return self._call(self._plug(lane), "plug", struct.pack("iI", action, 0))

    def lane_call(self, lane: Lane) -> tuple[Argument, ...]:
        """Those of one that gives the packets of every priority this lane."""
        bands = [min(lane, _BYPASS_BAND)] * 16
        return self._call(self._root, "prio", struct.pack("i16B", _BYPASS_BAND + 1, *bands))

    def mirror(self, target: Device) -> None:
        """Send a clone of each packet to another device."""
        rule = f"parent 1: matchall action mirred egress mirror dev {target.name}"
        self._device.namespace.configure([f"tc filter add dev {self._device.name} {rule}"])

    def unplug(self, lane: Lane) -> None:
        """Remove a lane's plug, which drops what it holds."""
        self._plugged.remove(lane)
        netlink.request(self._socket, _RTM_DELQDISC, self._plug(lane), {})

    def queue_length(self, lane: Lane) -> int:
        reply = netlink.request(self._socket, _RTM_GETQDISC, self._plug(lane), {}, netlink.ECHO)
        return int(struct.unpack_from("Q7I", reply[_TCA_STATS])[6])

    def steer(self, lane: Lane, marker: bytes) -> None:
        """Send packets that have four bytes of `marker` at offset 100 to a lane."""
        match = f"u32 match u32 0x{(marker * 4)[:4].hex()} 0xffffffff at 100"
        rule = f"dev {self._device.name} parent 1: protocol all {match} flowid 1:{lane + 1}"
        self._device.namespace.configure([f"tc filter add {rule}"])

    def remove(self) -> None:
        with self._socket, _unless_device_is_gone():
            netlink.request(self._socket, _RTM_DELQDISC, self._root, {})

    def _plug(self, lane: Lane) -> bytes:
        return self._header((lane + 2) << 16, _PRIO + lane + 1)

    def _header(self, handle: int, parent: int) -> bytes:
        return struct.pack("B3xiIII", socket.AF_UNSPEC, self._index, handle, parent, 0)

    def _call(self, qdisc: bytes, kind: str, options: bytes) -> tuple[Argument, ...]:
        message = netlink.message(_RTM_NEWQDISC, qdisc, _settings(kind, options))
        return self._socket.fd, message, len(message), 0, None, 0

    def _change(self, qdisc: bytes, kind: str, options: bytes, flags: int = 0) -> None:
        settings = _settings(kind, options)
        netlink.request(self._socket, _RTM_NEWQDISC, qdisc, settings, netlink.ACK | flags)


def _settings(kind: str, options: bytes) -> netlink.Attributes:
    return {_TCA_KIND: kind.encode() + b"\0", _TCA_OPTIONS: options}


class Hold(contextlib.AbstractContextManager["Hold"]):
    """Packets stay from its creation until `release`, or the end of its `with` block."""

    def __init__(self, gate: Gate, lane: Lane, timeline: list[str]) -> None:
        self._gate = gate
        self._lane = lane
        self._timeline = timeline
        self._holding = True
        gate.plug(lane, BUFFER)
        timeline.append("hold")

    def packets(self) -> int:
        """How many are held. A GSO packet counts as one."""
        return self._gate.queue_length(self._lane)

    def also_catch(self, marker: bytes) -> None:
        """From now on give this lane, whatever their own, the packets filled with a byte."""
        self._gate.steer(self._lane, marker)

    @contextlib.contextmanager
    def full(self) -> Iterator[None]:
        """For a block, drop each new packet at once, so that its sender hears of it."""
        self._timeline.append("the hold is full")
        self._gate.limit(self._lane, 0)
        try:
            yield
        finally:
            self._gate.limit(self._lane, ROOM)

    def mark(self) -> None:
        """Remember the packets that came since the last mark, for `release_marked`."""
        self._gate.plug(self._lane, BUFFER)

    def release_marked(self) -> None:
        self._timeline.append("release the marked packets")
        self._gate.plug(self._lane, RELEASE_ONE)

    def release(self) -> None:
        if self._holding:
            self._holding = False
            self._timeline.append("release")
            with _unless_device_is_gone():
                self._gate.plug(self._lane, RELEASE_INDEFINITE)

    def drop(self) -> None:
        """End the hold by dropping its packets."""
        self._holding = False
        self._timeline.append("drop the held packets")
        self._gate.unplug(self._lane)

    def __exit__(self, *_: object) -> None:
        self.release()
