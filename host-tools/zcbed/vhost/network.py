"""The namespace behind a backend: a bridge with a port for each route.

A tap is a port of the bridge, and a macvtap sits on top of it. Each kind has a namespace of its
own, because a macvtap makes the bridge promiscuous, and a promiscuous bridge clones what it
forwards.
"""

import errno
import functools
import itertools
import weakref
from typing import Literal

from zcbed.guest.arguments import Out
from zcbed.guest.guest import Guest
from zcbed.guest.namespace import Namespace
from zcbed.net.device import Device
from zcbed.net.hold import Gate
from zcbed.net.openvswitch import Switch
from zcbed.vhost import links
from zcbed.vhost.backends import Backend, TapMode, open_macvtap, open_tap
from zcbed.vhost.routes import (
    BEHIND_SWITCH,
    BEYOND,
    LOCAL,
    LOCAL_ADDRESSES,
    SECOND_SINK,
    SINK,
    SWITCH,
    TAP_MTU,
    WIRE,
    Route,
)

BackendKind = Literal["tap", "macvtap"]

_FEATURES = ("VHOST_NET", "TUN", "BRIDGE", "DUMMY", "NET_SCH_PRIO", "NET_SCH_PLUG")
_FORWARDING = "3"
_WIRE_HEADER = 10
_VLAN_TYPE = b"\x81\x00"

_networks: weakref.WeakKeyDictionary[Guest, dict[BackendKind, "Network"]]
_networks = weakref.WeakKeyDictionary()


def shared_network(guest: Guest, kind: BackendKind) -> "Network":
    """Building one takes longer than ten tests, so it lasts as long as its guest."""
    networks = _networks.setdefault(guest, {})
    if kind not in networks:
        networks[kind] = Network(weakref.proxy(guest), kind)
    return networks[kind]


