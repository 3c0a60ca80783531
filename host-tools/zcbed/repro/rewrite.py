"""A write after send() returned, on its own and behind payload filters."""

import contextlib
import socket
from collections.abc import Iterator
from functools import partial

from zcbed.net.path import NetworkPath
from zcbed.net.topology import Protocol, Segments
from zcbed.repro.scenario import Case, Scenario
from zcbed.repro.take import CONTENTS, Take, preview
from zcbed.zerocopy.abi import MSG_ZEROCOPY, PLAIN

# Past the bytes that kernels before 6.0 copy, and within nft's limit of 255.
_OFFSET = 240
_FORBIDDEN = f"0x{CONTENTS['new'].hex()}"
_SKIP_NETFILTER = 1
_RULE = f"meta mark != {_SKIP_NETFILTER} @th,{_OFFSET * 8},32 {_FORBIDDEN} drop"


def write_while_held(
    take: Take, protocol: Protocol, flags: int, segments: Segments = "one", passed: str = ""
) -> bool:
    """`passed` names what lies between send() and the hold."""
    flow = take.flow(protocol)
    with take.held() as hold:
        buffer = take.send(flow, flags, segments)
        take.await_packet(hold)
        if passed:
            take.note(passed, "passed: the packet is in the qdisc")
        take.write(buffer, "new")
    if take.path.readable_on_wire:
        take.observe_payload("wire", flow.on_wire(), flow)
    received = take.observe_payload("peer", flow.received(), flow)
    if flags:
        take.observe_ee_code(flow)
    return received == "new"


@contextlib.contextmanager
def _payload_rules(path: NetworkPath) -> Iterator[None]:
    """Both rules drop a packet that has the new word at an offset."""
    path.guest.require("NF_TABLES_INET", "NET_SCH_INGRESS", "NET_CLS_U32", "NET_ACT_GACT")
    device, match = f"dev {path.device.name}", f"u32 match u32 {_FORBIDDEN} 0xffffffff at {_OFFSET}"
    was_spoiled, path.spoiled = path.spoiled, True
    path.sender.configure(
        [f"tc qdisc add {device} clsact", f"tc filter add {device} egress {match} action drop"]
    )
    with path.firewall(_RULE):
        yield
    path.sender.configure([f"tc qdisc delete {device} clsact"])
    path.spoiled = was_spoiled


def _send_forbidden(take: Take, mark: int) -> bool:
    flow = take.flow("udp")
    flow.socket.set_option(socket.SOL_SOCKET, socket.SO_MARK, mark)
    buffer = take.buffer(flow, name="new")
    take.note("send(MSG_ZEROCOPY)", preview(buffer.data))
    if take.observe("result", flow.try_send(buffer)) != "sent":
        flow.stray_ids()
    received = flow.received_so_far()
    take.observe("peer", "new" if received else "nothing", received)
    return bool(received)


_filtered = partial(write_while_held, passed="netfilter and tc")

REWRITE = Scenario(
    "tocttou-rewrite",
    "Bytes written after send() returned are what the peer receives",
    (
        Case("experiment", "TCP", partial(write_while_held, protocol="tcp", flags=MSG_ZEROCOPY)),
        Case("experiment", "UDP", partial(write_while_held, protocol="udp", flags=MSG_ZEROCOPY)),
        Case("control", "plain TCP", partial(write_while_held, protocol="tcp", flags=PLAIN)),
        Case("control", "plain UDP", partial(write_while_held, protocol="udp", flags=PLAIN)),
    ),
)

FILTER = Scenario(
    "tocttou-filter",
    "Netfilter and tc rules that drop the new bytes inspect the old ones, and the new ones leave",
    (
        Case("experiment", "TCP", partial(_filtered, protocol="tcp", flags=MSG_ZEROCOPY)),
        Case("experiment", "UDP", partial(_filtered, protocol="udp", flags=MSG_ZEROCOPY)),
        Case("control", "plain UDP", partial(_filtered, protocol="udp", flags=PLAIN)),
        Case("control", "new bytes shown to netfilter", partial(_send_forbidden, mark=0)),
        Case("control", "new bytes shown to tc", partial(_send_forbidden, mark=_SKIP_NETFILTER)),
    ),
    setting=_payload_rules,
)
