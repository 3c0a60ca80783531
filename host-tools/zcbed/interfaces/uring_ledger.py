"""The account of a ring: a notification is owed exactly when a send's first CQE has F_MORE."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from zcbed.errors import KernelFailure
from zcbed.guest.process import errno_name
from zcbed.interfaces.uring_queues import Cqe
from zcbed.zerocopy.memory import Buffer

F_MORE, F_NOTIF = 0x2, 0x8
USAGE_COPIED = -(1 << 31)


@dataclass(eq=False)
class Request:
    name: str
    user_data: int
    buffers: Sequence[Buffer] = field(default=(), repr=False)
    """Empty unless this is a zerocopy send. The result cuts them down to what was taken."""
    reports_usage: bool = field(default=False, repr=False)
    tag: int = field(default=0, repr=False)
    """The user_data of its notification, if that has one of its own."""
    result: int | str | None = None
    """A count or the name of an errno, once the first CQE is in."""
    more: bool = False
    notified: bool = False
    copied: bool = False
    written_off: bool = field(default=False, repr=False)
    """Whether a failure has told of it. Nobody waits for it then."""

    def __str__(self) -> str:
        return f"{self.name} #{self.user_data}"

    @property
    def finished(self) -> bool:
        return self.result is not None and self.more == self.notified


class UringLedger:
    def __init__(self) -> None:
        self.requests: dict[int, Request] = {}
        self.notified: list[Request] = []
        """In the order of the notifications."""
        self._tagged: dict[int, Request] = {}

    def issue(
        self, name: str, buffers: Sequence[Buffer] = (), reports: bool = False, tag: int = 0
    ) -> Request:
        request = Request(name, len(self.requests) + 1, buffers, reports, tag)
        self.requests[request.user_data] = request
        if tag:
            self._tagged[tag] = request
        return request

    def unfinished(self) -> list[Request]:
        return [request for request in self.requests.values() if not request.finished]

    def read(self, cqe: Cqe) -> Request:
        """Judge a CQE, and return the request that it is about."""
        request = self.requests.get(cqe.user_data) or self._tagged.get(cqe.user_data)
        if request is None:
            raise KernelFailure(f"a CQE for no request: {cqe}")
        try:
            if cqe.flags not in ((0, F_MORE, F_NOTIF) if request.buffers else (0,)):
                raise KernelFailure(f"{request} has a CQE with flags {cqe.flags:#x}")
            if cqe.user_data != ((cqe.flags == F_NOTIF and request.tag) or request.user_data):
                raise KernelFailure(f"{request} has the wrong user_data in {cqe}")
            (self._enter_notification if cqe.flags == F_NOTIF else self._enter_result)(request, cqe)
        except KernelFailure:
            request.written_off = True
            raise
        return request

    def _enter_result(self, request: Request, cqe: Cqe) -> None:
        if request.result is not None:
            raise KernelFailure(f"{request} has a second result")
        if request.buffers and cqe.res >= 0 and not cqe.flags:
            raise KernelFailure(f"{request} succeeded without F_MORE")
        if request.buffers and cqe.res > sum(map(len, request.buffers)):
            raise KernelFailure(f"{request} took {cqe.res} bytes, more than it was given")
        request.result = errno_name(-cqe.res) if cqe.res < 0 else cqe.res
        request.more = bool(cqe.flags)
        left, taken = max(cqe.res, 0), []
        for buffer in request.buffers:
            taken.append(buffer[:left])
            left -= len(taken[-1])
        request.buffers = taken

    def _enter_notification(self, request: Request, cqe: Cqe) -> None:
        legal = (0, USAGE_COPIED) if request.reports_usage else (0,)
        for wrong, what in (
            (request.result is None, "before its result"),
            (not request.more, "although its result lacks F_MORE"),
            (request.notified, "twice"),
            (cqe.res not in legal, f"with res {cqe.res:#x}"),
        ):
            if wrong:
                raise KernelFailure(f"{request} is notified {what}")
        request.notified, request.copied = True, bool(cqe.res)
        self.notified.append(request)
        in_use = [buffer for other in self.unfinished() for buffer in other.buffers]
        for buffer in request.buffers:
            if not any(map(buffer.overlaps, in_use)):
                buffer.poison()
