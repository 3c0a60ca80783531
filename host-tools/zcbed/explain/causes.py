"""Which traced event copied a send's payload, and on whose behalf."""

import itertools
import re
from collections.abc import Iterator, Sequence

from pydantic import BaseModel

from zcbed.explain.events import MARK, Event

SEND = ("msg_zerocopy_realloc", "sock_zerocopy_realloc")
PIN = "__zerocopy_sg_from_iter"
ORPHAN = "skb_copy_ubufs"
FROM_PACKET = ("skb_copy_bits", "skb_copy_and_csum_bits")
FORWARD = ("ip_forward", "ip6_forward")
RECEIVE = "napi_gro_receive_entry"
TRANSMIT = "net_dev_start_xmit"
"""Traced only for packets with fragments."""

SMALLEST_PAYLOAD = 120
"""Only its size tells a copy of the payload from one of headers, or of a barrier's datagram."""
_MORE_THAN_HEADERS = 256

_NIC_DRIVER = re.compile(r"virtnet_poll|e1000_clean.*")
_INTERRUPTED = ("handle_softirqs", "__do_softirq")
_LOCAL_DELIVERY = "local delivery"
SEND_CALL = "the send call itself"
_NFQUEUE = "(__)?nfqnl_.*"

# These get a copy of their own, and the packet goes on with the sender's pages.
_ONLOOKERS = {
    "dev_queue_xmit_nit": "a packet capture",
    "packet_rcv|tpacket_rcv": "a packet socket",
    "__skb_tstamp_tx": "a transmit timestamp",
    _NFQUEUE: "nfqueue's message to user space",
}
# The innermost caller that is listed here asked for the copy.
_REQUESTERS = {
    **_ONLOOKERS,
    "tun_net_xmit": "a tun or tap device",
    "__netif_receive_skb_core|ip_local_deliver(_finish)?|ip6_input(_finish)?": _LOCAL_DELIVERY,
    "skb_checksum_help|skb_segment": "software checksumming",
    "validate_xmit_skb": "a device without scatter-gather",
    "esp6?_output(_head)?": "ESP",
    "tcf_csum_.*": "tc's csum action",
    "tcf_pedit_act": "tc's pedit action",
    "ip_do_fragment|ip6_fragment": "IP fragmentation",
}
# Checksumming and segmenting are services: the next of these callers is their client.
_CLIENTS = {
    "xfrm_output|esp[46]_gso_segment": "ESP",
    _NFQUEUE: "nfqueue",
    "skb_udp_tunnel_segment": "a UDP tunnel",
    "ip_do_fragment|ip6_fragment": "IP fragmentation",
    "tap_handle_frame": "macvtap",
    "validate_xmit_skb": "",
}


class Copy(BaseModel):
    function: str
    behalf: str | None
    """None if no caller is known to zcbed; `stack` still tells."""
    stack: list[str]
    after_mark: bool
    """Whether it came after the buffer was rewritten."""

    @property
    def for_onlooker(self) -> bool:
        return self.behalf in _ONLOOKERS.values()

    def __str__(self) -> str:
        if self.behalf:
            return f"{self.function}, for {self.behalf}"
        callers = self.stack[self.stack.index(self.function) + 1 :]
        return f"{self.function}, called from {' < '.join(callers[:3]) or 'an unknown place'}"


def was_pinned(events: Sequence[Event]) -> bool:
    return any(event.name == PIN for event in events)


def first_copy(events: Sequence[Event], size: int = _MORE_THAN_HEADERS) -> Copy | None:
    """The first copy of the packet itself, or else the first that was made for an onlooker."""
    least = min(size, _MORE_THAN_HEADERS)
    copies = _copies([event for event in events if event.size is None or event.size >= least])
    return min(copies, key=lambda copy: copy.for_onlooker, default=None)


def without_strays(events: Sequence[Event]) -> list[Event]:
    """What a NIC receives before the held packet has left is another."""
    names = [event.name for event in events]
    left = names.index(MARK)
    if TRANSMIT in names[left:]:
        left = names.index(TRANSMIT, left)
    return [*(event for event in events[:left] if event.name != RECEIVE), *events[left:]]


def _copies(events: Sequence[Event]) -> Iterator[Copy]:
    shared = marked = False
    for index, event in enumerate(events):
        callers = list(itertools.takewhile(lambda name: name not in _INTERRUPTED, event.callers))
        function = behalf = None
        if event.name == MARK:
            marked = True
        elif event.name == PIN:
            shared = True
        elif event.name == RECEIVE:
            # The peer's NIC is in the same guest, and what it receives is in pages of its own.
            shared &= not any(map(_NIC_DRIVER.fullmatch, callers))
        elif event.name in SEND and callers and not _pins(events[index + 1 :]):
            # The copy routines of lib/ cannot be probed, but a send either pins or copies.
            yield Copy(function=callers[0], behalf=SEND_CALL, stack=callers, after_mark=marked)
        elif event.name == ORPHAN and shared:
            function, behalf = ORPHAN, _requester(callers)
            if behalf == _LOCAL_DELIVERY and any(e.name in FORWARD for e in events[index:]):
                behalf = "IP input, before forwarding"
        elif event.name in FROM_PACKET and shared:
            function, behalf = (callers or [event.name])[0], _requester(callers)
        if function:
            stack = [event.name, *callers]
            yield Copy(function=function, behalf=behalf, stack=stack, after_mark=marked)


def _pins(following: Sequence[Event]) -> bool:
    return was_pinned(list(itertools.takewhile(lambda event: event.name not in SEND, following)))


def _requester(callers: list[str]) -> str | None:
    requester = _innermost(_REQUESTERS, callers)
    if requester != "software checksumming":
        return requester
    # skb_segment() copies by itself without scatter-gather, and linearises for a checksum.
    service = "software segmentation" if callers[0] == "skb_segment" else requester
    client = _innermost(_CLIENTS, callers)
    return f"{service} ({client})" if client else service


def _innermost(meanings: dict[str, str], callers: list[str]) -> str | None:
    for caller, (pattern, meaning) in itertools.product(callers, meanings.items()):
        if re.fullmatch(pattern, caller):
            return meaning
    return None
