"""SCM_ZC_NOTIFICATION, from the series `zc-notification`: completions that sendmsg returns."""

import mmap
import socket
import struct
from collections.abc import Sequence
from typing import Literal

from zcbed.errors import KernelFailure
from zcbed.guest.arguments import Argument
from zcbed.guest.guest import Guest
from zcbed.guest.process import Call
from zcbed.guest.sockets import ControlMessage, inet_address, message_header, pack_control
from zcbed.interfaces.caller import Caller
from zcbed.proposals import lacking
from zcbed.zerocopy.abi import MSG_ZEROCOPY, SO_ZEROCOPY
from zcbed.zerocopy.ledger import Completion
from zcbed.zerocopy.memory import Buffer
from zcbed.zerocopy.sender import Sender
from zcbed.zerocopy.trial import Trial

Variant = Literal["inline", "address"]
TYPES: dict[Variant, int] = {"inline": 0x7A00, "address": 0x7A01}
"""SCM_ZC_NOTIFICATION holds the array, and SCM_ZC_NOTIFICATION_USR says where it is."""

_COUNT, _ELEMENT, _ADDRESS = struct.Struct("I"), struct.Struct("IIB3s"), struct.Struct("QQ")
_UNWRITTEN = b"\xee"


def _info_size(capacity: int) -> int:
    """The size of a struct zc_info."""
    return _COUNT.size + capacity * _ELEMENT.size


def require_zc_notification(guest: Guest) -> None:
    control = ControlMessage(socket.SOL_SOCKET, TYPES["inline"], bytes(_info_size(1)))
    with guest.initial_namespace.socket() as sock:
        sock.queue_option(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
        sock.queue_bind(address := inet_address("127.0.0.1", 9))
        call = guest.agent.submit("sendmsg", sock.fd, message_header([], address, [control]), 0)
    if call.outcome() == "EINVAL":
        raise lacking(guest, "SCM_ZC_NOTIFICATION", "SOCK_ZC_NOTIFICATION", "zc-notification")
    call.result()


class Mailbox:
    """A struct zc_info, and the control buffer that offers it to one socket's sends.

    The count and the first element end a page, so that a test can take the others away.
    """

    def __init__(
        self,
        trial: Trial,
        sender: Sender,
        variant: Variant,
        capacity: int = 16,
        *,
        before: Sequence[ControlMessage] = (),
        after: Sequence[ControlMessage] = (),
        compat: bool = False,
    ) -> None:
        """`before` and `after` are other control messages. With `compat`, the caller is 32-bit."""
        self._sender, self._capacity, self._page = sender, capacity, trial.guest.page_size
        self._caller = Caller(trial, compat)
        word, self._memory = self._caller.word, self._caller.memory
        self._pages = self._memory.map(3 * self._page)
        self._pages.write(_UNWRITTEN * len(self._pages))
        self._start, size = 2 * self._page - _info_size(1), _info_size(capacity)
        self.address = self._pages.address + self._start
        empty = _COUNT.pack(0).ljust(size, _UNWRITTEN)
        self._pages.write(empty, self._start)

        data = empty if variant == "inline" else _ADDRESS.pack(self.address, size)
        ours = ControlMessage(socket.SOL_SOCKET, TYPES[variant], data)
        control = pack_control([*before, ours, *after], word)
        lead = len(pack_control(before, word)) + struct.calcsize(f"{word}ii")
        start = self._start - lead if variant == "inline" else 0
        self.control = self._pages[start:][: len(control)]
        self.control.write(control)

    def submit(self, payload: Buffer, flags: int = MSG_ZEROCOPY) -> Call:
        """Queue a sendmsg that offers the array. The ledger knows nothing of it yet."""
        return self._submit("sendmsg", [payload], flags | socket.MSG_DONTWAIT)

    def arguments(self, payload: Buffer, flags: int = MSG_ZEROCOPY) -> tuple[Argument, ...]:
        """Those of the same sendmsg by a 64-bit caller, for a race or a fault injection."""
        headers = self._caller.headers([payload], self.control)
        return self._sender.socket.fd, headers.address, flags | socket.MSG_DONTWAIT

    def offer(self, size: int, flags: int = MSG_ZEROCOPY) -> None:
        """Send so many bytes, and leave what that returns in the array."""
        payload = self._memory.buffer(size)
        if self._sender.record(self.submit(payload, flags), [payload], flags) != size:
            raise KernelFailure(f"a send of {size} bytes was cut short")

    def send(self, size: int, flags: int = MSG_ZEROCOPY) -> list[Completion]:
        self.offer(size, flags)
        return self.take()

    def send_batch(self, sizes: Sequence[int]) -> list[Completion]:
        """One sendmmsg, all of whose messages offer this array."""
        payloads = [self._memory.buffer(size) for size in sizes]
        call = self._submit("sendmmsg", payloads, len(sizes), MSG_ZEROCOPY | socket.MSG_DONTWAIT)
        self._sender.record_batch(payloads, sizes[: call.result()])
        return self.take()

    def take(self) -> list[Completion]:
        """Have the ledger judge what is in the array, and empty it."""
        found = self._pages.mapping.process.peek(self._pages.address, len(self._pages))
        start, end = self._start, self._start + _info_size(self._capacity)
        written = self._pages.data
        if (found[:start], found[end:]) != (written[:start], written[end:]):
            raise KernelFailure("sendmsg wrote outside the array")
        (count,) = _COUNT.unpack_from(found, start)
        if count > self._capacity:
            raise KernelFailure(f"an array of {self._capacity} has a count of {count}")
        completions = []
        elements = found[start + _COUNT.size : start + _info_size(count)]
        for first, last, zerocopy, reserved in _ELEMENT.iter_unpack(elements):
            if zerocopy > 1 or any(reserved):
                raise KernelFailure(f"malformed element: flag {zerocopy}, padding {reserved!r}")
            completions.append(self._sender.ledger.complete_range(first, last, not zerocopy))
            self._sender.guest.timeline.append(f"sendmsg returned {completions[-1]}")
        if count:
            self.set_count(0)
        return completions

    def set_count(self, count: int) -> None:
        self._pages.write(_COUNT.pack(count), self._start)

    def protect(self, part: Literal["count", "rest"], protection: int) -> None:
        """Set the access to the page with the count, or to that with the later elements."""
        page = self._pages.address + self._page * (1 if part == "count" else 2)
        self._pages.mapping.process.call("mprotect", page, self._page, protection)

    def evict_rest(self) -> None:
        """Make the page with the later elements one that a write has to fault in."""
        rest = self._pages[2 * self._page :]
        rest.write(bytes(self._page))
        rest.mapping.process.call("madvise", rest.address, self._page, mmap.MADV_DONTNEED)

    def _submit(self, name: str, payloads: Sequence[Buffer], *arguments: int) -> Call:
        headers = self._caller.headers(payloads, self.control)
        return self._caller.submit(name, self._sender.socket, headers, *arguments)
