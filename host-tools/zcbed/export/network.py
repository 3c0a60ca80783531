"""Namespaces, devices and holds as commands. What needs the host is an obstacle."""

import re
import shlex
import struct
from collections.abc import Callable, Iterable
from typing import Any

from zcbed.export import blame
from zcbed.export.literals import string
from zcbed.export.tape import TAPE, WIRE, leave_out, name_of, quietly, refuse, translates
from zcbed.export.values import WITNESS, Compared
from zcbed.guest import netlink
from zcbed.guest.guest import Guest
from zcbed.guest.namespace import Namespace
from zcbed.guest.patience import Patience
from zcbed.guest.process import Process
from zcbed.machine.features import FEATURE_MODULES
from zcbed.machine.qemu import Qemu
from zcbed.net import hold as holds
from zcbed.net import nic as nics
from zcbed.net.addresses import HASTY_PEER, PEER, SCRIPTED_PEER
from zcbed.net.device import Device
from zcbed.net.hold import Gate, Lane
from zcbed.net.path import NetworkPath
from zcbed.net.wire import Wire

_PLUG_ACTIONS = {
    holds.BUFFER: "block",
    holds.RELEASE_ONE: "release",
    holds.RELEASE_INDEFINITE: "release_indefinite",
}
_IFLA_ADDRESS, _IFLA_MASTER = 1, 10
_station_lines: set[str] = set()


def _needed_by(line: str) -> str | None:
    """A path has addresses for every test, and the program needs few of them."""
    if line not in _station_lines:
        return None
    for station in (SCRIPTED_PEER, HASTY_PEER):
        for address in (station.ipv4, station.ipv6):
            if f" {address} " in line:
                return f'"{re.escape(address)}"'
    return r"AF_INET6" if PEER.ipv6[:-1] in line else None


@translates(Namespace, "__init__")
def _namespace(make: Callable[[], None], namespace: Namespace, *_: object) -> None:
    quietly(make)
    TAPE.namespaces.append(name_of(namespace))


@translates(Namespace, "configure")
def _configure(_: object, namespace: Namespace, given: Iterable[str]) -> None:
    lines = list(given)
    quietly(lambda: namespace.configure(lines))
    # A path takes its NICs from the initial namespace.
    for line in [] if TAPE.in_setup and namespace.name is None else lines:
        TAPE.command(namespace, *shlex.split(line), needed_by=_needed_by(line))


@translates(Namespace, "run")
def _run(run: Callable[[], str], namespace: Namespace, *words: str, stdin: str = "") -> str:
    output = quietly(run)
    TAPE.command(namespace, *words, stdin=stdin)
    return output


@translates(Namespace, "set_sysctl")
def _sysctl(change: Callable[[], None], namespace: Namespace, name: str, value: object) -> None:
    quietly(change)
    if not name.startswith("net."):
        TAPE.obstacle(f"changes {name} for the whole machine")
    tcp = "SOCK_STREAM" if TAPE.in_setup and ".tcp_" in name else None
    TAPE.command(namespace, "sysctl", "-qw", f"{name}={value}", needed_by=tcp)


@translates(Process, "write_file")
def _write_file(write: Callable[[], None], _: Process, path: str, content: str | bytes) -> None:
    quietly(write)
    found = re.fullmatch(r"/run/netns/\.(.+)\.sys(/class/net/.+)", path)
    if not (found and isinstance(content, str)):
        TAPE.obstacle(f"writes to {path}, which is outside its namespaces")
        return
    script = f"echo {shlex.quote(content)} > {shlex.quote(f'/sys{found[2]}')}"
    TAPE.command(found[1], "sh", "-c", script)


@translates(Namespace, "sockets_in_use")
def _sockets(count: Callable[[], int], namespace: Namespace) -> int:
    words = ["ip", "netns", "exec", name_of(namespace), "awk", "{ exit $3 }", "/proc/net/sockstat"]
    return TAPE.look("sockets", f"status_of({string(shlex.join(words))})", quietly(count))


@translates(Guest, "require")
def _require(require: Callable[[], None], _: Guest, *options: str) -> None:
    quietly(require)
    TAPE.modules |= {FEATURE_MODULES[name]: None for name in options if name in FEATURE_MODULES}


@translates(NetworkPath, "_build")
def _build(build: Callable[[], None], path: NetworkPath) -> None:
    nic = path.topology.file.nic
    TAPE.nic_namespace = nic.namespace if nic else None
    if nic and nic.napi_tx is False:
        TAPE.obstacle("needs the testbed's probes to make its NIC free packets")
    with TAPE.setting_up():
        build()


@translates(NetworkPath, "_station")
def _station(station: Callable[[], list[str]], *_: object) -> list[str]:
    _station_lines.update(lines := station())
    return lines


@translates(NetworkPath, "barrier")
def _barrier(barrier: Callable[[], None], _: NetworkPath) -> None:
    quietly(barrier)
    TAPE.settle()


