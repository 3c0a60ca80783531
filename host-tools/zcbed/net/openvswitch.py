"""The kernel's half of Open vSwitch, set up by generic netlink. The test is its daemon."""

import contextlib
import socket
import struct
from typing import Literal

from zcbed.guest import netlink
from zcbed.guest.guest import Guest
from zcbed.guest.sockets import Descriptor
from zcbed.net.device import Device

Action = Literal["output", "upcall", "miss"]

_NETLINK_GENERIC, _CONTROLLER, _GET_FAMILY, _FAMILY_ID, _FAMILY_NAME = 16, 16, 3, 1, 2
_NEW, _DELETE, _VERSION = 1, 2, 2
_DP_NAME, _DP_UPCALL_PID, _DP_USER_FEATURES, _UNALIGNED = 1, 2, 5, 1
_VPORT_NUMBER, _VPORT_TYPE, _VPORT_NAME, _VPORT_UPCALL_PID, _NETDEV = 1, 2, 3, 5, 1
_FLOW_KEY, _FLOW_ACTIONS, _FLOW_MASK, _NESTED = 1, 2, 7, 0x8000
_KEY_IN_PORT, _KEY_ETHERNET, _KEY_RECIRCULATION = 3, 4, 20
_OUTPUT, _USERSPACE, _RECIRCULATE, _USERSPACE_PID = 1, 2, 7, 1
_PACKET = 1
_OWN_PORT, _OTHER_PORT = 0, 1
_DAEMON = 0x7A63_0000
"""The netlink address of upcalls, above those of processes."""
_HEADER = struct.Struct("BB2xi")
_u32 = struct.Struct("I").pack

_ACTIONS: dict[Action, netlink.Attributes] = {
    "output": {_OUTPUT: _u32(_OTHER_PORT)},
    "upcall": {_USERSPACE | _NESTED: netlink.pack({_USERSPACE_PID: _u32(_DAEMON)})},
    "miss": {_RECIRCULATE: _u32(1)},  # No flow has this id.
}


class Upcalls(Descriptor):
    """The daemon's socket. While there is none, every upcall fails."""

    def __init__(self, device: Device) -> None:
        self._socket = netlink.open_socket(device.namespace, _NETLINK_GENERIC)
        self._socket.queue_bind(struct.pack("H2xII", socket.AF_NETLINK, _DAEMON, 0)).result()
        super().__init__(self._socket.process, self._socket.fd)

    def read(self) -> bytes:
        """Take the next upcall off the socket, and return its frame."""
        return netlink.attributes_of(self._socket.next_message().data, _HEADER.size)[_PACKET]


class Switch(contextlib.AbstractContextManager["Switch"]):
    """A datapath with two ports: `device`, which it makes, and one that exists."""

    def __init__(self, guest: Guest, device: Device, other: str) -> None:
        guest.require("OPENVSWITCH")
        self._device = device
        self._socket = netlink.open_socket(device.namespace, _NETLINK_GENERIC)
        self._families = {name: self._family(name) for name in ("datapath", "vport", "flow")}
        self._index = 0
        # As the real daemon asks. Otherwise an upcall is a plain copy, and no skb_zerocopy().
        features = {_DP_UPCALL_PID: _u32(_DAEMON), _DP_USER_FEATURES: _u32(_UNALIGNED)}
        self._request("datapath", _NEW, {_DP_NAME: _text(device.name), **features})
        self._index = device.index
        port = {_VPORT_NUMBER: _u32(_OTHER_PORT), _VPORT_TYPE: _u32(_NETDEV)}
        port |= {_VPORT_NAME: _text(other), _VPORT_UPCALL_PID: _u32(_DAEMON)}
        self._request("vport", _NEW, port)
        self._set_flow(_OTHER_PORT, netlink.pack({_OUTPUT: _u32(_OWN_PORT)}))

    def act(self, *actions: Action) -> None:
        """Say what becomes of all that `device` sends. No action drops it."""
        self._set_flow(_OWN_PORT, b"".join(netlink.pack(_ACTIONS[name]) for name in actions))

    def listen(self) -> Upcalls:
        return Upcalls(self._device)

    def __exit__(self, *_: object) -> None:
        with self._socket:
            self._request("datapath", _DELETE, {})

    def _set_flow(self, port: int, actions: bytes) -> None:
        key, mask = (
            netlink.pack(
                {_KEY_IN_PORT: _u32(at), _KEY_ETHERNET: bytes(12), _KEY_RECIRCULATION: _u32(turn)}
            )
            for at, turn in ((port, 0), (0xFFFFFFFF, 0xFFFFFFFF))
        )
        flow = {_FLOW_KEY: key, _FLOW_MASK: mask, _FLOW_ACTIONS: actions}
        self._request("flow", _NEW, {kind | _NESTED: value for kind, value in flow.items()})

    def _family(self, name: str) -> int:
        header, wanted = struct.pack("BB2x", _GET_FAMILY, 1), {_FAMILY_NAME: _text(f"ovs_{name}")}
        found = netlink.request(self._socket, _CONTROLLER, header, wanted, flags=0)
        return int(struct.unpack("H", found[_FAMILY_ID])[0])

    def _request(self, family: str, command: int, attributes: netlink.Attributes) -> None:
        header = _HEADER.pack(command, _VERSION, self._index)
        netlink.request(self._socket, self._families[family], header, attributes)


def _text(name: str) -> bytes:
    return name.encode() + b"\0"
