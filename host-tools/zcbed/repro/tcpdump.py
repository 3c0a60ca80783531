"""What a capture does to zerocopy sends, and what it sees of them."""

import contextlib
from collections.abc import Callable
from functools import partial

from zcbed.net.capture import Tap, Tcpdump, captured_payload
from zcbed.net.device import Device
from zcbed.net.path import NetworkPath
from zcbed.net.topology import PROTOCOLS
from zcbed.repro.scenario import Case, Scenario
from zcbed.repro.take import Take
from zcbed.zerocopy.abi import MSG_ZEROCOPY, PLAIN
from zcbed.zerocopy.flow import Flow

Place = Callable[[NetworkPath], Device]


def _captured(take: Take, tcpdump: Tcpdump, flow: Flow) -> bytes:
    def payload() -> bytes:
        return captured_payload(tcpdump.frames(), flow.port)

    size = len(flow.sent[-1])
    take.guest.patience.until(lambda: len(payload()) >= size, "tcpdump did not see the packet")
    return payload()


def _codes_around_capture(take: Take, place: Place | None) -> list[tuple[str, ...]]:
    """For each protocol, ee_code before, during and after a capture, on one socket."""
    flows = [take.flow(protocol) for protocol in PROTOCOLS]

    def send_on_each(when: str) -> list[str]:
        for flow in flows:
            flow.send(take.buffer(flow))
            flow.received()
        return [take.observe_ee_code(flow, f"{flow.protocol.upper()} {when}") for flow in flows]

    before = send_on_each("before")
    with take.tcpdump(place(take.path)) if place else contextlib.nullcontext() as tcpdump:
        during = send_on_each("during")
        if tcpdump and place is _on_path:
            take.observe_payload("capture", _captured(take, tcpdump, flows[-1]), flows[-1])
    return list(zip(before, during, send_on_each("after"), strict=True))


def _at(place: Place | None) -> Callable[[Take], bool]:
    """Whether a capture there turns copying on and off."""
    return lambda take: ("zerocopy", "copied", "zerocopy") in _codes_around_capture(take, place)


def _copied_during_capture(take: Take) -> bool:
    return all(during == "copied" for _, during, _ in _codes_around_capture(take, _on_path))


def _on_path(path: NetworkPath) -> Device:
    return path.device


def _write_after_capture(take: Take, flags: int) -> bool:
    flows = {protocol.upper(): take.flow(protocol) for protocol in PROTOCOLS}
    captured = {}
    with take.tcpdump(take.path.device) as tcpdump, take.held(take.path.nic_device):
        for name, flow in flows.items():
            buffer = take.send(flow, flags)
            data = _captured(take, tcpdump, flow)
            captured[name] = take.observe_payload(f"{name} capture", data, flow)
            if flags:
                take.observe(f"{name} id", "completed" if flow.completed_so_far() else "pending")
            take.write(buffer, "new")
    differs = False
    for name, flow in flows.items():
        differs |= take.observe_payload(f"{name} wire", flow.on_wire(), flow) != captured[name]
        take.observe_payload(f"{name} peer", flow.received(), flow)
        if flow.ledger.pending:
            take.observe_ee_code(flow, f"{name} ee_code")
    return differs


def _completion_is_late(take: Take, flow: Flow) -> bool:
    """Whether the id is still owed although the socket's own packets are gone."""
    take.send(flow, MSG_ZEROCOPY)
    flow.received()
    flow.wait_until_idle()
    return _observe_id(take, flow)


def _observe_id(take: Take, flow: Flow) -> bool:
    return take.observe_ee_code(flow, f"{flow.protocol.upper()} id", wait=False) == "pending"


def _suspended_tcpdump(take: Take) -> bool:
    flows = [take.flow(protocol) for protocol in PROTOCOLS]
    with take.tcpdump(take.path.device) as tcpdump:
        tcpdump.suspend()
        take.note("SIGSTOP", "tcpdump reads nothing")
        late = [_completion_is_late(take, flow) for flow in flows]
        tcpdump.resume()
        take.note("SIGCONT", "tcpdump")
        for flow in flows:
            data = _captured(take, tcpdump, flow)
            take.observe_payload(f"{flow.protocol.upper()} capture", data, flow)
    return any(late)


def _unread_socket(take: Take) -> bool:
    """Unlike tcpdump's ring, a socket's queue holds the packets themselves."""
    flows = [take.flow(protocol) for protocol in PROTOCOLS]
    tap = take.keep(Tap(take.guest, take.path.device))
    take.note("open", f"a packet socket on {take.path.device.name}, which nobody reads")
    late = [_completion_is_late(take, flow) for flow in flows]
    for flow in flows:
        take.observe_payload(f"{flow.protocol.upper()} capture", tap.payload(flow.port), flow)
    return any(late)


def _no_capture(take: Take) -> bool:
    late = [_completion_is_late(take, take.flow(protocol)) for protocol in PROTOCOLS]
    return any(late)


def _held_packet(take: Take) -> bool:
    flow = take.flow("tcp")
    with take.held():
        take.send(flow, MSG_ZEROCOPY)
        late = _observe_id(take, flow)
    flow.received()
    return late


CLONE = Scenario(
    "tcpdump-clone",
    "Starting tcpdump turns zerocopy into copied, and stopping it turns it back",
    (
        Case("experiment", "tcpdump on the sender's NIC", _at(_on_path)),
        Case("control", "no capture", _at(None)),
    ),
)

MISMATCH = Scenario(
    "tcpdump-mismatch",
    "The guest's capture and the wire disagree about the same packet",
    (
        Case("experiment", "MSG_ZEROCOPY", partial(_write_after_capture, flags=MSG_ZEROCOPY)),
        Case("control", "plain sends", partial(_write_after_capture, flags=PLAIN)),
    ),
    ("bridge",),
)

STALLED = Scenario(
    "tcpdump-stalled",
    "Whether a capture that nobody reads delays completions",
    (
        Case("experiment", "suspended tcpdump", _suspended_tcpdump),
        Case("experiment", "unread packet socket", _unread_socket),
        Case("control", "no capture", _no_capture),
        Case("positive control", "packet held in the qdisc", _held_packet),
    ),
)

ELSEWHERE = Scenario(
    "tcpdump-elsewhere",
    "Whether a capture on another interface or in another namespace causes copies",
    (
        Case("experiment", "another interface", _at(lambda path: Device(path.sender, "lo"))),
        Case("experiment", "another namespace", _at(lambda path: Device(path.peer, "eth0"))),
        Case(
            "experiment",
            "another namespace, all interfaces",
            _at(lambda path: Device(path.peer, "any")),
        ),
        Case("control", "no capture", _at(None)),
        Case("positive control", "the sender's NIC", _copied_during_capture),
    ),
)
