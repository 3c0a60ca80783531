"""A write between a transmission and its retransmission, in clear and under ESP."""

import socket
from functools import partial

from zcbed.guest.sockets import Socket
from zcbed.net.addresses import ADDRESS_FAMILIES
from zcbed.net.wire import payload_of
from zcbed.repro.rewrite import write_while_held
from zcbed.repro.scenario import Case, Scenario
from zcbed.repro.take import Take
from zcbed.zerocopy.abi import MSG_ZEROCOPY, PLAIN
from zcbed.zerocopy.flow import Flow

_SACKS_FOR_A_LOSS = 3


def _write_before_retransmission(take: Take, flags: int) -> bool:
    flow = take.flow("tcp")
    # A raw socket gets each segment after decryption, even one that TCP then drops.
    domain = ADDRESS_FAMILIES[take.family]
    witness = take.keep(take.path.peer.socket(domain, socket.SOCK_RAW, socket.IPPROTO_TCP))
    flow.receiver.reject_everything()
    take.note("loss", "the peer's TCP drops what arrives")
    buffer = take.send(flow, flags)
    sequence, data = _next_segment(witness, flow)
    first = take.observe_payload("transmission", data, flow)
    # TCP does not retransmit a packet that the driver has yet to free.
    take.guest.patience.until(
        lambda: not flow.socket.memory().wmem_alloc, "the NIC does not free a sent packet"
    )
    if flags:
        take.observe("before the ACK", "completed" if flow.completed_so_far() else "pending")
    take.write(buffer, "new")

    flow.receiver.reject_everything(False)
    flow.send_each([b"."] * _SACKS_FOR_A_LOSS, PLAIN)
    take.note("SACK", f"{_SACKS_FOR_A_LOSS} more segments arrive, and show the sender the hole")
    _, data = _next_segment(witness, flow, sequence)
    take.note("same range", f"sequence numbers {sequence} to {(sequence + len(buffer)) % 2**32}")
    second = take.observe_payload("retransmission", data[: len(buffer)], flow)
    take.observe_payload("peer", flow.received()[: len(buffer)], flow)
    if flow.ledger.pending:
        take.observe_ee_code(flow)
    return first != second


def _next_segment(witness: Socket, flow: Flow, sequence: int | None = None) -> tuple[int, bytes]:
    from scapy.layers.inet import IP, TCP

    while True:
        data = witness.next_message().data
        segment = IP(data)[TCP] if flow.family == "ipv4" else TCP(data)
        if segment.sport == flow.port and sequence in (None, segment.seq) and payload_of(segment):
            return segment.seq, payload_of(segment)


_retransmitted = partial(_write_before_retransmission, flags=MSG_ZEROCOPY)
_queued = partial(write_while_held, flags=MSG_ZEROCOPY)

RETRANSMIT = Scenario(
    "tocttou-retransmit",
    "One TCP sequence range leaves twice, with different bytes",
    (
        Case("experiment", "TCP", _retransmitted),
        Case("control", "plain TCP", partial(_retransmitted, flags=PLAIN)),
    ),
)

IPSEC = Scenario(
    "tocttou-ipsec",
    "Whether a write gets past ESP, on the first transmission or on a retransmission",
    (
        Case("experiment", "TCP", partial(_queued, protocol="tcp")),
        Case("experiment", "TCP, two segments", partial(_queued, protocol="tcp", segments="many")),
        Case("experiment", "UDP", partial(_queued, protocol="udp")),
        Case("experiment", "TCP, retransmitted", _retransmitted),
        Case("control", "plain TCP, retransmitted", partial(_retransmitted, flags=PLAIN)),
    ),
    ("ipsec-transport", "ipsec-tunnel", "ipsec-offload"),
)
