"""What two CPUs can do to one transmit ring of vhost-net."""

import select
from typing import Self

from zcbed.guest.arguments import Out, Struct
from zcbed.guest.channel import GuestLost
from zcbed.machine.hold_plugin import OTHER_CPU
from zcbed.race.cpus import Cpus
from zcbed.race.operation import Operation, Step
from zcbed.race.plugs import Plugs
from zcbed.vhost.backends import Backend
from zcbed.vhost.device import Ioctl
from zcbed.vhost.frames import Flaw, Frame
from zcbed.vhost.host import VhostHost
from zcbed.vhost.ledger import Sent, write_off
from zcbed.vhost.ring import Ring
from zcbed.vhost.routes import SECOND_SINK, SINK, WIRE, Route
from zcbed.zerocopy.trial import Trial

_SIZE = 400
_POOL_PAGES = 32
_ONE = (1).to_bytes(8, "little")
_BLOCKED_MS = 200  # Too short a wait can only cause a miss.


class RacedVring:
    """Enter it for each turn. The ring lasts from turn to turn, unless one closes or breaks it.

    The worker runs on the CPU of the operation that has use for it.
    """

    def __init__(self, trial: Trial, vhost: VhostHost, cpus: Cpus) -> None:
        self.event_index = False
        """Whether the ring has VIRTIO_RING_F_EVENT_IDX. Set it before the first turn."""
        self._trial = trial
        self._vhost = vhost
        self._cpus = cpus
        self._plugs = Plugs(trial.guest.agent)
        self._spare_backend: Backend | None = None
        self._open_ring: Ring | None = None

    def __enter__(self) -> Self:
        if self._open_ring is None:
            self._open_ring = self._vhost.ring(event_index=self.event_index)
            self._worker = self._open_ring.device.worker()
            self._cpus.guest.hurry(self._worker)
            # A ring reaches only the memory that was mapped after it.
            self._pool = self._trial.memory.map(_POOL_PAGES * self._trial.guest.page_size)
        self._ring = self._open_ring
        self._ring.frame_memory = self._pool
        self._earlier_failures = len(self._trial.check.failures)
        self._free_routes = [SINK, SECOND_SINK]
        self._parked: list[Sent] = []
        self._posted: list[Sent] = []
        self._ioctls: list[Step] = []
        self._signals: list[int] = []
        self._wire_reads: list[tuple[Step, Out]] = []
        self._closing = self._detached = self._copies = False
        return self

    def complete(self, frames: int = 1, *, copied: bool = False) -> Operation:
        """Release frames to a device that frees them, or that copies them first."""
        route = WIRE if copied else self._free_routes.pop(0)
        self._copies |= copied
        release = self._close(route)
        self._park(route, frames)
        return Operation("copy" if copied else "complete", release)

    def park(self, frames: int = 1) -> None:
        """Leave frames pending throughout the race."""
        self._parked += self._park(self._free_routes.pop(), frames)

    def hold_frames(self) -> Operation:
        """Park what is transmitted from now on. Return the operation that frees it."""
        return Operation("complete", self._close(self._free_routes[0]))

    def transmit(self, frames: int = 1, *, parked: bool = False) -> Operation:
        """Post frames, and kick unless vhost has asked not to be. Call this last."""
        route = self._free_routes[0] if self._free_routes else SINK
        if parked:
            self._close(route)
        posting = self._post(*[Frame(_SIZE, route, lost=self._closing)] * frames)
        if parked:
            self._parked += self._posted[-frames:]
        return Operation("transmit", posting, threads=[self._worker])

    def transmit_beyond(self, change: Operation) -> tuple[Operation, Operation]:
        """`change`, and a frame that is held until that has ended or has waited for it in vain.

        The worker begins beside `change`, which would else sleep in its flush and be held no more.
        So the two must not be swapped.
        """
        ended = self._trial.guest.agent.call("eventfd2", 0, 0)
        self._signals.append(ended)
        release, transmit = self.hold_frames(), self.transmit()
        wait = Step("poll", Struct("ihh", ended, select.POLLIN, 0), 1, _BLOCKED_MS)
        end = Step("write", ended, _ONE, len(_ONE))
        fetch_worker = Step("sched_setaffinity", self._worker, 8, Struct("Q", 1 << OTHER_CPU))
        return (
            Operation(change.name, *change.steps, end, threads=[self._worker]),
            Operation("transmit", fetch_worker, *transmit.steps, wait, *release.steps),
        )

    def failed_transmit(self) -> Operation:
        posting = self._post(Frame(_SIZE, SINK, flaw=Flaw.UNMAPPED))
        self._copies = True
        return Operation("failed_transmit", posting, threads=[self._worker])

    def post(self, size: int = _SIZE) -> Operation:
        """As `transmit`, for the second of two postings: the worker is with the first."""
        return Operation("post", self._post(Frame(size, SINK)))

    def send(self) -> None:
        """After the race, see a further frame through. It gets a kick only if vhost asks."""
        self._ring.drain()
        self._ring.wait_for(self._ring.send(Frame(_SIZE, SINK)))

    def kick(self) -> Operation:
        kick = Step("write", self._ring.device.kick, _ONE, len(_ONE))
        return Operation("kick", kick, threads=[self._worker])

    def read_wire(self) -> Operation:
        """Take a frame from the tap that copies, if one is there yet."""
        frame = Out(2 * _SIZE)
        step = Step("read", self._vhost.network.wire.fd, frame, frame.size)
        self._wire_reads.append((step, frame))
        return Operation("read", step, threads=[self._worker])

    def flush(self) -> Operation:
        """Set the memory table, which waits for every pending frame."""
        return self._ioctl("flush", Ioctl.SET_MEM_TABLE, self._ring.memory_table())

    def remove_backend(self) -> Operation:
        self._detached = True
        return self._ioctl("remove_backend", Ioctl.SET_BACKEND, -1)

    def swap_backend(self) -> Operation:
        self._spare_backend = self._spare_backend or self._vhost.new_backend()
        self._detached = True
        return self._ioctl("swap_backend", Ioctl.SET_BACKEND, int(self._spare_backend.fd))

    def close(self) -> Operation:
        self._closing = True
        return Operation("close", Step("close", self._ring.device.file), threads=[self._worker])

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, GuestLost):
            return
        check, ring = self._trial.check, self._ring
        if self._closing:
            ring.device.close_events()
            write_off(self._posted)
        elif error is None:
            with check:
                self._audit()
        self._plugs.release_all()
        for signal in self._signals:
            self._trial.guest.agent.post("close", signal)
        if self._closing or error or len(check.failures) > self._earlier_failures:
            self._open_ring = None

    def _audit(self) -> None:
        ring, check = self._ring, self._trial.check
        for step in self._ioctls:
            if step.status() < 0:
                check.breach(f"an ioctl failed with {step.outcome()}")
        for step, frame in self._wire_reads:
            if (size := step.status()) > 0:
                self._vhost.ledger.saw(frame.data[self._vhost.network.wire.header_size : size])
        if self._parked:
            ring.outstanding()
            if early := sum(sent.returned for sent in self._parked):
                check.breach(f"vhost returned {early} frames that were still held")
        self._plugs.release_all()
        if self._detached:
            self._attach()
            ring.kick()  # For what was posted while there was no backend.
        ring.drain()
        if self._copies:
            self._vhost.arrived()
            ring.set_backend(None).finish()  # This ends the back-off that a copy starts.
            self._attach()
        else:
            # It returns only if the count of pending frames is back where it began.
            ring.set_memory_table().finish()

    def _attach(self) -> None:
        self._ring.device.control(Ioctl.SET_BACKEND, int(self._vhost.backend.fd))

    def _ioctl(self, name: str, request: Ioctl, value: bytes | int) -> Operation:
        self._ioctls.append(Step("ioctl", *self._ring.device.arguments(request, value)))
        return Operation(name, self._ioctls[-1], threads=[self._worker])

    def _post(self, *frames: Frame) -> Step:
        batch, arguments = self._ring.prepare(*frames)
        self._posted += batch
        return Step("publish", *arguments)

    def _close(self, route: Route) -> Step:
        return self._plugs.close(self._vhost.network.gate(route))

    def _park(self, route: Route, frames: int) -> list[Sent]:
        self._close(route)
        batch = self._ring.send(*[Frame(_SIZE, route)] * frames)
        if any(sent.returned for sent in batch):
            self._trial.check.breach("vhost copied a frame that it could share")
        return batch
