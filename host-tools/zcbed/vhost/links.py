"""Changes to a device that are too frequent to start `ip` for, or that `ip` needs a file for."""

import struct

from zcbed.guest import netlink
from zcbed.guest.arguments import Pointer, Struct
from zcbed.guest.process import GuestError
from zcbed.net.device import Device

XDP_DROP, XDP_PASS = 1, 2

_IFF_UP = 1
_IFLA_ADDRESS, _IFLA_MASTER, _IFLA_XDP, _IFLA_XDP_FD, _NLA_F_NESTED = 1, 10, 43, 1, 0x8000
_BPF_PROG_LOAD, _BPF_PROG_TYPE_XDP = 5, 6
_BPF_MOVE_TO_R0, _BPF_EXIT = 0xB7, 0x95


def exists(device: Device) -> bool:
    try:
        return device.index > 0
    except GuestError:
        return False


def set_up(device: Device, up: bool) -> None:
    device.change({}, flags=_IFF_UP if up else 0, mask=_IFF_UP)


def enslave(device: Device, master: Device) -> None:
    device.change({_IFLA_MASTER: struct.pack("I", master.index)})


def set_address(device: Device, address: bytes) -> None:
    device.change({_IFLA_ADDRESS: address})


def delete(device: Device) -> None:
    device.delete()


def attach_xdp(device: Device, verdict: int) -> None:
    """Attach a program that gives every frame the same verdict."""
    agent = device.namespace.agent
    code = struct.pack("BBhiBBhi", _BPF_MOVE_TO_R0, 0, 0, verdict, _BPF_EXIT, 0, 0, 0)
    load = Struct("IIPP", _BPF_PROG_TYPE_XDP, 2, Pointer(code), Pointer("GPL"))
    program = agent.call("bpf", _BPF_PROG_LOAD, load, load.size)
    _set_xdp(device, program)
    agent.post("close", program)


def detach_xdp(device: Device) -> None:
    _set_xdp(device, -1)


def _set_xdp(device: Device, program: int) -> None:
    descriptor = netlink.pack({_IFLA_XDP_FD: struct.pack("i", program)})
    device.change({_IFLA_XDP | _NLA_F_NESTED: descriptor})
