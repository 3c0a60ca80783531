"""From the account of one run to its findings."""

import signal
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from zcbed.audit.conditions import Condition
from zcbed.audit.copies import counted
from zcbed.audit.events import Account, Copy, Observation, Send, Wait
from zcbed.audit.sites import Symbols
from zcbed.audit.stage import as_text
from zcbed.audit.witness import bytes_on_wire
from zcbed.guest.syscalls import call_numbers
from zcbed.kernel.arch import Architecture
from zcbed.net.wire import Frame
from zcbed.report.finding import Finding, Kind
from zcbed.report.text import printable
from zcbed.zerocopy.ledger import describe_ids

KERNELS_FAULT = "the kernel's fault, not the program's"
_PLACES_REPORTED = 50
_PASSING = ("EAGAIN", "ENOBUFS", "EINTR", "ECANCELED")
_Sent = TypeVar("_Sent", Send, Copy)


@dataclass
class Take:
    """One run of the program."""

    condition: Condition
    limit_ms: int
    quiet_limit_ms: int
    """For how long it may neither send nor read a completion."""
    seen: Observation = field(default_factory=Observation)
    frames: Sequence[Frame] | None = None
    """None if the path has no wire that can be read."""
    peer_output: bytes = b""

    @property
    def ended(self) -> bool:
        return self.seen.status is not None and not self.seen.endless

    @property
    def waited_in_vain(self) -> bool:
        """Until its own timeout or alarm made it fail."""
        return self.ended and bool(self.failure) and self.seen.vain_site is not None

    @property
    def gave_up(self) -> bool:
        """To stop with an error is one correct answer to a refusal."""
        seen = self.seen
        refused = self.condition.refuses and any(send.refused for send in seen.sends.values())
        deliberate = seen.crash == signal.SIGABRT or (not seen.crash and (seen.status or 0) > 0)
        return refused and self.ended and deliberate and not self.waited_in_vain

    @property
    def broken_send(self) -> Send | None:
        """One that failed for a reason that no condition gave, such as a peer that has gone."""
        failed = (s for s in self.seen.sends.values() if s.error and not s.refused)
        return next((send for send in failed if send.error not in _PASSING), None)

    @property
    def failure(self) -> str | None:
        status, crash = self.seen.status or 0, self.seen.crash
        if number := crash or -min(status, 0):
            who = "the program" if status == -number else "a child of the program"
            return f"{who} was killed by signal {number} ({signal.strsignal(number)})"
        return f"the program exited with status {status}" if status else None

    @property
    def outputs(self) -> list[str]:
        named = {"its": self.seen.output, "the peer's": self.peer_output}
        return [
            f"{whose} output:\n{as_text(text)}" for whose, text in named.items() if text.strip()
        ]


