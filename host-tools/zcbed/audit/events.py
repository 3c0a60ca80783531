"""The watcher's log, as an account of one run. Each kind of event is a method of Observation."""

import collections
import errno
import json
import socket
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zcbed.audit.sites import Site
from zcbed.errors import KernelFailure
from zcbed.guest.process import errno_name
from zcbed.guest.sockets import ControlMessage
from zcbed.zerocopy.ledger import Ledger

_PROTOCOLS = {int(socket.IPPROTO_TCP): "TCP", int(socket.IPPROTO_UDP): "UDP"}
_EVENTS_KEPT = 100
_RESTARTED = 512
"""From this errno up, the program sees no failure."""


class Change(NamedTuple):
    offset: int
    old: bytes
    new: bytes


@dataclass(eq=False)
class Send:
    number: int
    call: str
    site: int
    socket: int
    """Its inode, or 0 for a fixed file of io_uring."""
    protocol: str
    size: int
    trace: int
    """The kprobe trace of a send like it, or 0."""
    batch: int
    """The same for the sends of one system call."""
    result: int | None = None
    port: int = 0
    stream_end: int = -1
    id: int | None = None
    user_data: int | None = None
    linked: bool = False
    completed: bool = False
    read: bool = False
    copied: bool | None = None
    change: Change | None = None

    def __str__(self) -> str:
        name = f"id {self.id}" if self.id is not None else ""
        name = f"user_data {self.user_data:#x}" if self.user_data is not None else name
        what = f"{self.protocol} {self.call} of {self.taken or self.size} bytes".strip()
        return f"send {self.number} ({', '.join(filter(None, (what, name)))})"

    @property
    def taken(self) -> int:
        return max(self.result or 0, 0)

    @property
    def error(self) -> str | None:
        number = -(self.result or 0)
        return errno_name(number) if 0 < number < _RESTARTED else None

    @property
    def with_error(self) -> str:
        return f"{self}, which failed with {self.error}" if self.error else str(self)

    @property
    def refused(self) -> bool:
        return self.result in (-errno.ENOBUFS, -errno.ENOMEM)

    @property
    def unread(self) -> bool:
        """A request in a chain that broke may rightly have no CQE."""
        return not self.read and bool(self.taken or (self.result is None and not self.linked))


class Copy(NamedTuple):
    """An ordinary send. If it is `flagged`, the program meant it to be more."""

    call: str
    site: int
    socket: int
    size: int
    flagged: bool


class Wait(NamedTuple):
    """What one thread was doing when the program was given up."""

    call: int
    site: int
    blocked: bool
    """Without a timeout."""
    loops: bool
    for_completion: bool


class Endless(NamedTuple):
    certain: bool
    quiet_ms: int
    unsent: int
    """The bytes that TCP still had."""


@dataclass
class Account:
    """Of one socket."""

    ledger: Ledger
    by_id: list[Send] = field(default_factory=list)
    breach: str | None = None
    garbled: bool = False
    unsent: int | None = None
    """What it still had to send, if the kernel owed it completions at the very end."""


