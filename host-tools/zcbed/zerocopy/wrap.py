"""Age a socket by billions of sends, which no guest has the time to make.

The host writes what those sends would have left behind. It finds the words by their values, so the
kernel needs neither a patch nor debug information.
"""

import contextlib
import socket
import struct
import weakref
from collections.abc import Iterator

from zcbed.errors import KernelFailure, MissingFeature
from zcbed.guest.arguments import Out
from zcbed.guest.guest import Guest
from zcbed.guest.namespace import Namespace
from zcbed.guest.process import AT_FDCWD
from zcbed.guest.sockets import Socket, inet_address
from zcbed.machine.debugger import debugging
from zcbed.zerocopy.abi import ID_SPACE, MSG_ZEROCOPY, PLAIN, SO_ZEROCOPY
from zcbed.zerocopy.flow import Flow
from zcbed.zerocopy.memlock import acting_as

_SOCK_SIZE, _SKB_SIZE = 2000, 160
"""Enough for a struct sock with lockdep, and for an sk_buff up to the end of its `cb`."""
_KPTR_RESTRICT = "kernel.kptr_restrict"
_INODE_COLUMN, _ADDRESS_COLUMN = 9, 11

_counter_offsets: weakref.WeakKeyDictionary[Guest, int] = weakref.WeakKeyDictionary()


def skip_to_id(flow: Flow, next_id: int) -> None:
    """Set the id of an idle flow's next send. Ids count on past 2**32."""
    guest = flow.guest
    if guest not in _counter_offsets:
        _counter_offsets[guest] = _counter_offset(guest)
    counter = _address_of(guest, flow.path.sender, flow.socket) + _counter_offsets[guest]
    with debugging(guest.qemu) as kernel:
        if not (found := kernel.read(counter, 4)):
            raise MissingFeature("the kernel's page tables hide it from QEMU's gdb stub")
        if found != _word(flow.ledger.next_id):
            next_found = int.from_bytes(found, "little")
            raise KernelFailure(f"the next id is {next_found}, not {flow.ledger.next_id}")
        kernel.write(counter, _word(next_id))
    flow.ledger.first_id = flow.ledger.next_id = next_id
    guest.timeline.append(f"skip to id {next_id}")


@contextlib.contextmanager
def long_unread_range(flow: Flow, length: int) -> Iterator[None]:
    """For a block, have the last send's unread notification reach back over `length` ids."""
    guest, last = flow.guest, flow.ledger.next_id - 1
    sock = _address_of(guest, flow.path.sender, flow.socket)
    with debugging(guest.qemu) as kernel:
        # The error queue's head is among the socket's pointers, and its skb points back by `sk`.
        places = {
            pointer + offset
            for (pointer,) in struct.iter_unpack("Q", kernel.read(sock, _SOCK_SIZE))
            if pointer >> 63
            and struct.pack("Q", sock) in (skb := kernel.read(pointer, _SKB_SIZE))
            and (offset := skb.find(_word(last) * 2)) >= 0
        }
        ee_info = _only(places, "the socket's unread notification")
        kernel.write(ee_info, _word(last + 1 - length))
    try:
        yield
    finally:
        guest.agent.sync()
        with debugging(guest.qemu) as kernel:
            kernel.write(ee_info, _word(last))


def _counter_offset(guest: Guest) -> int:
    """sk_zckey is the word of a socket that counts its flagged sends, and no others."""
    offsets, itself = set(range(0, _SOCK_SIZE, 4)), inet_address("127.0.0.1", 9)
    with guest.initial_namespace.socket() as sock:
        sock.queue_option(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
        sock.queue_bind(itself)
        address = _address_of(guest, guest.initial_namespace, sock)
        for count in (3, 6):
            for flags in (MSG_ZEROCOPY, MSG_ZEROCOPY, MSG_ZEROCOPY, PLAIN):
                sock.send(b".", flags, itself)
            with debugging(guest.qemu) as kernel:
                content = kernel.read(address, _SOCK_SIZE)
            offsets = {at for at in offsets if content.startswith(_word(count), at)}
    return _only(offsets, "the counter of ids in struct sock")


def _address_of(guest: Guest, namespace: Namespace, sock: Socket) -> int:
    agent, link = guest.agent, Out(32, counted=True)
    path = f"/proc/{sock.process.pid}/fd/{int(sock.fd)}"
    agent.call("readlinkat", AT_FDCWD, path, link, link.size)
    stream = sock.option(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
    ipv6 = sock.option(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_INET6
    table = f"/proc/self/net/{'tcp' if stream else 'udp'}{'6' if ipv6 else ''}"
    # At 0 the addresses are hashed. At 1 they are shown to one who is root in earnest.
    restriction = namespace.sysctl(_KPTR_RESTRICT)
    namespace.set_sysctl(_KPTR_RESTRICT, 1)
    try:
        with acting_as(guest, 0):
            rows = map(str.split, agent.read_file(table).splitlines()[1:])
    finally:
        namespace.set_sysctl(_KPTR_RESTRICT, restriction)
    own = [row for row in rows if f"socket:[{row[_INODE_COLUMN]}]".encode() == link.data]
    return _only({int(row[_ADDRESS_COLUMN], 16) for row in own} - {0}, f"the address in {table}")


def _only(places: set[int], what: str) -> int:
    if len(places) != 1:
        raise MissingFeature(f"the kernel has {len(places)} words that look like {what}")
    return places.pop()


def _word(number: int) -> bytes:
    return struct.pack("I", number % ID_SPACE)
