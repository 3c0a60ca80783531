"""A sender's error queue, its memory, and what its peer gets."""

import functools
import itertools
import socket
from collections.abc import Callable
from typing import Any

from zcbed.export import literals, structures
from zcbed.export.script import Claim
from zcbed.export.tape import TAPE, WIRE, leave_out, quietly, refuse, translates
from zcbed.export.values import Data, Listing, Outcome
from zcbed.guest.guest import Guest
from zcbed.guest.process import Process
from zcbed.guest.sockets import MemoryInfo, Socket
from zcbed.interfaces.vsock import VsockFlow
from zcbed.zerocopy import memlock
from zcbed.zerocopy.flow import Flow
from zcbed.zerocopy.ledger import Completion, ids
from zcbed.zerocopy.scripted import ScriptedFlow
from zcbed.zerocopy.sender import Sender
from zcbed.zerocopy.trial import Trial

_MEMINFO = "RMEM_ALLOC RCVBUF WMEM_ALLOC SNDBUF FWD_ALLOC WMEM_QUEUED OPTMEM BACKLOG DROPS"
_notifications: dict[Sender, list[Completion]] = {}


def _of_id(sender: Sender, id_: object, field: str, operator: str, right: object) -> Claim:
    return TAPE.claim(f"completion({TAPE.fd(sender.socket.fd)}, {id_}).{field}", operator, right)


def _keep_promises_of(sender: Sender) -> None:
    def times(operator: str, count: int) -> Callable[[str], Claim]:
        return lambda id_: _of_id(sender, id_, "times", operator, count)

    def well_formed(field: str) -> Claim:
        first = min(sender.ledger.pending, default=0)
        return _of_id(sender, first, f"ee.{field}", "<=", 1 if field == "ee_code" else 0)

    TAPE.keeping(
        (r"^no notification for ids (\d+)", times("==", 1), False),
        (r"^ids completed twice: (\d+)", times("<=", 1), True),
        (r"^a notification for \[\d+, (\d+)\], but only", times("==", 0), True),
        (r"^ids completed (?:during|while) [^:]+: (\d+)", times("==", 0), False),
        (r"^malformed notification: (ee_errno|ee_code)", well_formed, True),
    )


def _flags(completions: list[Completion]) -> list[bool]:
    return [each.copied for each in completions for _ in range(each.first, each.last + 1)]


def _difference(
    claim: Callable[..., Claim], log: list[Completion], got: Any, wanted: Any
) -> Claim | None:
    """`got` may be the last few of the notifications, their ids, or the flag of each id."""
    tails = [log[start:] for start in range(len(log), -1, -1)]
    if not (isinstance(got, list) and isinstance(wanted, list)):
        return None
    kinds = {type(item) for item in (*got, *wanted)}
    if kinds == {bool}:
        tail = next((tail for tail in tails if _flags(tail) == got), None)
        if tail is None or len(got) != len(wanted):
            return None
        return _wrong_flag(claim, ids(tail), got, wanted)
    if kinds == {Completion} and got in tails:
        have, want = ids(got), ids(wanted)
    elif kinds == {int} and any(got in (ids(tail), sorted(ids(tail))) for tail in tails):
        have, want = got, wanted
    else:
        return None
    for id_ in (*want, *have):
        if lacking := want.count(id_) - have.count(id_):
            return claim(id_, "times", "==", ids(log).count(id_) + lacking)
    for id_, other in zip(want, have, strict=True):
        if id_ != other:
            # Ids that rise may share a notification.
            return claim(id_, "nth", "<=" if id_ < other else "<", claim(other, "nth", "", "").left)
    for mine, theirs in zip(wanted, got, strict=False):
        if mine.last != theirs.last:
            return claim(mine.first, "ee.ee_data", "==", mine.last)
    return _wrong_flag(claim, have, _flags(got), _flags(wanted))


def _wrong_flag(
    claim: Callable[..., Claim], numbers: list[int], got: list[bool], wanted: list[bool]
) -> Claim:
    id_, copied = next((n, w) for n, g, w in zip(numbers, got, wanted, strict=True) if g != w)
    return claim(id_, "ee.ee_code", "==", "SO_EE_CODE_ZEROCOPY_COPIED" if copied else 0)


@translates(Sender, "read_completions", "completions")
def _completions(read: "functools.partial[list[Completion]]", sender: Sender, *given: Any) -> Any:
    _keep_promises_of(sender)
    owed = sender.ledger.owed() if read.func.__name__ == "completions" else []
    found = quietly(read)
    log = _notifications[sender] = [*_notifications.get(sender, []), *found]
    awaited = [id_ for id_ in ids(found) if id_ in owed and (id_ in given or not given)]
    if awaited:
        TAPE.wait(_of_id(sender, awaited[-1], "times", ">", 0))
    fd, position = TAPE.fd(sender.socket.fd), TAPE.position
    if found and not awaited:
        TAPE.add(f"completion({fd}, {found[-1].last})")

    def claim(id_: int, field: str, operator: str, right: object) -> Claim:
        return Claim(f"completion({fd}, {id_}).{field}", operator, str(right), position)

    return Listing(found, functools.partial(_difference, claim, log))


