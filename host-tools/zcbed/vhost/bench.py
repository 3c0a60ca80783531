"""All that one test does with vhost-net, and the audit that follows it."""

import collections
import socket
from collections.abc import Sequence
from typing import Any

from zcbed.errors import KernelFailure, MissingFeature, ZcbedError
from zcbed.guest.checks import Checks
from zcbed.guest.guest import Guest
from zcbed.guest.process import BackgroundCall, Process, Worker
from zcbed.guest.sockets import Socket, inet_address
from zcbed.net.capture import ETH_P_ALL, Tap
from zcbed.net.device import Device
from zcbed.net.hold import Gate, Hold, Lane
from zcbed.vhost import links
from zcbed.vhost.backends import UNLIMITED, Backend, TapMode
from zcbed.vhost.device import VhostDevice
from zcbed.vhost.frames import UDP_PORT, Frame
from zcbed.vhost.ledger import Ledger, Sent, listing
from zcbed.vhost.network import BackendKind, shared_network
from zcbed.vhost.ring import Ring, RingOptions
from zcbed.vhost.routes import LOCAL_ADDRESSES, SINK, WIRE, Route
from zcbed.zerocopy.trial import Trial

ZEROCOPY_ON = "vhost_net.experimental_zcopytx=1"

_PARAMETER = "/sys/module/vhost_net/parameters/experimental_zcopytx"
_SO_RCVBUFFORCE = 33
_SECONDS_AFTER_FAILURE = 1.0


def check_mode(guest: Guest, *, zerocopy: bool) -> None:
    """Refuse a guest in which a test of this mode would mean nothing."""
    guest.require("VHOST_NET")
    if zerocopy and not guest.exists(_PARAMETER):
        raise MissingFeature("the kernel's vhost-net has no experimental_zcopytx")
    if not zerocopy and "experimental_zcopytx" in guest.read("/proc/cmdline"):
        raise ZcbedError("this test is about the default of experimental_zcopytx: do not append it")


