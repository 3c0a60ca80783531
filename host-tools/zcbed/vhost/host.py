"""All that one test does with vhost-net, and the audit that follows it."""

import contextlib
import operator
import socket
import struct
from collections.abc import Sequence
from typing import Any

from zcbed.errors import MissingFeature, ZcbedError
from zcbed.guest.checks import Checks
from zcbed.guest.process import BackgroundCall, GuestError, Process
from zcbed.guest.sockets import Socket, inet_address
from zcbed.net.capture import ETH_P_ALL, Tap
from zcbed.net.device import Device
from zcbed.net.hold import Gate, Hold, Lane
from zcbed.vhost import links
from zcbed.vhost.backends import UNLIMITED, Backend, TapMode
from zcbed.vhost.device import VhostDevice
from zcbed.vhost.frames import UDP_PORT, Frame
from zcbed.vhost.ledger import Ledger, Sent, listing, write_off
from zcbed.vhost.network import BackendKind, shared_network
from zcbed.vhost.ring import Ring
from zcbed.vhost.routes import BEYOND, LOCAL_ADDRESSES, SINK, WIRE, Route
from zcbed.zerocopy.abi import SO_RCVBUFFORCE, TCP_REPAIR
from zcbed.zerocopy.sender import Sender
from zcbed.zerocopy.trial import Trial

ZEROCOPY_ON = "vhost_net.experimental_zcopytx=1"

_PARAMETER = "/sys/module/vhost_net/parameters/experimental_zcopytx"
_TCP_REPAIR_WINDOW, _REPAIR_OFF_SILENTLY, _WINDOW = 29, -1, 65535
_SECONDS_IF_LOST = 1.0