class Observation:
    def __init__(self) -> None:
        self.sends: dict[int, Send] = {}
        self.departures: list[Send | Copy] = []
        """In the order in which they go on the wire."""
        self.sites: dict[int, Site] = {}
        self.accounts: dict[int, Account] = {}
        self.notifications = 0
        self.overlapped = self.reordered = False
        """Whether one socket had two ids pending, and whether the later came first."""
        self.status: int | None = None
        self.crash: int | None = None
        self.endless: Endless | None = None
        self.vain_site: int | None = None
        """Where it waited for a completion that was not owed, if it got no further."""
        self.waits: list[Wait] = []
        self.blind_spots: dict[str, None] = {}
        self.output = b""
        self.longest_quiet_ms = self.longest_stall_ms = 0
        self.timeline: collections.deque[str] = collections.deque(maxlen=_EVENTS_KEPT)
        self._unfinished = b""
        self._overtaken: list[Send] | None = None

    @property
    def tried_zerocopy(self) -> bool:
        flagged = any(isinstance(each, Copy) and each.flagged for each in self.departures)
        sent = any(send.taken or send.unread for send in self.sends.values())
        return sent or flagged or bool(self.blind_spots)

    def feed(self, log: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + log).split(b"\n")
        for fields in map(json.loads, lines):
            getattr(self, f"_on_{fields.pop('event')}")(**fields)

    def _on_site(self, number: int, stack: str, maps: str, **registers: int) -> None:
        self.sites[number] = Site(bytes.fromhex(stack), bytes.fromhex(maps), **registers)

    def _on_send(
        self, number: int, call: str, socket: int, family: int, protocol: int, **rest: Any
    ) -> None:
        name = _PROTOCOLS.get(protocol, "")
        send = self.sends[number] = Send(number, call, socket=socket, protocol=name, **rest)
        (self._overtaken if self._overtaken == [] else self.departures).append(send)
        if call.islower() and socket not in self.accounts:
            self.accounts[socket] = Account(Ledger(family))

    def _on_request(self, send: int, user_data: int, linked: int) -> None:
        self.sends[send].user_data, self.sends[send].linked = user_data, bool(linked)

    def _on_result(self, send: int, result: int, port: int, stream_end: int) -> None:
        sent = self.sends[send]
        sent.result, sent.port, sent.stream_end = result, port, stream_end
        if sent.taken and sent.user_data is None:
            account = self.accounts[sent.socket]
            sent.id = account.ledger.issue()
            account.by_id.append(sent)
            self.overlapped |= len(account.ledger.pending) > 1
        self.vain_site = None
        self.timeline.append(sent.with_error)

    def _on_copy(self, call: str, site: int, socket: int, size: int, flagged: int) -> None:
        self.departures.append(Copy(call, site, socket, size, bool(flagged)))

    def _on_late(self, held: bool) -> None:
        """The next send is held, and all others pass it; or that is over."""
        self.departures += self._overtaken or ()
        self._overtaken = [] if held else None

    def _on_release(self) -> None:
        if not self.timeline or self.timeline[-1] != "release":
            self.timeline.append("release")

    def _on_notification(self, socket: int, level: int, type: int, data: str, read: int) -> None:
        account = self.accounts.get(socket)
        if not account or account.breach:
            return
        try:
            completion = account.ledger.complete(ControlMessage(level, type, bytes.fromhex(data)))
        except KernelFailure as breach:
            account.breach = str(breach)
            return
        for send in account.by_id[completion.first : completion.last + 1]:
            send.completed, send.read, send.copied = True, bool(read), completion.copied
        self.notifications += read
        self.reordered |= next(iter(account.ledger.pending), completion.first) < completion.first
        self.timeline.append(f"{'read' if read else 'left unread:'} completion {completion}")

    def _on_garbled(self, socket: int, harmless: int) -> None:
        if account := self.accounts.get(socket):
            account.garbled |= not harmless
            for id_ in list(account.ledger.pending) if harmless else ():
                account.ledger.complete_range(id_, id_, False)
                account.by_id[id_].completed = account.by_id[id_].read = True
            self.notifications += 1
            self.timeline.append("read a notification, with no room for its ids")

    def _on_owed(self, socket: int, unsent: int) -> None:
        self.accounts[socket].unsent = unsent

    def _on_posted(self, send: int, copied: bool | None) -> None:
        self.sends[send].completed, self.sends[send].copied = True, copied
        self.notifications += 1
        self.timeline.append(f"the notification of send {send} is in the CQ")

    def _on_reaped(self, send: int) -> None:
        self.sends[send].read = True

    def _on_change(self, send: int, offset: int, old: str, new: str) -> None:
        self.sends[send].change = Change(offset, bytes.fromhex(old), bytes.fromhex(new))
        self.timeline.append(f"the buffer of send {send} has changed")

    def _on_exit(self, status: int) -> None:
        self.status = status

    def _on_crash(self, signal: int) -> None:
        self.crash = signal

    def _on_endless(self, certain: int, quiet_ms: int, unsent: int) -> None:
        self.endless = Endless(bool(certain), quiet_ms, unsent)

    def _on_wait(self, call: int, site: int, blocked: int, loops: int, for_completion: int) -> None:
        self.waits.append(Wait(call, site, bool(blocked), bool(loops), bool(for_completion)))

    def _on_blind(self, what: str) -> None:
        self.blind_spots[what] = None

    def _on_vain(self, site: int) -> None:
        self.vain_site = site

    def _on_times(self, ended_quietly: int, longest_quiet_ms: int, longest_stall_ms: int) -> None:
        self.vain_site = self.vain_site if ended_quietly else None
        self.longest_quiet_ms, self.longest_stall_ms = longest_quiet_ms, longest_stall_ms

    def _on_output(self, text: str) -> None:
        self.output = bytes.fromhex(text)