@translates(Patience, "reached")
def _reached(wait: Any, patience: Patience, condition: Callable[[], object], *more: Any) -> bool:
    """The comparisons of the last look say what the wait was for."""
    events, first = WITNESS.events, len(WITNESS.events)

    def look() -> object:
        del events[first:]
        return condition()

    reached = bool(wait.func(patience, look, *more))
    comparisons = [event for event in events[first:] if isinstance(event, Compared)]
    TAPE.unmet = None if reached else blame.opposite(comparisons)
    if reached and comparisons:
        TAPE.wait(*dict.fromkeys(each.truth for each in comparisons))
    elif reached:
        TAPE.settle()
    return reached


def _index(device: Device) -> int:
    TAPE.devices[index := int(quietly(lambda: _INDEX(device)))] = device.name
    return index


_INDEX = vars(Device)["index"].fget
Device.index = property(_index)  # type: ignore[assignment, method-assign]


@translates(Device, "change")
def _change(
    change: Callable[[], None],
    device: Device,
    attributes: netlink.Attributes,
    flags: int = 0,
    mask: int = 0,
) -> None:
    quietly(change)
    words = ["up" if flags else "down"] if mask else []
    for kind, data in attributes.items():
        if kind == _IFLA_ADDRESS:
            words += ["address", data.hex(":")]
        elif kind == _IFLA_MASTER:
            words += ["master", TAPE.devices[struct.unpack("I", data)[0]]]
        else:
            TAPE.obstacle(f"sets attribute {kind} of {device.name}, which `ip` cannot")
    TAPE.command(device.namespace, "ip", "link", "set", device.name, *words)


@translates(Device, "delete")
def _delete(delete: Callable[[], None], device: Device) -> None:
    quietly(delete)
    TAPE.command(device.namespace, "ip", "link", "delete", device.name)


def _qdisc(gate: Gate, verb: str, rest: str, **details: Any) -> None:
    device = gate._device
    TAPE.command(
        device.namespace, "tc", "qdisc", verb, "dev", device.name, *rest.split(), **details
    )


@translates(Gate, "__init__")
def _gate(make: Callable[[], None], gate: Gate, device: Device) -> None:
    quietly(make)
    bands = " ".join(map(str, holds.PRIOMAP))
    _qdisc(gate, "replace", f"root handle 1: prio priomap {bands}", needed_by=r" plug ")


@translates(Gate, "plug")
def _plug(plug: Callable[[], None], gate: Gate, lane: Lane, action: int) -> None:
    if new := lane not in gate._plugged:
        _qdisc(gate, "add", f"parent 1:{lane + 1} plug limit {holds.ROOM}")
    quietly(plug)
    if not (new and action == holds.BUFFER):  # A new plug holds already.
        _qdisc(gate, "change", f"parent 1:{lane + 1} plug {_PLUG_ACTIONS[action]}")


@translates(Gate, "limit")
def _limit(limit: Callable[[], None], gate: Gate, lane: Lane, size: int) -> None:
    quietly(limit)
    _qdisc(gate, "change", f"parent 1:{lane + 1} plug limit {size}")


@translates(Gate, "unplug", "remove")
def _unplug(remove: Callable[[], None], gate: Gate, lane: Lane | None = None) -> None:
    quietly(remove)
    _qdisc(gate, "delete", "root" if lane is None else f"parent 1:{lane + 1}")


@translates(Gate, "queue_length")
def _queue_length(length: Callable[[], int], gate: Gate, lane: Lane) -> int:
    device = gate._device
    show = ["tc", "-n", name_of(device.namespace), "-s", "qdisc", "show", "dev", device.name]
    command = f"{shlex.join(show)} parent 1:{lane + 1} | awk '/backlog/ {{ exit $3 + 0 }}'"
    return TAPE.look("held", f"status_of({string(command)})", quietly(length))


@translates(Wire, "frames", "packets", "wait")
def _look_at_the_wire(look: Callable[[], Any], wire: Wire, *_: object) -> Any:
    TAPE.saw_the_wire |= not wire._patience.auditing
    TAPE.unmet = None
    seen = quietly(look)
    TAPE.settle()
    return seen


leave_out(Namespace, "enter", "sysfs", "sysctl")
leave_out(NetworkPath, "_verify", "_probe")
leave_out(Device, "offload", "tx_ring_size", "channels")
leave_out(Guest, "check_health", "slab_objects", "pages_accounted_for")
leave_out(Wire, "clear")
leave_out(nics, "bind", "prepare_nics")
refuse(Wire, ["inject"], WIRE)
refuse(NetworkPath, ["_stall"], "needs a stalled tap")
refuse(NetworkPath, ["unbind_nic"], "takes a NIC from its driver")
refuse(Qemu, ["command"], "needs QEMU's monitor")
refuse(Namespace, ["start"], "runs a program in the background")
refuse(Namespace, ["close"], "deletes a namespace")
refuse(netlink, ["request"], "speaks netlink")
