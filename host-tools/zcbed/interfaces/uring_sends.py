"""The forms of an io_uring zerocopy send, and which of them a kernel has."""

import errno
import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from zcbed.errors import MissingFeature
from zcbed.guest.arguments import iovecs
from zcbed.guest.guest import Guest
from zcbed.guest.process import Process
from zcbed.guest.sockets import ControlMessage, Socket, message_header
from zcbed.interfaces.uring_queues import Queues, Sqe, last_opcode
from zcbed.zerocopy.memory import Buffer

Operation = Literal["send", "sendmsg", "fixed", "vector", "fixed-sendmsg", "fixed-vector"]
OPERATIONS: tuple[Operation, ...] = ("send", "sendmsg", "fixed")
"""Those that every kernel with SEND_ZC has."""

SEND_ZC, SENDMSG_ZC = 47, 48
FIXED_BUF, REPORT_USAGE, _VECTORIZED = 0x4, 0x8, 0x20
_UNMAPPED = 4096


class _Form(NamedTuple):
    opcode: int
    flags: int = 0
    description: str = ""
    certain_from: tuple[int, int] = (0, 0)


_FORMS: dict[Operation, _Form] = {
    "send": _Form(SEND_ZC),
    "sendmsg": _Form(SENDMSG_ZC),
    "fixed": _Form(SEND_ZC, FIXED_BUF),
    "fixed-sendmsg": _Form(SENDMSG_ZC, FIXED_BUF, "SENDMSG_ZC from a registered buffer", (6, 15)),
    "vector": _Form(SEND_ZC, _VECTORIZED, "vectored SEND_ZC", (6, 17)),
    "fixed-vector": _Form(
        SEND_ZC, FIXED_BUF | _VECTORIZED, "vectored SEND_ZC from a registered buffer", (7, 3)
    ),
}


def require_zerocopy_sends(guest: Guest) -> None:
    guest.require("IO_URING")
    # An older kernel may have a backport, and a newer one has no excuse.
    if guest.kernel.version < (6, 1) and last_opcode(guest.agent) < SENDMSG_ZC:
        raise MissingFeature("the kernel lacks io_uring SEND_ZC and SENDMSG_ZC (6.1)")


def require_operation(guest: Guest, operation: Operation) -> None:
    if operation not in _FORMS:
        raise ValueError(f"no operation '{operation}'; choose from {', '.join(_FORMS)}")
    require_zerocopy_sends(guest)
    form = _FORMS[operation]
    if guest.kernel.version < form.certain_from and form not in _vectored_forms(guest.agent):
        raise MissingFeature(f"the kernel lacks io_uring's {form.description}")


def send_sqe(
    queues: Queues,
    sock: Socket,
    buffers: Sequence[Buffer],
    operation: Operation,
    address: bytes | None = None,
    control: Sequence[ControlMessage] = (),
) -> Sqe:
    """Of a send that reports whether it was copied."""
    form, parts = _FORMS[operation], [(buffer.address, len(buffer)) for buffer in buffers]
    sqe = Sqe(form.opcode, ioprio=form.flags | REPORT_USAGE, fd=int(sock.fd))
    if form.opcode == SENDMSG_ZC:
        return sqe._replace(addr=queues.place(message_header(parts, address, control)), len=1)
    if form.flags & _VECTORIZED:
        parts = [(queues.place(iovecs(parts)), len(parts))]
    [(start, size)] = parts
    return sqe._replace(
        addr=start, len=size, addr2=queues.place(address), addr_len=len(address or b"")
    )


@functools.lru_cache(maxsize=1)
def _vectored_forms(process: Process) -> list[_Form]:
    """A kernel that has a form reads its iovecs, and faults, before it looks for the socket."""
    forms = [form for form in _FORMS.values() if form.description]
    with process.fork() as worker:
        queues = Queues(worker)
        queues.set_buffer(0, 0, 0)  # Older kernels give EFAULT for want of a table, too.
        for index, form in enumerate(forms):
            queues.push(Sqe(form.opcode, ioprio=form.flags, addr=_UNMAPPED, len=1, user_data=index))
        queues.queue_enter().result()
        cqes = queues.take_completions()
    return [forms[cqe.user_data] for cqe in cqes if cqe.res == -errno.EFAULT]
