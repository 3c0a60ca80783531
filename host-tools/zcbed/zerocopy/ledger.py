"""The account of one socket's zerocopy ids: each must complete exactly once."""

import socket
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zcbed.errors import KernelFailure
from zcbed.guest.sockets import ControlMessage, Message
from zcbed.zerocopy import abi
from zcbed.zerocopy.memory import Buffer

EXTENDED_ERROR = struct.Struct("IBBBxII")
ERROR_CHANNELS: dict[int, tuple[int, int]] = {
    socket.AF_INET: (socket.IPPROTO_IP, abi.IP_RECVERR),
    socket.AF_INET6: (socket.IPPROTO_IPV6, abi.IPV6_RECVERR),
    socket.AF_VSOCK: (287, 1),
}
"""The level and type of the control message that carries a notification."""

_BUFFERS_COMPARED = 4


class ExtendedError(NamedTuple):
    """struct sock_extended_err."""

    errno: int
    origin: int
    type: int
    code: int
    info: int
    data: int

    @classmethod
    def of(cls, report: ControlMessage) -> "ExtendedError":
        return cls(*EXTENDED_ERROR.unpack_from(report.data))


class Completion(NamedTuple):
    """One notification: an inclusive range of ids, and the copied flag."""

    first: int
    last: int
    copied: bool

    def __repr__(self) -> str:
        return f"[{self.first}, {self.last}] {'copied' if self.copied else 'zerocopy'}"


def ids(completions: Iterable[Completion]) -> list[int]:
    """The ids in the order of their notifications, however those were merged."""
    return [id_ for first, last, _ in completions for id_ in range(first, last + 1)]


def describe_ids(numbers: Iterable[int]) -> str:
    ranges: list[list[int]] = []
    for number in sorted(numbers):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    shown = [str(first) if first == last else f"{first}-{last}" for first, last in ranges[:8]]
    return ", ".join([*shown, "..."] if len(ranges) > 8 else shown)


class Ledger:
    def __init__(self, address_family: int) -> None:
        self.first_id = 0
        self.next_id = 0
        """It counts on where the kernel's 32 bits start again."""
        self.pending: dict[int, Sequence[Buffer]] = {}
        self.written_off: set[int] = set()
        """Ids that a failure has told of. Nobody waits for them, but they may still come."""
        self.other_errors: list[ExtendedError] = []
        """Timestamps and network errors that were in the error queue."""
        self.channel = ERROR_CHANNELS[address_family]

    def issue(self, buffers: Sequence[Buffer] = ()) -> int:
        """Record a send that used an id."""
        self.pending[self.next_id] = buffers
        self.next_id += 1
        return self.next_id - 1

    def owed(self) -> list[int]:
        return [id_ for id_ in self.pending if id_ not in self.written_off]

    def read(self, message: Message) -> Completion | None:
        """Judge a message from the error queue."""
        reports = [control for control in message.control if control[:2] in ERROR_CHANNELS.values()]
        if len(reports) != 1 or len(reports[0].data) < EXTENDED_ERROR.size:
            raise KernelFailure(f"an error queue entry has no single extended error: {message}")
        entry = ExtendedError.of(reports[0])
        if entry.origin not in (0, abi.SO_EE_ORIGIN_ZEROCOPY):
            self.other_errors.append(entry)
            return None
        if message.data or message.flags != socket.MSG_ERRQUEUE:
            what = f"{len(message.data)} bytes of data, msg_flags {message.flags:#x}"
            raise self._breach(entry.info, entry.data, f"malformed notification: {what}")
        return self.complete(reports[0])

    def complete(self, report: ControlMessage) -> Completion:
        error, origin, _, code, first, last = ExtendedError.of(report)
        for wrong, what in (
            (report[:2] != self.channel, f"cmsg level and type {report[:2]}"),
            (origin != abi.SO_EE_ORIGIN_ZEROCOPY, f"ee_origin {origin}"),
            (error, f"ee_errno {error}"),
            (code & ~abi.SO_EE_CODE_ZEROCOPY_COPIED, f"ee_code {code}"),
        ):
            if wrong:
                raise self._breach(first, last, f"malformed notification: {what}")
        return self.complete_range(first, last, bool(code))

    def complete_range(self, first: int, last: int, copied: bool) -> Completion:
        first, last = self._unwrapped(first), self._unwrapped(last)
        if first > last:
            raise self._breach(last, first, f"malformed notification: the range [{first}, {last}]")
        if last >= self.next_id:
            what = f"a notification for [{first}, {last}], but only {self.next_id} ids were used"
            raise self._breach(first, last, what)
        covered = range(first, last + 1)
        if doubled := [id_ for id_ in covered if id_ not in self.pending]:
            raise self._breach(first, last, f"ids completed twice: {describe_ids(doubled)}")
        freed = [buffer for id_ in covered for buffer in self.pending.pop(id_)]
        freed = [buffer for buffer in freed if not self._in_use(buffer)]
        for buffer in freed[:_BUFFERS_COMPARED]:
            buffer.check_untouched()
        for buffer in freed:
            buffer.poison()
        return Completion(first, last, copied)

    def _unwrapped(self, id_: int) -> int:
        return self.first_id + (id_ - self.first_id) % abi.ID_SPACE

    def _breach(self, first: int, last: int, what: str) -> KernelFailure:
        first, last = self._unwrapped(first), self._unwrapped(last)
        self.written_off.update(id_ for id_ in self.pending if first <= id_ <= last)
        return KernelFailure(what)

    def _in_use(self, buffer: Buffer) -> bool:
        return any(buffer.overlaps(other) for sent in self.pending.values() for other in sent)