class Bench:
    def __init__(self, trial: Trial, kind: BackendKind) -> None:
        self.guest = trial.guest
        self.network = shared_network(self.guest, kind)
        self.backend = self.network.backend
        self.ledger = Ledger()
        self._trial = trial
        self._rings: list[Ring] = []
        self._holds: list[Hold] = []
        self._backends: list[Backend] = []
        self._devices: list[Device] = []
        self._sockets: list[Socket] = []
        self._gates: list[Gate] = []
        self._transmitted = self.network.transmitted()
        self._sound = False

    def ring(
        self,
        backend: Backend | None = None,
        *,
        owner: Process | None = None,
        device: VhostDevice | None = None,
        **options: Any,
    ) -> Ring:
        """A ring with the fields of `RingOptions`, on a newly opened device unless given one."""
        device = device or VhostDevice(owner or self.guest.agent)
        parts = (self._trial.memory, self.network, self.ledger)
        self._rings.append(Ring(device, backend or self.backend, RingOptions(**options), *parts))
        return self._rings[-1]

    def new_backend(
        self, header_size: int = 12, mode: TapMode = TapMode.PLAIN, lower: Device | None = None
    ) -> Backend:
        """One that the test may change or destroy. Of `backend`, only the send buffer is reset."""
        self._backends.append(self.network.new_backend(header_size, mode, lower))
        self._devices.append(self._backends[-1].device)
        return self._backends[-1]

    def packet_backend(self) -> Backend:
        """A packet socket that sends to the wire."""
        wire = self.network.wire.device
        return Backend(wire, int(self.packet_socket(wire, 0).fd), header_size=0)

    def new_dummy(self, **offloads: bool) -> Device:
        """A device that is not on the bridge."""
        device = self.network.device("lower")
        self.network.namespace.configure(["ip link add lower up type dummy"])
        self._devices.append(device)
        device.set_offloads(**offloads)
        return device

    def hold(self, where: Route | Device = WIRE) -> Hold:
        if isinstance(where, Route):
            gate = self.network.gate(where)
        else:
            gate = Gate(where)
            self._gates.append(gate)
        self._holds.append(Hold(gate, Lane.FIRST, self.guest.timeline))
        return self._holds[-1]

    def await_held(self, hold: Hold, packets: int) -> None:
        self.guest.patience.until(
            lambda: hold.packets() == packets,
            lambda: f"{hold.packets()} packets are at the hold, not {packets}",
        )

    def shared(self, ring: Ring, frames: Sequence[Frame]) -> list[int]:
        """Send frames into a hold, and return the positions of those that vhost did not copy."""
        ring.drain()
        with self.hold(frames[-1].to) as hold:
            sent = ring.send(*frames)
            self.await_held(hold, len(frames))
            ring.rewrite()
            positions = [position for position, each in enumerate(sent) if not each.returned]
        ring.drain()
        return positions

    def passes_shared(self, ring: Ring, hold: Hold, frame: Frame) -> bool:
        """Let one frame through a hold that stays, and say whether it was shared there."""
        [sent] = ring.send(frame)
        shared = not sent.returned
        hold.mark()
        hold.release_marked()
        ring.wait_for([sent])
        return shared

    def backs_off(self, ring: Ring) -> bool:
        """Whether vhost has counted a copy. Only a ring's first 64 packets can tell."""
        return not self.shared(ring, [Frame(to=SINK)])

    def arrived(self) -> list[Sent]:
        """Wait for all that is due on the wire, and return it in the order of its arrival."""
        self.guest.patience.until(
            lambda: not self._read_wire().missing_on_wire(),
            lambda: f"{listing(self.ledger.missing_on_wire())} never reached the wire",
        )
        return self.ledger.arrived

    def arrived_up_to(self, last: Sent) -> list[Sent]:
        """Wait for one frame alone, which earlier ones on its route cannot come after."""
        self.guest.patience.until(
            lambda: last in self._read_wire().arrived, f"{last} never reached the wire"
        )
        return self.ledger.arrived

    def copied_bytes(self) -> list[int]:
        """For each frame on the wire, how much of it a rewrite did not reach."""
        return [sent.copied_bytes(sent.arrivals[0]) for sent in self.arrived()]

    def wire(self, count: int) -> list[bytes]:
        """Wait for so many frames, on a route that changes them."""
        self.guest.patience.until(
            lambda: len(self._read_wire().wire) >= count,
            lambda: f"{len(self.ledger.wire)} frames reached the wire, not {count}",
        )
        return self.ledger.wire

    def packet_socket(self, device: Device, protocol: int = ETH_P_ALL) -> Socket:
        self._sockets.append(Tap(self.guest, device, protocol))
        return self._sockets[-1]

    def udp_socket(self, version: int = 4) -> Socket:
        """The receiver of UDP frames for the host, with room for hundreds of them."""
        if version == 6:
            self.guest.require("IPV6")
        sock = self.network.namespace.socket(socket.AF_INET6 if version == 6 else socket.AF_INET)
        self._sockets.append(sock)
        sock.queue_option(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 8 << 20)
        sock.queue_bind(inet_address(LOCAL_ADDRESSES[version], UDP_PORT))
        return sock

    def waits(self, call: BackgroundCall) -> bool:
        """Whether a call sleeps for good, rather than for its turn with vhost's worker."""
        self.guest.patience.until(
            lambda: call.done() or self._nothing_else_runs(), "the guest never becomes idle"
        )
        return call.blocks()

    def audit(self, check: Checks) -> None:
        for hold in self._holds:
            hold.release()
        for ring in self._rings:
            if _alive(ring):
                ring.audit(check)
        self.arrived()
        self.guest.patience.until(lambda: not self._uncounted(), self._uncounted)
        self._sound = True

    def dispose(self) -> None:
        """Holds and readers go first, since closing the device waits for every frame."""
        for hold in self._holds:
            hold.release()
        for sock in self._sockets:
            sock.close()
        for ring in filter(_alive, self._rings):
            if ring.device.waiting:
                self._finish(ring.device.waiting)
            if ring.device.open:
                self._finish(ring.close())
        for backend in self._backends:
            backend.close()
        for gate in self._gates:
            gate.remove()
        for device in filter(links.exists, reversed(self._devices)):
            links.delete(device)
        self.backend.set_send_buffer(UNLIMITED)
        self.network.wire.drop_egress(False)
        for frame in self.network.read_wire():
            if self._sound:
                self.ledger.saw(frame)

    def _finish(self, call: BackgroundCall) -> None:
        """A call that stays blocked costs the guest, which must not take long to find out."""
        channel = call.process.channel
        if self._sound:
            call.finish()
        elif call.returned is None and not channel.arrived(call.tag, _SECONDS_AFTER_FAILURE):
            raise KernelFailure(f"{call.name} on /dev/vhost-net is still blocked")

    def _read_wire(self) -> Ledger:
        for frame in self.network.read_wire(len(self.ledger.missing_on_wire())):
            self.ledger.saw(frame)
        return self.ledger

    def _uncounted(self) -> str:
        """Describe a dummy device whose counters disagree with what was sent to it."""
        sizes = collections.defaultdict(list)
        for sent in self.ledger.due():
            if sent.frame.to.counted:
                sizes[sent.frame.to.name].append(sent.frame.size)
        now = self.network.transmitted() if sizes else {}
        for name, due in sizes.items():
            packets, size = (a - b for a, b in zip(now[name], self._transmitted[name], strict=True))
            if (packets, size) != (len(due), sum(due)):
                return f"{name} got {packets} frames of {size} bytes, not {len(due)} of {sum(due)}"
        return ""

    def _nothing_else_runs(self) -> bool:
        self.guest.agent.post("sched_yield")
        return self.guest.read("/proc/loadavg").split()[3].startswith("1/")


def _alive(ring: Ring) -> bool:
    owner = ring.device.process
    return not isinstance(owner, Worker) or owner.alive