@translates(Sender, "stray_ids")
def _stray_ids(stray: Callable[[], list[int]], sender: Sender) -> list[int]:
    """Whether there is one is the check, so it cannot be waited for."""
    TAPE.settle()
    unused = _of_id(sender, sender.ledger.next_id, "times", "==", 0)
    if found := quietly(stray):
        TAPE.add(f"completion({TAPE.fd(sender.socket.fd)}, {found[-1]})")
    return Listing(found, lambda got, wanted: unused if (got, wanted) == (found, []) else None)


@translates(Sender, "try_send")
def _try_send(send: Callable[[], str], *_: object, **__: object) -> str:
    return Outcome(send(), TAPE.last_result)


@translates(Flow, "received", "received_so_far")
def _received(receive: "functools.partial[bytes]", flow: Flow, size: int | None = None) -> bytes:
    fd, start = TAPE.fd(flow.receiver.fd), flow._reported
    end = sum(map(len, flow.sent)) if size is None else start + size
    if receive.func.__name__ == "received" and end > start:
        data = Data(TAPE.waiting(receive, TAPE.claim(f"byte_received({fd}, {end - 1})", "!=", -1)))
    else:
        data = Data(quietly(receive))
        TAPE.settle()
    position = TAPE.position

    def difference(got: bytes, wanted: Any) -> Claim:
        pairs = enumerate(itertools.zip_longest(got, wanted, fillvalue=-1))
        offset, byte = next((at, wish) for at, (have, wish) in pairs if have != wish)
        return Claim(f"byte_received({fd}, {start + offset})", "==", str(byte), position)

    data.explain = difference
    return data


@translates(VsockFlow, "received")
def _read_vsock(receive: Callable[[], bytes], flow: VsockFlow, *_: object) -> bytes:
    if data := quietly(receive):
        read = f"recv({TAPE.fd(flow.receiver.fd)}, scratch, left, 0)"
        TAPE.add(f"for (int left = {len(data)}; left > 0;) left -= must({read})")
    return data


@translates(Socket, "queue_memory")
def _memory(queue: Callable[[], Callable[[], MemoryInfo]], sock: Socket) -> Any:
    fields = zip(_MEMINFO.split(), quietly(lambda: queue()()), strict=True)
    fd = TAPE.fd(sock.fd)
    looks = [TAPE.look(name, f"meminfo({fd}, SK_MEMINFO_{name})", value) for name, value in fields]
    return lambda: MemoryInfo(*looks)


@translates(Socket, "option")
def _option(read: Callable[[], int], sock: Socket, level: int, name: int) -> int:
    names = literals.named(level, literals.LEVELS), structures.option_name(level, name)
    code = f"option({TAPE.fd(sock.fd)}, {', '.join(names)})"
    if (level, name) != (socket.SOL_SOCKET, socket.SO_ERROR):
        return TAPE.look("value", code, quietly(read))
    TAPE.add(code)  # This one is cleared by the look.
    return quietly(read)


@translates(Socket, "poll")
def _poll(poll: Callable[[], int], sock: Socket, events: int = 0, seconds: float = 0) -> int:
    code = f"revents({TAPE.fd(sock.fd)}, {literals.flags(events, literals.POLL_EVENTS)})"
    if (ready := quietly(poll)) and seconds:
        TAPE.wait(TAPE.claim(code, "!=", 0))
    return TAPE.look("events", code, ready)


@translates(Trial, "__init__")
def _trial(make: Callable[[], None], trial: Trial, *_: object) -> None:
    quietly(make)
    TAPE.add("become_a_new_user()", needed_by=r"locked_(memory|pages)")
    TAPE.add("limit_locked_memory(128 << 20)", needed_by=r"locked_(memory|pages)")
    if trial._path:
        trial._sockets_before = trial._path.sender.sockets_in_use()


@translates(Guest, "limit_locked_memory")
def _limit(limit: Callable[[], None], _: Guest, size: int | None, *__: Process | None) -> None:
    quietly(limit)
    TAPE.add(f"limit_locked_memory({'RLIM_INFINITY' if size is None else literals.number(size)})")


@translates(memlock, "locked_pages")
def _locked_pages(measure: Callable[[], int], *_: object, **__: object) -> int:
    return TAPE.look("pages", "locked_pages()", quietly(measure))


leave_out(Socket, "queue_deadline", "queue_wait", "option_bytes")
leave_out(Flow, "_read_arrivals")
refuse(ScriptedFlow, ["__init__"], f"{WIRE}, to play the peer")