class Judge:
    def __init__(self, take: Take, usual: Take, symbols: Symbols, arch: Architecture) -> None:
        """`usual` is the run in which nothing was imposed, and may be `take` itself."""
        self._take, self._usual, self._seen = take, usual, take.seen
        self._symbols, self._arch = symbols, arch
        self._doubtful: set[Send] = set()
        """Sends of which a fault of the kernel leaves us unsure."""

    def findings(self) -> list[Finding]:
        found = [*self._breaches()]
        provoked = bool(found)
        found += [*self._ignored_flags(), *self._changes()]
        if self._seen.blind_spots:
            # Whatever else the program did may have been right for a reason that we missed.
            found = [f for f in found if f.kind != "program" or "SO_ZEROCOPY" in f.message]
            problems = (f"the audit cannot follow {what}" for what in self._seen.blind_spots)
            return [*found, *(Finding(kind="error", message=text) for text in problems)]
        return [*found, *self._unread(), *(() if provoked else self._ending())]

    def _breaches(self) -> Iterator[Finding]:
        sends = self._seen.sends.values()
        for inode, account in self._seen.accounts.items():
            own = [send for send in sends if send.socket == inode and send.user_data is None]
            if account.breach:
                odd = next((send for send in own if _may_have_used_id(send)), None)
                self._doubtful.update(own[own.index(odd) :] if odd else own)
                how = f"failed with {odd.error}" if odd and odd.error else "was empty"
                cause = [f"{odd} {how}, and must use no id"] if odd else []
                message = f"{KERNELS_FAULT}: {account.breach}"
                yield self._finding(message, (odd or own[-1]).site, cause, "ledger")
            elif lost := _lost(account):
                self._doubtful.update(lost)
                ids = describe_ids(send.id or 0 for send in lost)
                message = f"{KERNELS_FAULT}: no notification for ids {ids}"
                cause = [f"the socket has nothing left to send; the first is {lost[0]}"]
                yield self._finding(message, lost[0].site, cause, "ledger")

    def _ignored_flags(self) -> Iterator[Finding]:
        copies = (each for each in self._seen.departures if isinstance(each, Copy))
        for first, *others in self._by_place(copy for copy in copies if copy.flagged):
            what = f"a {first.call} of {first.size} bytes has MSG_ZEROCOPY"
            evidence = ["the kernel ignores the flag: it copies, and sends no notification"]
            message = f"{what}, but its socket lacks SO_ZEROCOPY"
            yield self._finding(message, first.site, [*evidence, *_likewise(others)])

    def _changes(self) -> Iterator[Finding]:
        changed = (
            send
            for send in self._judged()
            if send.change and (send.result is None or send.change.offset < send.taken)
        )
        for first, *others in self._by_place(changed):
            message = f"the buffer of {first} changed before the program had read its completion"
            yield self._finding(message, first.site, [*self._bytes_of(first), *_likewise(others)])

    def _bytes_of(self, send: Send) -> list[str]:
        assert send.change
        offset, old, new = send.change
        wire = "not shown, since this path has no wire that can be read"
        if self._take.frames is not None:
            span = range(offset, offset + len(old))
            found = bytes_on_wire(self._take.frames, self._seen, send, span)
            wire = _quoted(found) if found else "not found among the frames"
            if found:
                wire += ", as sent: this time they had left or been copied" * old.startswith(found)
        return [
            f"from byte {offset}",
            f"given to the send:  {_quoted(old)}",
            f"changed to:         {_quoted(new)}",
            f"reached the wire:   {wire}",
        ]

    def _unread(self) -> Iterator[Finding]:
        take = self._take
        killed = self._seen.crash or (self._seen.status or 0) < 0
        if not take.ended or killed or take.gave_up or (take.failure and take.broken_send):
            return
        for first, *others in self._by_place(send for send in self._judged() if send.unread):
            message = f"the program ended, and had never read the completion of {first}"
            yield self._finding(message, first.site, [*self._state_of(first), *_likewise(others)])

    def _state_of(self, send: Send) -> list[str]:
        account = self._seen.accounts.get(send.socket)
        if send.user_data is not None:
            return [f"its notification was {'in' if send.completed else 'not yet in'} the CQ"]
        if account and account.garbled:
            return ["the program read notifications with no room for their ids in msg_control"]
        if account and account.unsent and not send.completed:
            return [f"{account.unsent} bytes never left the socket; is it corked?"]
        return []

    def _ending(self) -> Iterator[Finding]:
        take, usual = self._take, self._usual
        if self._seen.endless:
            yield self._endless()
        if take.waited_in_vain:
            message = "the program waits until it gives up, and nothing else can end that wait"
            evidence = [*self._why_nothing_comes(()), str(take.failure), *take.outputs]
            yield self._finding(message, self._seen.vain_site or 0, evidence)
        elif take.failure and (not take.gave_up or take.failure == usual.failure):
            # What goes wrong with nothing imposed need have nothing to do with zerocopy.
            provoked = usual.ended and not usual.failure and not take.broken_send
            last = take.broken_send or next(reversed(self._seen.sends.values()), None)
            place = self._place(last.site) if last else None
            after = [f"after {last.with_error}{f', at {place}' if place else ''}"] if last else []
            evidence = [*after, *take.outputs]
            yield self._finding(take.failure, 0, evidence, "program" if provoked else "error")

    def _endless(self) -> Finding:
        take, endless, waits = self._take, self._seen.endless, self._seen.waits
        assert endless
        unread = [send for send in self._judged() if send.unread]
        wait = max(waits, key=lambda w: (w.for_completion, w.blocked), default=None)
        awaits = bool(wait and wait.for_completion)
        if endless.certain:
            hopeless = awaits or bool(unread) or self._usual.ended
        elif self._usual.ended:
            hopeless = endless.quiet_ms > take.quiet_limit_ms and not endless.unsent
        else:
            idle = 2 * endless.quiet_ms > take.limit_ms and all(w.blocked or w.loops for w in waits)
            hopeless = awaits and idle and not endless.unsent
        site = wait.site if wait else 0
        if not hopeless:
            message = f"the program did not end in {take.limit_ms / 1000:g} s; see --timeout"
            if endless.certain:
                message = f"the program never ends: it waits {self._doing(wait)}"
            stalled = [f"the peer has not taken {endless.unsent} bytes"] * bool(endless.unsent)
            stalled += [
                f"it has yet to read the completions of {counted(len(unread), 'send')}"
            ] * bool(unread)
            return self._finding(message, site, [*stalled, *take.outputs], "error")
        message = f"the program waits {self._doing(wait)}, and nothing can end that wait"
        evidence = list(self._why_nothing_comes(unread))
        if self._doing(wait).startswith(("in recv", "in read")) and endless.certain:
            evidence.append("a completion does not end that call, and the sink sends nothing")
        return self._finding(message, site, [*evidence, *take.outputs])

    def _doing(self, wait: Wait | None) -> str:
        names = {number: name for name, number in call_numbers(self._arch).items()}
        if wait is None or wait.loops or wait.call < 0:
            return "in a loop"
        return f"in {names.get(wait.call, 'a system call')}"

    def _why_nothing_comes(self, unread: Sequence[Send]) -> Iterator[str]:
        seen, sends = self._seen, list(self._seen.sends.values())
        for send in unread[:1]:
            there = "has come, and is unread" if send.completed else "has not come"
            yield f"the completion of {send} {there}"
            yield from self._state_of(send) if send.user_data is None else ()
        if sends and not unread:
            done = counted(sum(send.read for send in sends), "send")
            notifications = counted(seen.notifications, "notification")
            yield f"it has read all that it is owed: {done}, in {notifications}"
            yield f"the last was {sends[-1]}"
        for send in [send for send in sends if send.error and send.user_data is None][:1]:
            yield f"{send} failed with {send.error}, and so has no completion"
        if not sends:
            yield "no send was zerocopy, so no completion is owed"

    def _judged(self) -> Iterator[Send]:
        return (send for send in self._seen.sends.values() if send not in self._doubtful)

    def _by_place(self, sends: Iterable[_Sent]) -> list[list[_Sent]]:
        by_site: dict[int, list[_Sent]] = {}
        for send in sends:
            by_site.setdefault(send.site, []).append(send)
        by_place: dict[str | None, list[_Sent]] = {}
        for site, group in by_site.items():
            by_place.setdefault(self._place(site), []).extend(group)
        return list(by_place.values())[:_PLACES_REPORTED]

    def _place(self, site: int) -> str | None:
        place = self._symbols.describe(self._seen.sites.get(site))
        return place and printable(place)

    def _finding(
        self, message: str, site: int, evidence: Sequence[str], kind: Kind = "program"
    ) -> Finding:
        if kind != "error":
            message += f"\nunder the condition '{self._take.condition.name}'"
        text = "\n".join(evidence) or None
        return Finding(kind=kind, message=message, place=self._place(site), evidence=text)


def _may_have_used_id(send: Send) -> bool:
    return send.result == 0 or (send.error is not None and send.error not in _PASSING)


def _lost(account: Account) -> list[Send]:
    return [account.by_id[id_] for id_ in account.ledger.owed()] if account.unsent == 0 else []


def _likewise(others: Sequence[object]) -> list[str]:
    return [f"the same goes for {counted(len(others), 'more send')} from there"] if others else []


def _quoted(data: bytes) -> str:
    return repr(data)[1:]
