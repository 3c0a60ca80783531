"""A topology, set up in a guest."""

import contextlib
import errno
import itertools
import select
import socket
import time
from collections.abc import Iterator

from zcbed.errors import MissingFeature, ZcbedError
from zcbed.guest.guest import Guest
from zcbed.guest.namespace import Namespace
from zcbed.guest.process import GuestError
from zcbed.guest.sockets import Socket, inet_address
from zcbed.kernel.arch import X86_64
from zcbed.machine.chips import E1000, E1000E, VIRTIO_NET
from zcbed.machine.fabric import Nic
from zcbed.machine.registers import Registers
from zcbed.net import addresses
from zcbed.net import nic as nics
from zcbed.net.addresses import ADDRESS_FAMILIES, LOCALHOST, PEER, SENDER, Station
from zcbed.net.device import Device
from zcbed.net.hold import Gate, Hold, Lane
from zcbed.net.openvswitch import Switch
from zcbed.net.relay import accepting_queue, relayed_taps, switched_device
from zcbed.net.topology import FAMILIES, Family, Host, Topology
from zcbed.net.wire import Wire

_SYSCTLS = {
    # No loss probes, and segment sizes that do not depend on how fast the host is.
    "net.ipv4.tcp_early_retrans": 0,
    "net.ipv4.tcp_min_tso_segs": 64,
    "net.ipv4.tcp_autocorking": 0,
    "net.ipv4.tcp_slow_start_after_idle": 0,
    "net.ipv4.tcp_no_metrics_save": 1,
    # Or the round-trip time decides how many packets TCP small queues let into a hold.
    "net.ipv4.tcp_pacing_ss_ratio": 0,
    "net.ipv4.tcp_pacing_ca_ratio": 0,
}
_IPV6_SYSCTLS = {
    # No traffic but the test's.
    "net.ipv6.conf.default.addr_gen_mode": 1,
    "net.ipv6.conf.default.accept_dad": 0,
    "net.ipv6.conf.default.accept_ra": 0,
    "net.ipv6.conf.default.mldv2_unsolicited_report_interval": 1,
}
# A slow host must not cause a retransmission, nor a delayed ACK a wait.
_ROUTE_OPTIONS = "rto_min 100s quickack 1 initcwnd 1000 initrwnd 1000"
_NEIGHBOURS = (PEER, addresses.SCRIPTED_PEER, addresses.HASTY_PEER)
_WATCHDOG_SECONDS = 5
_PROBE_PORT = 9000
_PROBE = b"zcbed probe"
_PROBE_LOST = "a plain datagram did not reach the peer"


