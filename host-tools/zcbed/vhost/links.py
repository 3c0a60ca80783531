"""Changes to a device that are too frequent to start `ip` for, or that `ip` needs a file for."""

import struct

from zcbed.errors import MissingFeature
from zcbed.guest import netlink
from zcbed.guest.arguments import Pointer, Struct
from zcbed.guest.process import GuestError
from zcbed.net.device import Device

XDP_DROP, XDP_PASS = 1, 2

_IFF_UP = 1
_IFLA_ADDRESS, _IFLA_MASTER, _IFLA_XDP, _IFLA_XDP_FD, _NLA_F_NESTED = 1, 10, 43, 1, 0x8000
_IFLA_XDP_FLAGS, _XDP_FLAGS_SKB_MODE = 3, 2
_BPF_PROG_LOAD, _BPF_PROG_TYPE_XDP = 5, 6
_SET, _MOVE, _ADD, _STORE, _CALL, _EXIT = 0xB7, 0xBF, 0x07, 0x62, 0x85, 0x95
_STACK, _XDP_STORE_BYTES = 10, 190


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


def attach_xdp(
    device: Device, verdict: int, *, generic: bool = False, store: tuple[int, bytes] | None = None
) -> None:
    """Attach a program that gives every frame the same verdict.

    With `store`, it first writes four bytes at an offset, even if that lies in a fragment.
    """
    agent = device.namespace.agent
    program = [*(_storing(*store) if store else ()), (_SET, 0, 0, verdict), (_EXIT, 0, 0, 0)]
    code = b"".join(struct.pack("BBhi", *instruction) for instruction in program)
    load = Struct("IIPP", _BPF_PROG_TYPE_XDP, len(program), Pointer(code), Pointer("GPL"))
    loading = agent.submit("bpf", _BPF_PROG_LOAD, load, load.size)
    if store and loading.outcome() == "EINVAL":
        raise MissingFeature("the kernel lacks bpf_xdp_store_bytes()")
    _set_xdp(device, loading.result(), generic)
    agent.post("close", loading)


def detach_xdp(device: Device, *, generic: bool = False) -> None:
    _set_xdp(device, -1, generic)


def _storing(offset: int, word: bytes) -> list[tuple[int, int, int, int]]:
    """The instructions of bpf_xdp_store_bytes(context, offset, &word, 4)."""
    return [
        (_STORE, _STACK, -4, struct.unpack("i", word)[0]),
        (_SET, 2, 0, offset),
        (_MOVE, _STACK << 4 | 3, 0, 0),
        (_ADD, 3, 0, -4),
        (_SET, 4, 0, 4),
        (_CALL, 0, 0, _XDP_STORE_BYTES),
    ]


def _set_xdp(device: Device, program: int, generic: bool) -> None:
    settings = {
        _IFLA_XDP_FD: struct.pack("i", program),
        _IFLA_XDP_FLAGS: struct.pack("I", _XDP_FLAGS_SKB_MODE if generic else 0),
    }
    device.change({_IFLA_XDP | _NLA_F_NESTED: netlink.pack(settings)})
