"""Numbers and text as C spells them, with the names that the headers give them."""

import errno
import mmap
import os
import re
import select
import socket
from collections.abc import Mapping

from zcbed.guest.process import errno_name
from zcbed.vhost.device import Ioctl
from zcbed.zerocopy import abi

Names = Mapping[int, str]
_ESCAPES = {ord("\n"): r"\n", ord("\t"): r"\t", ord('"'): r"\"", ord("\\"): r"\\"}


def string(text: str | bytes) -> str:
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    # An @ would begin a variable, and a ? a trigraph.
    plain = set(range(0x20, 0x7F)) - set(b"@?")
    words = (_ESCAPES.get(b) or (chr(b) if b in plain else f"\\{b:03o}") for b in data)
    return f'"{"".join(words)}"'


def comment(text: str) -> str:
    """Text that cannot end the comment or the line that it is in."""
    one_line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)|\\", r"\g<0> ", one_line)


def number(value: int) -> str:
    if value == 2**31 - 1:
        return "INT_MAX"
    if value >= 1 << 20 and value % (1 << 20) == 0 and value < 1 << 31:
        return f"{value >> 20} << 20"
    return str(value) if -(1 << 31) < value < 1 << 24 else f"{value:#x}"


def status(value: int) -> str:
    """The result of a call, which is minus the errno if it failed."""
    return f"-{errno_name(-value)}" if -value in errno.errorcode else number(value)


def named(value: int, names: Names) -> str:
    return names.get(value) or number(value)


def flags(value: int, names: Names) -> str:
    found = {bit: name for bit, name in names.items() if bit.bit_count() == 1 and value & bit}
    rest = value - sum(found)
    return " | ".join([*found.values(), *([f"{rest:#x}"] if rest else [])]) or names.get(0, "0")


def numbered(prefix: str, names: str, first: int = 0) -> dict[int, str]:
    return {index: prefix + name for index, name in enumerate(names.split(), first)}


def bits(prefix: str, names: str) -> dict[int, str]:
    return {1 << index: name for index, name in numbered(prefix, names).items()}


def _constants(pattern: str, *modules: object) -> dict[int, str]:
    found = {name: value for module in modules for name, value in vars(module).items()}
    return {int(found[n]): n for n in sorted(found, reverse=True) if re.fullmatch(pattern, n)}


FAMILIES = _constants("AF_(UNSPEC|UNIX|INET6?|NETLINK|PACKET|VSOCK|RDS)", socket)
SOCKET_TYPES = _constants("SOCK_(STREAM|DGRAM|RAW|SEQPACKET)", socket)
PROTOCOLS = _constants("IPPROTO_(TCP|UDP|UDPLITE|ICMP|ICMPV6|RAW|MPTCP)", socket)
MESSAGE_FLAGS = _constants("MSG_(?!NOTIFICATION|CMSG)[A-Z]+", socket, abi)
OPEN_FLAGS = _constants("O_(RDONLY|WRONLY|RDWR|CREAT|TRUNC|NONBLOCK|CLOEXEC)", os)
PROTECTIONS = _constants("PROT_[A-Z]+", mmap) | {0: "PROT_NONE"}
MAP_FLAGS = _constants("MAP_(SHARED|PRIVATE|ANONYMOUS|POPULATE)", mmap) | {0x10: "MAP_FIXED"}
ADVICE = _constants("MADV_[A-Z]+", mmap)
POLL_EVENTS = _constants("POLL(IN|PRI|OUT|ERR|HUP|RDHUP)", select)
SHUTDOWNS = _constants("SHUT_[A-Z]+", socket)
LEVELS = {
    **_constants("SOL_SOCKET|IPPROTO_(IP|IPV6|TCP|UDP)", socket),
    socket.AF_VSOCK: "AF_VSOCK",
    263: "SOL_PACKET",
}
OPTIONS: dict[int, Names] = {
    socket.SOL_SOCKET: _constants("SO_(?!VM_|J1939|EE_|ORIGINAL_DST).*", socket, abi)
    | {26: "SO_ATTACH_FILTER", 27: "SO_DETACH_FILTER", 62: "SO_BINDTOIFINDEX"},
    socket.IPPROTO_IP: _constants("IP_(?!DEFAULT|MAX|PMTUDISC).*", socket, abi),
    socket.IPPROTO_IPV6: _constants("IPV6_(?!RTHDR_TYPE).*", socket, abi),
    socket.IPPROTO_TCP: _constants("TCP_.*", socket, abi) | {29: "TCP_REPAIR_WINDOW"},
    socket.IPPROTO_UDP: _constants("UDP_.*", abi),
    socket.AF_VSOCK: {0: "SO_VM_SOCKETS_BUFFER_SIZE", 6: "SO_VM_SOCKETS_CONNECT_TIMEOUT"},
    263: {5: "PACKET_RX_RING", 13: "PACKET_TX_RING"},
}
IOCTLS = {
    **{int(request): f"VHOST_{request.name}" for request in Ioctl},
    **_constants("SIOC.*", abi),
    Ioctl.SET_BACKEND: "VHOST_NET_SET_BACKEND",
    0x5421: "FIONBIO",
    0x400454D0: "TUNSETOFFLOAD",
    0x400454D1: "TUNSETTXFILTER",
    0x400454D4: "TUNSETSNDBUF",
}
