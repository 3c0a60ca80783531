"""The loops of vm/agent/bench.c, and the row that their readings make."""

import collections
import contextlib
import statistics
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from zcbed.bench.model import Case, Row
from zcbed.errors import KernelFailure
from zcbed.guest.arguments import Out, Pointer, Struct
from zcbed.guest.process import errno_name
from zcbed.guest.sockets import Socket
from zcbed.proposals.zc_notification import TYPES
from zcbed.zerocopy.abi import MSG_ZEROCOPY
from zcbed.zerocopy.flood import NOTIFICATION, enter_notifications
from zcbed.zerocopy.ledger import Completion
from zcbed.zerocopy.memory import Memory
from zcbed.zerocopy.sender import Sender

Counters = tuple[int, int, int]
"""A type of perf event, and two events of that type."""
NO_COUNTERS: Counters = (-1, 0, 0)
CYCLES_AND_CACHE_MISSES: Counters = (0, 0, 3)

_SHAPES = {"copy": 0, "zerocopy": 0, "8 sends": 1, "8 iovecs": 2}
_COSTS = struct.Struct("3I")


@dataclass(frozen=True)
class Connection:
    sender: Sender
    receiver: Socket | None = None
    ack: Struct | None = None
    blocking: bool = False
    """Then the receiver has a thread of its own. Otherwise the loop never waits."""


def period(case: Case) -> int:
    """Costs repeat after so many messages: a copy takes new pages every 32 KiB."""
    return max(case.interval, 8 if case.size <= 32 << 10 else 1)


def message_count(case: Case) -> int:
    return _warm_up(case) + max(5 * period(case), 56)


def _warm_up(case: Case) -> int:
    return max(16, period(case))


class _Loop:
    def __init__(
        self, case: Case, memory: Memory, end: Connection, counters: Counters, *, sends: bool
    ) -> None:
        self.count = message_count(case)
        self.costs, self.notifications = (Out(self.count * s.size) for s in (_COSTS, NOTIFICATION))
        buffer = memory.map(2 * case.size)
        buffer.mapping.process.post("fill", buffer.address, ord("z"), len(buffer))
        receives = end.receiver and not (sends and end.blocking)
        control_type = 0 if case.channel == "errqueue" else TYPES[case.channel]
        self.job = Struct(
            "4P2i6IiI2i3ii6Q2q",
            *(buffer.address, Pointer(self.costs), Pointer(self.notifications), Pointer(end.ack)),
            int(end.sender.socket.fd) if sends else -1,
            int(end.receiver.fd) if end.receiver and receives else -1,
            *(case.size, self.count, _SHAPES[case.method]),
            MSG_ZEROCOPY if sends and case.method == "zerocopy" else 0,
            *(case.interval, end.blocking, control_type, case.channel == "address"),
            *(*end.sender.ledger.channel, *counters, *[0] * 9),
        )

    def read_results(self, case: Case) -> None:
        results = self.job.values[-9:]
        error, self.sent, self.notified, _, self.busy, self.elapsed, self.switches = results[:7]
        self.counters: Sequence[int] = results[7:]
        if error:
            raise KernelFailure(f"{case.name}: {errno_name(-error)} after {self.sent} messages")


def measure(
    case: Case,
    ends: Sequence[Connection],
    counters: Counters,
    observer: contextlib.AbstractContextManager[object],
    *,
    counting_instructions: bool,
) -> Row:
    guest, memory = ends[0].sender.guest, ends[0].sender.memory
    senders = [_Loop(case, memory, end, counters, sends=True) for end in ends]
    loops = senders + [_Loop(case, memory, e, counters, sends=False) for e in ends if e.blocking]
    jobs = Struct("P" * len(loops), *(Pointer(loop.job) for loop in loops))
    with observer:
        guest.agent.submit("bench", jobs, len(loops)).result(10 * guest.patience.hang_seconds)
    for loop in loops:
        loop.read_results(case)

    completions: list[Completion] = []
    for end, loop in zip(ends, senders, strict=True):
        if case.method == "zerocopy":
            read = loop.notifications.data[: loop.notified * NOTIFICATION.size]
            completions += enter_notifications(end.sender, loop.sent, read)

    messages = sum(loop.count for loop in senders)
    costs = [
        cost
        for loop in senders
        for cost in list(_COSTS.iter_unpack(loop.costs.data))[_warm_up(case) :]
    ]
    send, peer, read_cost = (_typical(phase, period(case)) for phase in zip(*costs, strict=True))
    own = [cost[0] + cost[2] for cost in costs]
    sums = [sum(own[start : start + period(case)]) for start in range(0, len(own), period(case))]
    deciles = statistics.quantiles(sums, n=10, method="inclusive")
    blocking, has_peer = ends[0].blocking, ends[0].ack or ends[0].receiver
    busy = sum(loop.busy for loop in loops) / messages
    cycles, cache_misses = (
        None if min(counts) < 0 else sum(counts) / messages
        for counts in zip(*(loop.counters for loop in loops), strict=True)
    )
    gigabits = 8 * case.size * messages / max(loop.elapsed for loop in loops)
    return Row(
        case=case,
        gated=counting_instructions and not blocking and case.threads == 1,
        send=send,
        peer=peer if has_peer and not blocking else None,
        read=read_cost if (case.method, case.channel) == ("zerocopy", "errqueue") else None,
        sender=send + read_cost,
        system=busy if blocking else send + peer + read_cost,
        spread=(deciles[-1] - deciles[0]) / statistics.median(sums),
        zerocopy_share=sum(_length(c) for c in completions if not c.copied) / messages,
        ranges=dict(sorted(collections.Counter(map(_length, completions)).items())),
        context_switches=sum(loop.switches for loop in loops) / messages,
        gigabits=None if counting_instructions else gigabits,
        cycles=cycles,
        cache_misses=cache_misses,
    )


def cheapest(rounds: Sequence[Row]) -> Row:
    """An unlucky state of the allocators lasts for a whole round, and only ever adds."""
    send = min(row.send for row in rounds)
    peer, read = (min(getattr(row, phase) or 0 for row in rounds) for phase in ("peer", "read"))
    costs = {"send": send, "peer": peer or None, "read": read or None}
    share = min(row.zerocopy_share for row in rounds)
    totals = {"sender": send + read, "system": send + peer + read, "zerocopy_share": share}
    return min(rounds, key=lambda row: row.system).model_copy(update=costs | totals)


def _typical(costs: Sequence[int], period: int) -> float:
    """The median for each place in the period, and of those the mean."""
    return statistics.fmean(statistics.median(costs[place::period]) for place in range(period))


def _length(completion: Completion) -> int:
    return completion.last - completion.first + 1
