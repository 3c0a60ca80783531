"""An io_uring instance, its requests and their CQEs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from zcbed.export import literals, structures
from zcbed.export.literals import bits, flags
from zcbed.export.script import Claim
from zcbed.export.tape import TAPE, leave_out, quietly, refuse, translates, watch
from zcbed.export.values import Listing, Number, Outcome, flag
from zcbed.guest.arguments import Struct
from zcbed.interfaces import uring_sends
from zcbed.interfaces.uring import Ring
from zcbed.interfaces.uring_ledger import Request
from zcbed.interfaces.uring_queues import Queues, Sqe
from zcbed.zerocopy.trial import Trial

_OPCODES = {0: "NOP", 14: "ASYNC_CANCEL", 15: "LINK_TIMEOUT", 26: "SEND", 47: "SEND_ZC"}
_OPCODES |= {48: "SENDMSG_ZC"}
_SQE_FLAGS = bits("IOSQE_", "FIXED_FILE IO_DRAIN IO_LINK IO_HARDLINK ASYNC BUFFER_SELECT")
_SQE_FLAGS |= {Ring.CQE_SKIP_SUCCESS: "IOSQE_CQE_SKIP_SUCCESS"}
_SEND_FLAGS = {
    Ring.POLL_FIRST: "IORING_RECVSEND_POLL_FIRST",
    uring_sends.FIXED_BUF: "IORING_RECVSEND_FIXED_BUF",
    uring_sends.REPORT_USAGE: "IORING_SEND_ZC_REPORT_USAGE",
}
_rings: dict[Request, Ring] = {}
_placed: dict[int, str] = {}
_awaited: set[str] = set()
_last_look: dict[Ring, int] = {}


@translates(Ring, "__init__")
def _ring(
    make: Callable[[], None], ring: Ring, _: Trial, worker: object = None, *__: Any, **___: Any
) -> None:
    if worker:
        TAPE.obstacle("needs a second process")
    quietly(make)
    variable = TAPE.define("ring", "uring_setup(IORING_SETUP_SUBMIT_ALL)", type="struct uring *")
    TAPE.names[ring], TAPE.descriptors[ring.queues._fd] = variable, f"{variable}->fd"
    if not worker:
        ring._own = TAPE.look("own_pages", "locked_pages()", ring._own)


@translates(Queues, "place")
def _place(place: Callable[[], int], _: Queues, argument: Any) -> int:
    if address := quietly(place):
        plain = isinstance(argument, Struct)
        _placed[address] = structures.value(argument) if plain else structures.address(argument)
    return address


@translates(Ring, "_push")
def _push(push: Callable[[], Request], ring: Ring, request: Request, sqe: Sqe) -> Request:
    _rings[request] = ring
    opcode = f"IORING_OP_{_OPCODES[sqe.opcode]}" if sqe.opcode in _OPCODES else sqe.opcode
    fields: dict[tuple[str, str], Any] = {
        ("opcode", "text"): opcode,
        ("flags", "text"): flags(sqe.flags, _SQE_FLAGS),
        ("ioprio", "text"): flags(sqe.ioprio, _SEND_FLAGS),
        ("fd", "fd"): sqe.fd,
    }
    for name, address in (("addr", sqe.addr), ("addr2", sqe.addr2)):
        placed = address in _placed
        fields[name, "text" if placed else "address"] = (
            f"(long){_placed[address]}" if placed else address
        )
    fields["msg_flags", "text"] = flags(sqe.msg_flags, literals.MESSAGE_FLAGS)
    fields |= {(name, ""): getattr(sqe, name) for name in ("len", "buf_index", "addr_len", "addr3")}
    fields["user_data", ""] = request.user_data
    TAPE.add(f"prepare({TAPE.names[ring]}, (struct io_uring_sqe){structures.initializer(fields)})")
    return quietly(push)


def _of(request: Request, field: str, operator: str, right: object) -> Claim:
    ring = _rings[request]
    data = request.tag if request.tag and field in ("notifications", "usage") else request.user_data
    left = f"cqes({TAPE.names[ring]}, {data}).{field}"
    return Claim(left, operator, str(right), _last_look.get(ring, TAPE.position))


def _submit_what_is_prepared(ring: Ring) -> None:
    if ring.queues._sq_tail != ring.queues._sq_head:
        TAPE.add(f"submit({TAPE.names[ring]})")

    def about(field: str, operator: str, right: object) -> Callable[[str], Claim]:
        return lambda number: _of(ring.ledger.requests[int(number)], field, operator, right)

    def told_by_f_more(number: str) -> Claim:
        request = ring.ledger.requests[int(number)]
        return _of(request, "notifications", "<=", _of(request, "more", "", "").left)

    TAPE.keeping(
        (r"^no result for .* #(\d+)", about("results", "==", 1), False),
        (r"^no notification for .* #(\d+)", about("notifications", "==", 1), False),
        (r"#(\d+) has a second result", about("results", "<=", 1), True),
        (r"#(\d+) succeeded without F_MORE", about("more", "==", 1), False),
        (r"#(\d+) is notified twice", about("notifications", "<=", 1), True),
        (r"#(\d+) is notified although", told_by_f_more, True),
    )


@translates(Ring, "submit")
def _submit(submit: Callable[[], None], ring: Ring, *_: object) -> None:
    _submit_what_is_prepared(ring)
    quietly(submit)
    _last_look[ring] = TAPE.position


@translates(Ring, "_wait")
def _wait(
    wait: Callable[[], None],
    ring: Ring,
    requests: Sequence[Request],
    done: Callable[[Request], bool],
) -> None:
    def awaited() -> list[Claim]:
        return [
            _of(each, "results" if done(_unnotified(each)) else "notifications", ">", 0)
            for each in requests
            if each in _rings and done(each)
        ]

    _submit_what_is_prepared(ring)
    quietly(wait)
    for claim in quietly(awaited):
        if str(claim) not in _awaited:
            _awaited.add(str(claim))
            TAPE.wait(claim)
    _last_look[ring] = TAPE.position


def _unnotified(request: Request) -> Request:
    return dataclasses.replace(request, notified=False)


@translates(Ring, "notified_so_far")
def _notified(look: Callable[[], list[Request]], ring: Ring) -> list[Request]:
    found = look()
    position = TAPE.position

    def difference(got: Any, wanted: Any) -> Claim | None:
        differing = (
            [r for r in (*got, *wanted) if (r in got) != (r in wanted)] if got == found else []
        )
        claims = [_of(r, "notifications", "==", int(r in wanted)) for r in differing]
        return dataclasses.replace(claims[0], position=position) if claims else None

    return Listing(found, difference)


def _result(request: Request, result: Any) -> Any:
    if result is None or request not in _rings:
        return result
    claim = _of(request, "res", "", "")
    variable = TAPE.define("res", claim.left, look=True)
    return Outcome(result, variable) if isinstance(result, str) else Number(result, variable)


def _flag(field: str, request: Request, value: bool) -> bool:
    return flag(value, _of(request, field, "!=", 0)) if request in _rings else value


watch(Request, "result", _result)
for _name, _field in (("more", "more"), ("notified", "notifications"), ("copied", "usage")):
    watch(Request, _name, functools.partial(_flag, _field))
leave_out(uring_sends, "require_zerocopy_sends", "require_operation")
refuse(Queues, ["close", "unmap"], "waits for the end of a ring")
