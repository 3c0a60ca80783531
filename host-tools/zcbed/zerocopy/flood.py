"""Many sends from the agent's native loop, vm/agent/flood.c."""

import struct

from zcbed.errors import KernelFailure
from zcbed.guest.arguments import Out, Struct
from zcbed.guest.checks import Checks
from zcbed.guest.sockets import ControlMessage
from zcbed.zerocopy.flow import Flow
from zcbed.zerocopy.ledger import Completion
from zcbed.zerocopy.memory import Buffer
from zcbed.zerocopy.sender import Sender

_SLOTS = 64
_BURST = 2000
"""Each has a deadline of its own, which a debug kernel on a busy host can meet."""
NOTIFICATION = struct.Struct("ii16s")


def flood(flow: Flow, count: int, size: int) -> list[Completion]:
    """Make `count` zerocopy sends on an idle flow, reusing each buffer once it is reported free.

    The peer's data is checked in the guest, and the notifications by the flow's ledger.
    """
    pool = flow.memory.map(_SLOTS * size)
    bursts = (min(_BURST, count - done) for done in range(0, count, _BURST))
    return [completion for burst in bursts for completion in _burst(flow, pool, burst, size)]


def _burst(flow: Flow, pool: Buffer, count: int, size: int) -> list[Completion]:
    patience = flow.guest.patience
    job = Struct(
        "PiiIIIIQQQ",
        *(pool.address, int(flow.socket.fd), int(flow.receiver.fd), size, count),
        *(flow.ledger.next_id, int(patience.seconds * 1000), 0, 0, 0),
    )
    records = Out(count * NOTIFICATION.size, counted=True)
    flow.guest.agent.submit("flood", job, records).result(4 * patience.hang_seconds)
    *_, sent, received, wrong = job.values
    flow.guest.timeline.append(f"{sent} sends of {size} bytes; the peer has {received} bytes")

    completions = enter_notifications(flow, sent, records.data)
    if received != count * size:
        raise patience.expired(f"the peer got {received} of {count * size} bytes")
    if wrong:
        raise KernelFailure(f"{wrong} bytes reached the peer changed, or out of order")
    return completions


def enter_notifications(sender: Sender, sends: int, notifications: bytes) -> list[Completion]:
    """Have the ledger judge a native loop's sends by what the loop read."""
    ledger = sender.ledger
    for _ in range(sends):
        ledger.issue()
    completions, each = [], Checks()
    for record in NOTIFICATION.iter_unpack(notifications):
        with each:
            completions.append(ledger.complete(ControlMessage(*record)))
    each.raise_first()
    if lost := ledger.owed():
        raise sender.give_up(lost)
    return completions
