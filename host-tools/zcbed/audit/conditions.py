"""What a kernel may legally do to a sender, and how a real one is made to do it."""

import contextlib
import enum
import socket
from collections.abc import Iterator
from typing import NamedTuple

from zcbed.audit.events import Observation
from zcbed.guest.sockets import Socket, inet_address
from zcbed.net.capture import Tap
from zcbed.net.device import Device
from zcbed.net.hold import ALWAYS_PASSES, BUFFER, LIMIT, RELEASE_ONE, Gate, Lane
from zcbed.net.path import NetworkPath

PROBE_PORTS = (9002, 9003)
_MIRROR = "zcbed-mirror"


class Holding(enum.IntEnum):
    """As in vm/watcher/conditions.c."""

    NONE = 0
    FIRST_THEN_REST = 1
    ALL_AT_ONCE = 2
    FIRST_ONLY = 3


class Condition(NamedTuple):
    name: str
    when: str
    holding: Holding = Holding.FIRST_THEN_REST
    copies: bool = False
    refuses: bool = False


PROMPT = Condition("prompt", "nothing delays its sends", Holding.NONE)
CONDITIONS = (
    Condition("held", "its packets are held until it waits for them"),
    Condition("out-of-order", "later sends complete before an earlier one", Holding.FIRST_ONLY),
    Condition("merged", "one notification covers a range of sends", Holding.ALL_AT_ONCE),
    Condition("copied", "the kernel copies its sends after all", copies=True),
    Condition("enobufs", "some sends are refused for lack of lockable memory", refuses=True),
    PROMPT,
)
"""In the order of the report, where the first to show a mistake stands for the others."""


@contextlib.contextmanager
def imposed(
    condition: Condition, path: NetworkPath, usual: Observation | None
) -> Iterator[dict[str, object]]:
    """Prepare the path, and give the watcher's options. `usual` is the program's prompt run."""
    sends = list(usual.sends.values()) if usual else []
    # TCP acknowledges in order, and a batch meets the gate as one. Holding a clone of the packet
    # delays a completion just the same.
    alone = all(send.protocol == "UDP" and send.call in ("send", "sendmsg") for send in sends)
    mirrored = condition.holding == Holding.FIRST_ONLY and not alone
    undo = contextlib.ExitStack()
    try:
        near, far = map(undo.enter_context, _probes(path))
        options: dict[str, object] = {
            "near": int(near.fd),
            "far": int(far.fd),
            "holding": int(condition.holding),
            "mirrored": int(mirrored),
            # Where it can be, the first refusal comes with a send pending.
            "first_refusal": min(2, max(1, len({send.batch for send in sends})))
            * condition.refuses,
        }
        if condition.copies:
            undo.enter_context(Tap(path.guest, path.device)).reject_everything()
        device = path.device
        if mirrored:
            path.guest.require("DUMMY", "NET_CLS_MATCHALL", "NET_ACT_MIRRED")
            path.sender.configure([f"ip link add {_MIRROR} up type dummy"])
            device = Device(path.sender, _MIRROR)
            undo.callback(device.delete)
        undo.callback(path.remove_holds)
        if mirrored:
            path.gate(path.device).mirror(device)
        if condition.holding:
            options |= _gate_options(path, path.gate(device))
        yield options
    finally:
        if not path.guest.agent.channel.lost:
            undo.close()


def _probes(path: NetworkPath) -> Iterator[Socket]:
    """A pair of sockets for the watcher's barrier."""
    stations = (path.sender_station, path.peer_station)
    ends = [inet_address(s.ipv4, port) for s, port in zip(stations, PROBE_PORTS, strict=True)]
    for namespace, (own, other) in zip((path.sender, path.peer), (ends, ends[::-1]), strict=True):
        sock = namespace.socket()
        sock.queue_option(socket.SOL_SOCKET, socket.SO_PRIORITY, ALWAYS_PASSES)
        sock.queue_bind(own)
        sock.process.post("connect", sock.fd, other, len(other))
        yield sock


def _gate_options(path: NetworkPath, gate: Gate) -> dict[str, object]:
    calls = {
        "catch": gate.lane_call(Lane.FIRST),
        "pass": gate.lane_call(Lane.BYPASS),
        "mark": gate.plug_call(Lane.FIRST, BUFFER),
        "release": gate.plug_call(Lane.FIRST, RELEASE_ONE),
        "limit": gate.plug_call(Lane.FIRST, LIMIT),
    }
    for name in ("pass", "mark"):
        path.guest.agent.call("sendto", *calls[name])
    messages = {name: call[1] for name, call in calls.items()}
    options: dict[str, object] = {n: m.hex() for n, m in messages.items() if isinstance(m, bytes)}
    return options | {"gate": gate.descriptor}