class Network:
    def __init__(self, guest: Guest, kind: BackendKind) -> None:
        guest.require(*_FEATURES, *(("MACVLAN", "MACVTAP") if kind == "macvtap" else ()))
        self.kind = kind
        self.namespace = Namespace(guest.agent, f"vhost-{kind}")
        self.bridge = self.device("bridge0")
        self.local = self.bridge if kind == "tap" else self.device("local")
        """The device that has the host's addresses."""
        self._guest = guest
        self._names = (f"{kind}{number}" for number in itertools.count())
        self._gates: dict[str, Gate] = {}
        self._built: set[Route] = set()
        self.namespace.set_sysctl("net.ipv4.ip_forward", 1)
        for devices in ("all", "default"):
            self.namespace.set_sysctl(f"net.ipv4.conf.{devices}.send_redirects", 0)
        if guest.exists("/proc/sys/net/ipv6"):
            # With no link-local address, no device sends anything of its own.
            self.namespace.set_sysctl("net.ipv6.conf.default.addr_gen_mode", 1)
        self.wire = open_tap(self.device(WIRE.name), _WIRE_HEADER)
        self.wire.accept_offloads()
        self._build_bridge()
        self.backend = self.new_backend()
        if kind == "tap":
            for option in ("learning", "unicast_flood"):
                guest.write(f"{self.backend.device.sysfs}/brport/{option}", "0")

    def device(self, name: str) -> Device:
        return Device(self.namespace, name)

    @functools.cached_property
    def switch(self) -> Switch:
        """Open vSwitch between the bridge and the wire."""
        self.build(BEHIND_SWITCH)
        return Switch(self._guest, self.device(SWITCH.name), BEHIND_SWITCH.name)

    def new_backend(
        self, header_size: int = 12, mode: TapMode = TapMode.PLAIN, lower: Device | None = None
    ) -> Backend:
        name = next(self._names)
        if self.kind == "macvtap":
            lower = lower or self.bridge
            lower.namespace.configure(
                [f"ip link add {name} link {lower.name} up type macvtap mode bridge"]
            )
            return open_macvtap(Device(lower.namespace, name), header_size)
        backend = open_tap(self.device(name), header_size, mode)
        links.enslave(backend.device, self.bridge)
        self.set_up(backend.device, True)
        return backend

    def set_up(self, backend: Device, up: bool) -> None:
        links.set_up(backend, up)
        if up and self.kind == "tap":
            self._await_forwarding(backend)

    def build(self, route: Route) -> None:
        if route in self._built:
            return
        self._guest.require(*route.features)
        if route is SWITCH:
            _ = self.switch  # It makes the port's device.
        self._configure(_commands(route))
        if route.port:
            self._await_forwarding(self.device(route.name))
        self._built.add(route)

    def gate(self, route: Route) -> Gate:
        self.build(route)
        if route.name not in self._gates:
            self._gates[route.name] = Gate(self.device(route.name))
        return self._gates[route.name]

    def read_wire(self, expected: int = 0) -> list[bytes]:
        """Take what has come out on the wire, less virtio headers and VLAN tags."""
        agent, frames = self.namespace.agent, []
        while True:
            buffers = [Out(1 << 17, counted=True) for _ in range(expected + 1)]
            reads = [agent.submit("read", self.wire.fd, out, out.size) for out in buffers]
            for read, out in zip(reads, buffers, strict=True):
                if read.status() != -errno.EAGAIN:
                    frame = out.data[_WIRE_HEADER : read.result()]
                    frames.append(frame[:12] + frame[16:] if frame[12:14] == _VLAN_TYPE else frame)
            if reads[-1].status() < 0:
                return frames
            expected = 16

    def transmitted(self) -> dict[str, tuple[int, int]]:
        """The packets and bytes that each device has sent."""
        lines = self.namespace.enter().read_file("/proc/self/net/dev").splitlines()[2:]
        rows = (line.replace(":", " ").split() for line in lines)
        return {row[0]: (int(row[10]), int(row[9])) for row in rows}

    def _build_bridge(self) -> None:
        local, routes = self.local.name, (WIRE, SINK, SECOND_SINK)
        lines = [
            "ip link add bridge0 type bridge mcast_snooping 0",
            f"ip link set wire mtu {TAP_MTU} txqueuelen 4096",
            *(line for route in routes for line in _commands(route)),
            "ip link set wire type bridge_slave flood on",
            "ip link set bridge0 arp off up",
        ]
        if self.kind == "macvtap":
            lines.append("ip link add local link bridge0 type macvlan mode bridge")
        lines += [
            f"ip link set {local} address {LOCAL.mac.hex(':')} arp off up",
            f"ip address add {LOCAL_ADDRESSES[4]}/24 dev {local}",
            f"ip neighbour replace {BEYOND} lladdr {WIRE.mac.hex(':')} dev {local}",
        ]
        if self._guest.exists("/proc/sys/net/ipv6"):
            lines.append(f"ip address add {LOCAL_ADDRESSES[6]}/64 dev {local} nodad")
        self._configure(lines)
        for route in routes:
            self._await_forwarding(self.device(route.name))
        self._built.update(routes)

    def _configure(self, lines: list[str]) -> None:
        """In few processes: the other tools only need the devices that `ip` makes."""
        self.namespace.configure(sorted(lines, key=lambda line: not line.startswith("ip ")))

    def _await_forwarding(self, port: Device) -> None:
        self._guest.patience.until(
            lambda: self._guest.read(f"{port.sysfs}/brport/state").strip() == _FORWARDING,
            f"the bridge does not forward on {port.name}",
        )


def _commands(route: Route) -> list[str]:
    port = [
        f"ip link set {route.name} master bridge0 up",
        f"ip link set {route.name} type bridge_slave flood off",
        f"bridge fdb add {route.mac.hex(':')} dev {route.name} master static",
    ]
    return [*route.setup, *port] if route.port else [*route.setup]