class VhostHost:
    def __init__(self, trial: Trial, kind: BackendKind, *, zerocopy: bool) -> None:
        self.guest = guest = trial.guest
        guest.require("VHOST_NET")
        if zerocopy and not guest.exists(_PARAMETER):
            raise MissingFeature("the kernel's vhost-net has no experimental_zcopytx")
        if not zerocopy and "experimental_zcopytx" in guest.read("/proc/cmdline"):
            raise ZcbedError("this test needs experimental_zcopytx's default: do not append it")
        self.network = shared_network(self.guest, kind)
        self.backend = self.network.backend
        self.ledger = Ledger()
        self._trial = trial
        self._rings: list[Ring] = []
        self._holders = contextlib.ExitStack()
        """Ends all that may keep a frame: holds, and sockets that nobody reads."""
        self._transmitted = self.network.transmitted()
        trial.audited(self)

    def open(self, owner: Process | None = None) -> VhostDevice:
        return VhostDevice(owner or self.guest.agent)

    def ring(
        self, backend: Backend | None = None, *, device: VhostDevice | None = None, **options: Any
    ) -> Ring:
        """A ring with the options of `Ring`, on a newly opened device unless given one."""
        device, backend = device or self.open(), backend or self.backend
        self._rings.append(Ring(self._trial, self.network, self.ledger, device, backend, **options))
        return self._rings[-1]

    def new_backend(
        self, header_size: int = 12, mode: TapMode = TapMode.PLAIN, lower: Device | None = None
    ) -> Backend:
        """One that the test may change or destroy. Of `backend`, only the send buffer is reset."""
        backend = self.network.new_backend(header_size, mode, lower)
        self._trial.defer(_delete, backend.device)
        return self._trial.keep(backend)

    def packet_backend(self) -> Backend:
        """A packet socket that sends to the wire."""
        wire = self.network.wire.device
        return Backend(wire, int(self.packet_socket(wire, 0).fd), header_size=0)

    def sender(self, kind: int) -> Sender:
        """A socket of the host, connected to the wire. Nothing there acknowledges TCP."""
        sock = self.network.namespace.socket(socket.AF_INET, kind)
        sender = self._trial.audited(Sender(self.guest, self._trial.memory, sock, socket.AF_INET))
        if stream := kind == socket.SOCK_STREAM:
            sock.queue_option(socket.IPPROTO_TCP, TCP_REPAIR, 1)
        sock.queue_connect(inet_address(BEYOND, UDP_PORT))
        if stream:
            windows = struct.pack("5I", 0, _WINDOW, _WINDOW, _WINDOW, 0)
            sock.queue_option(socket.IPPROTO_TCP, _TCP_REPAIR_WINDOW, windows)
            sock.queue_option(socket.IPPROTO_TCP, TCP_REPAIR, _REPAIR_OFF_SILENTLY)
            sock.reset_on_close()
            self._holders.callback(lambda: None if sock.closed else sender.disconnect())
        return sender

    def hold(self, where: Route | Device = WIRE) -> Hold:
        if isinstance(where, Route):
            gate = self.network.gate(where)
        else:
            gate = Gate(where)
            self._trial.defer(gate.remove)
        return self._holders.enter_context(Hold(gate, Lane.FIRST, self.guest.timeline))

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

    def backs_off(self, ring: Ring) -> bool:
        """Whether vhost has counted a copy. Only a ring's first 64 packets can tell."""
        return not self.shared(ring, [Frame(to=SINK)])

    def arrived(self) -> list[Sent]:
        """Wait for all that is due on the wire, and return it in the order of its arrival."""
        try:
            self.guest.patience.until(
                lambda: not self._read_wire().missing_on_wire(),
                lambda: f"{listing(self.ledger.missing_on_wire())} never reached the wire",
            )
        finally:
            write_off(self.ledger.missing_on_wire())
        return self.ledger.arrived

    def lost_before(self, last: Sent) -> list[Sent]:
        """Wait for one frame alone, and write off those that had to be on the wire before it."""
        self.guest.patience.until(
            lambda: last not in self._read_wire().missing_on_wire(),
            f"{last} never reached the wire",
        )
        return write_off([s for s in self.ledger.missing_on_wire() if s.serial < last.serial])

    def copied_bytes(self) -> list[int]:
        """For each frame on the wire, how much of it a rewrite did not reach."""
        return [sent.copied_bytes(sent.arrival or b"") for sent in self.arrived()]

    def wire(self, count: int) -> list[bytes]:
        """Wait for so many frames, on a route that changes them."""
        self.guest.patience.until(
            lambda: len(self._read_wire().wire) >= count,
            lambda: f"{len(self.ledger.wire)} frames reached the wire, not {count}",
        )
        return self.ledger.wire

    def packet_socket(self, device: Device, protocol: int = ETH_P_ALL) -> Socket:
        return self._holders.enter_context(Tap(self.guest, device, protocol))

    def udp_socket(self, version: int = 4) -> Socket:
        """The receiver of UDP frames for the host, with room for hundreds of them."""
        if version == 6:
            self.guest.require("IPV6")
        sock = self.network.namespace.socket(socket.AF_INET6 if version == 6 else socket.AF_INET)
        self._holders.enter_context(sock)
        sock.queue_option(socket.SOL_SOCKET, SO_RCVBUFFORCE, 8 << 20)
        sock.queue_bind(inet_address(LOCAL_ADDRESSES[version], UDP_PORT))
        return sock

    def waits(self, call: BackgroundCall) -> bool:
        """Whether a call sleeps for good, rather than for its turn with vhost's worker."""
        self.guest.patience.until(
            lambda: call.done() or self._nothing_else_runs(), "the guest never becomes idle"
        )
        return call.blocks()

    def audit(self, check: Checks) -> None:
        with check:
            self._holders.close()
        for ring in self._live_rings():
            ring.audit()
        with check:
            self.arrived()
        with check:
            self.guest.patience.until(lambda: not self._uncounted(), self._uncounted)
        self._close_rings()
        self._read_wire()

    def dispose(self) -> None:
        self._holders.close()
        self._close_rings()
        self.backend.set_send_buffer(UNLIMITED)
        self.network.wire.drop_egress(False)
        self.network.read_wire()

    def _live_rings(self) -> list[Ring]:
        return [ring for ring in self._rings if getattr(ring.device.process, "alive", True)]

    def _close_rings(self) -> None:
        rings, self._rings = self._live_rings(), []
        for ring in rings:
            if ring.device.waiting:
                self._finish(ring.device.waiting)
            if ring.device.open and not ring.device.locked:
                self._finish(ring.close())

    def _finish(self, call: BackgroundCall) -> None:
        """A call that stays blocked costs the guest. If lost frames block it, that is no news."""
        lost = [sent.pieces for sent in self.ledger.sent if sent.written_off and not sent.returned]
        if not lost:
            with self._trial.check, contextlib.suppress(GuestError):  # A test's ioctl may fail.
                call.finish()
        if call.returned is None and not call.process.channel.arrived(call.tag, _SECONDS_IF_LOST):
            self._trial.undone = False
            self._trial.memory.lost_sends += lost

    def _read_wire(self) -> Ledger:
        for frame in self.network.read_wire(len(self.ledger.missing_on_wire())):
            with self._trial.check:
                self.ledger.saw(frame)
        return self.ledger

    def _uncounted(self) -> str:
        """Describe a dummy device whose counters disagree with what was sent to it."""
        unsure = {sent.frame.to for sent in self.ledger.sent if sent.written_off}
        due = [sent.frame for sent in self.ledger.due() if sent.frame.to.counted]
        now = self.network.transmitted() if due else {}
        for to in dict.fromkeys(frame.to for frame in due):
            sizes = [frame.size for frame in due if frame.to == to]
            least = len(sizes), sum(sizes)
            got = tuple(map(operator.sub, now[to.name], self._transmitted[to.name]))
            if got < least or (got > least and to not in unsure):
                return f"{to} got {got[0]} frames of {got[1]} bytes, not {least[0]} of {least[1]}"
        return ""

    def _nothing_else_runs(self) -> bool:
        self.guest.agent.post("sched_yield")
        return self.guest.read("/proc/loadavg").split()[3].startswith("1/")


def _delete(device: Device) -> None:
    if links.exists(device):
        links.delete(device)