class NetworkPath:
    """Leads from `sender` to `peer`, two namespaces of one guest; loopback has only one."""

    def __init__(self, guest: Guest, topology: Topology, wire: Wire) -> None:
        self.guest = guest
        self.topology = topology
        self.wire = wire if topology.file.nic else None
        self.nic: Nic | None = None
        self.router: Namespace | None = None
        self.tap_files: list[int] = []
        self.switch: Switch | None = None
        self.spoiled = False
        """Set by a test that changed the path for good. The next test gets a new one."""
        self._gates: dict[tuple[str | None, str], Gate] = {}
        self._holds: list[Hold] = []
        self._ports = itertools.cycle(range(20000, 30000))
        self._probes: dict[Family, tuple[Socket, Socket]] = {}
        self._device_is_held = False
        self._teardown = contextlib.ExitStack()
        try:
            self._build()
        except (ZcbedError, MissingFeature):
            self.close()
            raise

    @property
    def nic_device(self) -> Device:
        settings = self.topology.file.nic
        if settings is None:
            raise ZcbedError(f"the topology {self.topology.name} has no NIC")
        return Device(self._namespaces[settings.namespace], "eth0")

    @property
    def readable_on_wire(self) -> bool:
        return self.wire is not None and not self.topology.file.encrypted

    @property
    def least_shared(self) -> int:
        """The smallest payload that is always zerocopy: e1000 copies a frame to pad it to 60."""
        return 18 if self.nic and self.nic.model.chip == E1000 else 1

    def in_order(self, ids: list[int]) -> list[int]:
        """The ids as they came, or sorted if the NIC's driver does not free packets in order."""
        return ids if self.nic is None or self.nic.model.chip.frees_in_order else sorted(ids)

    def new_port(self) -> int:
        return next(self._ports)

    def held(self, lane: Lane = Lane.FIRST, device: Device | None = None) -> Hold:
        """Hold a lane's packets in front of the sender's device, or of another one."""
        self._holds.append(Hold(self.gate(device or self.device), lane, self.guest.timeline))
        return self._holds[-1]

    def gate(self, device: Device) -> Gate:
        """The device's own, until the test ends."""
        self.guest.require("NET_SCH_PRIO", "NET_SCH_PLUG")
        key = (device.namespace.name, device.name)
        if key not in self._gates:
            self._gates[key] = Gate(device)
        return self._gates[key]

    @contextlib.contextmanager
    def device_stalled(self) -> Iterator[None]:
        """Stop the NIC from taking buffers off its ring, though it may copy one more frame."""
        self.guest.agent.sync()
        self._stall(True)
        start = time.monotonic()
        self.guest.timeline.append("stall the device")
        self._device_is_held = True
        try:
            yield
            self.guest.agent.sync()
        finally:
            self._resume_device()
            if time.monotonic() - start > _WATCHDOG_SECONDS:
                self._check_watchdog()
        # The tap wakes nobody when its limit rises. Any event makes QEMU look again.
        self.guest.agent.sync()

    @contextlib.contextmanager
    def nic_unplugged(self) -> Iterator[None]:
        """Take the NIC out of the machine. Afterwards a new one is in its slot, and bound."""
        guest, nic = self.guest, self._own_nic()
        if guest.kernel.architecture is not X86_64:
            raise MissingFeature("only QEMU's x86_64 machine can unplug a NIC")
        guest.require("HOTPLUG_PCI_ACPI")
        qemu, bound = guest.qemu, f"/sys/bus/pci/devices/{nic.pci_address}/driver"

        def in_machine() -> bool:
            children = qemu.command("qom-list", path="/machine/peripheral")
            return nic.name in (child["name"] for child in children)

        qemu.command("device_del", id=nic.name)
        guest.patience.until(lambda: not in_machine(), "the guest does not let go of the NIC")
        try:
            yield
        finally:
            # The human monitor takes the properties as text, as the command line does.
            device = ",".join(f"{key}={value}" for key, value in guest.fabric.device(nic).items())
            line = {"command-line": f"device_add {device}"}
            if refusal := qemu.command("human-monitor-command", **line):
                raise ZcbedError(f"QEMU did not add the NIC again: {refusal}")
            guest.patience.until(lambda: guest.exists(bound), "the new NIC is not found")

    def set_link(self, up: bool) -> None:
        """Plug or pull the NIC's cable."""
        self.guest.qemu.command("set_link", name=self._own_nic().name, up=up)
        self._announce_link()

    def unbind_nic(self) -> None:
        nics.unbind(self.guest, self._own_nic())

    def resize_ring(self, size: int) -> None:
        nics.resize_ring(self.guest, self._own_nic(), self.nic_device, size)

    @contextlib.contextmanager
    def firewall(self, *rules: str, family: str = "inet", kind: str = "filter") -> Iterator[None]:
        """Apply nftables rules to all that the sender sends, in a chain of this kind."""
        self.guest.require("NF_TABLES")
        chain = "\n".join((f"type {kind} hook output priority 0", *rules))
        table = f"table {family} zcbed {{\nchain out {{\n{chain}\n}}\n}}\n"
        self.sender.run("nft", "-f", "-", stdin=table)
        try:
            yield
        finally:
            self.sender.run("nft", "flush", "ruleset")

    def barrier(self) -> None:
        """Return once whatever the packets so far set off has happened, held ones aside."""
        if self._device_is_held:
            self.guest.agent.sync()
            self._registers().interrupt()
            self.guest.qemu.command("query-status")
            self.guest.agent.sync()
            return
        # A probe overtakes what waits in another CPU's queues.
        for _ in self.guest.on_each_cpu():
            if not self._probe("ipv4", self.guest.patience.allowance(_PROBE_LOST)):
                raise self.guest.patience.expired(_PROBE_LOST)
        if self.nic and self.nic.model.chip != VIRTIO_NET:
            # Their interrupts are moderated, so the peer's can come first.
            self.guest.patience.until(
                lambda: not any(self._of_each_queue("byte_queue_limits/inflight")),
                "the driver does not free what the NIC has sent",
            )

    def nudge(self) -> None:
        """Without napi_tx, virtio-net frees what it has sent only when it next sends."""
        settings = self.topology.file.nic
        if settings and settings.napi_tx is False and not self.spoiled:
            self.barrier()  # The device has used every earlier buffer.
            self.barrier()

    def release_holds(self) -> None:
        """End those that a test has left in place."""
        self._resume_device()
        while self._holds:
            self._holds.pop().release()

    def remove_holds(self, *, settle: bool = False) -> None:
        """A device drops packets while its qdisc changes; with `settle`, none is under way."""
        if settle and self._gates and not self.spoiled:
            self.barrier()
        while self._gates:
            self._gates.popitem()[1].remove()

    def close(self) -> None:
        nic = self.topology.file.nic
        if nic and nic.napi_tx is False and self._probes and not self.spoiled:
            nics.reap_ring(self.nic_device)
        self._teardown.close()
        self.guest.agent.sync()

    def _own_nic(self) -> Nic:
        if self.nic is None:
            raise ZcbedError(f"the topology {self.topology.name} has no NIC")
        return self.nic

    def _of_each_queue(self, name: str) -> list[int]:
        """Read a counter of the NIC's transmit queues, if they exist and have it."""
        files = (f"{self.nic_device.sysfs}/queues/tx-{n}/{name}" for n in itertools.count())
        return [int(self.guest.read(f)) for f in itertools.takewhile(self.guest.exists, files)]

    def _stall(self, stalled: bool) -> None:
        nic, settings = self._own_nic(), self.topology.file.nic
        assert settings
        # By the topology's chip: its tests are not written for one that stands in for it.
        chip = settings.hardware.chip
        if chip == VIRTIO_NET:
            self.guest.fabric.stall(nic, stalled)
        elif not chip.transmit_interrupt:
            raise MissingFeature(f"{chip.name} cannot be made to hold its ring")
        elif stalled:
            self._registers().stop_transmitter()
        else:
            self._registers().resume_transmitter()

    def _registers(self) -> Registers:
        guest = self.guest
        return Registers(guest.qemu, guest.fabric.qtest, self._own_nic(), guest.kernel.arch)

    def _announce_link(self) -> None:
        if self.nic and self.nic.model.chip == E1000E:
            self._registers().announce_link()

    def _check_watchdog(self) -> None:
        """An Intel driver rightly resets a NIC that is silent for long, and drops what it held."""
        if self._own_nic().model.chip != VIRTIO_NET and any(self._of_each_queue("tx_timeout")):
            self.spoiled = True
            raise ZcbedError("the hold outlasted the driver's watchdog; is the host overloaded?")

    def _resume_device(self) -> None:
        if self.nic and self._device_is_held:
            self._device_is_held = False
            self._stall(False)
            self.guest.timeline.append("resume the device")

    def _build(self) -> None:
        guest, file = self.guest, self.topology.file
        guest.require(*file.needs, *file.loads)
        self.families = FAMILIES if guest.has("IPV6") else FAMILIES[:1]
        if guest.has("IPV6"):
            guest.require("IPV6")

        loopback = file.sender.device == "lo"
        self._namespaces: dict[str, Namespace] = {}
        self.sender = self._add_namespace("sender")
        self.router = self._add_namespace("router") if file.router else None
        self.peer = self.sender if loopback else self._add_namespace("peer")
        self.device = Device(self.sender, file.sender.device)
        self.sender_station, self.peer_station = (LOCALHOST,) * 2 if loopback else (SENDER, PEER)

        if file.nic:
            self.nic = guest.fabric.sender(file.nic.hardware)
            for nic, napi_tx in ((self.nic, file.nic.napi_tx), (guest.fabric.peer, None)):
                nics.bind(guest, nic, napi_tx)
                self._teardown.callback(nics.unbind, guest, nic)
            moves = [f"eth0 netns {file.nic.namespace}", "eth1 netns peer name eth0"]
            guest.initial_namespace.configure(f"ip link set {move}" for move in moves)

        if file.relay == "tun":
            self.tap_files = self._teardown.enter_context(
                relayed_taps(guest, self.sender, self.peer)
            )
        elif file.relay == "nfqueue":
            self._teardown.enter_context(accepting_queue(guest, self.sender))
        elif file.relay == "openvswitch":
            self.switch = self._teardown.enter_context(switched_device(guest, self.device))

        own = [] if loopback else self._station(file.sender, SENDER, *_NEIGHBOURS)
        self.sender.configure(["ip link set lo up mtu 1500", *file.sender.setup, *own])
        if self.router and file.router:
            self.router.configure(file.router.setup)
        if not loopback:
            self.peer.configure([*file.peer.setup, *self._station(file.peer, PEER, SENDER)])
        if file.nic:
            nics.apply_settings(guest, self._own_nic(), self.nic_device, file.nic)
        self._verify()

    def _add_namespace(self, name: str) -> Namespace:
        namespace = self._teardown.enter_context(self.guest.namespace(name))
        for key, value in (_SYSCTLS | (_IPV6_SYSCTLS if "ipv6" in self.families else {})).items():
            namespace.set_sysctl(key, value)
        self._namespaces[name] = namespace
        return namespace

    def _station(self, host: Host, own: Station, *others: Station) -> list[str]:
        device, mtu = host.device, f" mtu lock {host.path_mtu}" if host.path_mtu else ""
        lines = [f"link set {device} address {own.mac} up"]
        for family in self.families:
            no_dad = " nodad noprefixroute" if family == "ipv6" else ""
            lines.append(f"address add {own.address(family)} dev {device}{no_dad}")
            for other in others:
                address = other.address(family)
                options = "rto_min 10ms" if other == addresses.HASTY_PEER else _ROUTE_OPTIONS
                lines.append(f"route add {address} dev {device} {options}{mtu}")
                # A stray packet may have made the kernel look for this neighbour already.
                lines.append(f"neighbor replace {address} lladdr {other.mac} dev {device}")
        return [f"ip {line}" for line in lines]

    def _verify(self) -> None:
        """Wait for the links, and see that data arrives: a dropped packet reports zerocopy."""
        for family in self.families:
            near, far = (side.socket(ADDRESS_FAMILIES[family]) for side in (self.sender, self.peer))
            self._probes[family] = near, far
            for sock, port in ((near, _PROBE_PORT + 1), (far, _PROBE_PORT)):
                self._teardown.callback(sock.close)
                sock.queue_option(socket.SOL_SOCKET, socket.SO_PRIORITY, Lane.BYPASS)
                if family == "ipv6":
                    sock.queue_option(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                sock.queue_bind(inet_address("0.0.0.0" if family == "ipv4" else "::", port))
        if self.wire:
            self.wire.clear()
        for family, backwards in itertools.product(self.families, (False, True)):
            if not self.guest.patience.reached(lambda: self._crosses(family, backwards)):  # noqa: B023
                raise ZcbedError(f"plain {family} datagrams do not cross {self.topology.source}")
        if self.wire:
            in_clear = any(_PROBE in frame.data for frame in self.wire.frames())
            if in_clear == self.topology.file.encrypted:
                how = "in clear" if in_clear else "encrypted, or not at all"
                raise ZcbedError(f"datagrams cross the NIC of {self.topology.source} {how}")

    def _crosses(self, family: Family, backwards: bool) -> bool:
        if not (arrived := self._probe(family, 0.02, backwards)):
            self._announce_link()
        return arrived

    def _probe(self, family: Family, seconds: float, backwards: bool = False) -> bool:
        source, target = self._probes[family][:: -1 if backwards else 1]
        station = self.sender_station if backwards else self.peer_station
        data = b"%s %d" % (_PROBE, self.new_port())
        try:
            source.send(data, 0, inet_address(station.address(family), _PROBE_PORT + backwards))
        except GuestError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.ENETUNREACH, errno.EHOSTUNREACH):
                raise
        while True:
            target.queue_wait(select.POLLIN, seconds)
            message = target.receive()
            if message is None or message.data == data:
                return message is not None
