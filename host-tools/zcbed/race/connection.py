"""A new connection for one interleaving, the packets that it parks, and what the peer gets."""

import collections
import socket
from collections.abc import Callable
from typing import NamedTuple, Self

from zcbed.guest.arguments import Out
from zcbed.guest.channel import GuestLost
from zcbed.guest.sockets import Socket
from zcbed.net.device import Device
from zcbed.net.hold import Lane
from zcbed.race.operation import Operation, Step
from zcbed.race.plugs import Plugs
from zcbed.race.stage import SLOTS, Stage
from zcbed.zerocopy.abi import SO_SNDBUFFORCE
from zcbed.zerocopy.memory import POISON

SIZE = 300
_NOT_WOKEN = "the sleeper was not woken"
_FIRST_BYTE = ord("a")
# What guest-tests/races/mirror.toml does with a packet, by its mark.
_MIRROR, _MIRROR_AND_UNCLONE = 1, 2


class Payload(NamedTuple):
    """A buffer that is filled with a byte of its own, so that the order of sends is free."""

    address: int
    size: int
    byte: int


class Connection:
    """Each method that returns an operation first sets up, at once, what that will act on."""

    def __init__(self, stage: Stage, *, beside: "Connection | None" = None) -> None:
        """A second connection of the same user names the first, whose plugs it shares."""
        self.stage = stage
        self.check = stage.check
        address, listener, self.pool = stage.endpoints[beside is not None]
        self.agent = stage.guest.agent
        self.due = collections.Counter[int]()
        """How often each byte has to reach the peer."""
        self.lossy = False
        """Whether an operation may discard what was sent."""
        self._is_second = beside is not None
        self._plugs: Plugs = beside._plugs if beside else Plugs(self.agent)
        self._free_lanes: list[Lane] = beside._free_lanes if beside else [Lane.FIRST, Lane.SECOND]
        self._sleepers: list[Operation] = []
        self._arrived = bytearray()
        self._stream = stage.protocol == "tcp"

        self.socket = stage.path.sender.socket(stage.domain, stage.kind)
        self.socket.queue_option(socket.SOL_SOCKET, SO_SNDBUFFORCE, 8 << 20)
        self.socket.queue_connect(address)
        self._receiver = listener
        if self._stream:
            self.socket.queue_option(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._receiver = listener.queue_accept()

    def send_now(self, size: int = SIZE, flags: int = 0) -> None:
        """Make a zerocopy send before the race."""
        raise NotImplementedError

    def complete(self) -> Operation:
        """Complete a send: release its datagram, which is then copied, or for TCP its ACK."""
        if not self._stream:
            return Operation("complete", self._park_now(1))
        completion = self.hold_acks()
        self.send_now()
        return completion

    def deliver(self) -> Operation:
        """Release two packets to the peer, for which the kernel copies them."""
        return Operation("deliver", self._park_now(2))

    def free_clone(self, *, uncloned: bool = False, size: int = SIZE, flags: int = 0) -> Operation:
        """Free a packet's mirror image, with no socket lock. Uncloned, it has its own reference."""
        mirror = Device(self.stage.path.sender, "mirror")
        release = self._plugs.close(self.stage.gate(mirror))
        self._mark(_MIRROR_AND_UNCLONE if uncloned else _MIRROR)
        self.send_now(size, flags)
        self._mark(0)
        return Operation("free_clone", release)

    def hold_packets(self) -> Operation:
        """Park what is sent from now on. Return the operation that delivers it."""
        return Operation("deliver", self._park())

    def hold_acks(self) -> Operation:
        """Park the peer's ACKs from now on. Return the operation that releases them."""
        gate = self.stage.gate(Device(self.stage.path.peer, "eth0"))
        return Operation("complete", self._plugs.close(gate))

    def close(self) -> Operation:
        self.socket.closed = self.lossy = True
        return Operation("close", Step("close", self.socket.fd))

    def disconnect(self) -> Operation:
        """connect(AF_UNSPEC), with which TCP drops all that it has queued."""
        self.lossy = True
        return Operation("disconnect", Step("connect", self.socket.fd, bytes(16), 16))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, GuestLost):
            return
        if error is None:
            with self.check:
                self._audit()
        self._plugs.release_all()
        if self._stream:
            self._receiver.close()
        self.socket.close()
        if error is None and not self._is_second:
            self.stage.audit_rest()

    def _audit(self) -> None:
        raise NotImplementedError

    def _payload(self, slot: int, size: int) -> Payload:
        assert slot < SLOTS
        address = self.pool.address + slot * self.stage.guest.page_size
        self.agent.post("fill", address, _FIRST_BYTE + slot, size)
        return Payload(address, size, _FIRST_BYTE + slot)

    def _park(self) -> Step:
        """A stream has one lane, so that it stays in order."""
        lane = self._free_lanes[0]
        if lane != Lane.FIRST:
            self._use(lane)
        return self._plugs.close(self.stage.gate(self.stage.path.device), lane)

    def _park_now(self, sends: int) -> Step:
        release = self._park()
        for _ in range(sends):
            self.send_now()
        if not self._stream:
            del self._free_lanes[0]
            self._use(Lane.BYPASS)
        return release

    def _use(self, lane: Lane) -> None:
        self.socket.queue_option(socket.SOL_SOCKET, socket.SO_PRIORITY, lane)

    def _mark(self, mark: int) -> None:
        self.socket.queue_option(socket.SOL_SOCKET, socket.SO_MARK, mark)

    def _sleeper(self, name: str, step: Step) -> Operation:
        self._sleepers.append(Operation(name, step))
        return self._sleepers[-1]

    @property
    def _sleep_seconds(self) -> float:
        return self.stage.guest.patience.allowance(_NOT_WOKEN)

    def _judge_sleepers(self) -> None:
        """A sleeper that times out looks once more, and so finds what nobody woke it for."""
        for sleeper in self._sleepers:
            if sleeper.seconds() >= self._sleep_seconds:
                self.check.failures.append(self.stage.guest.patience.expired(_NOT_WOKEN))

    def _queue_receive(self, sends: int) -> Callable[[], bool]:
        """The result reads what has reached the peer, and says whether that is all."""
        count, size = (1, 1 << 20) if self._stream else (sends + 1, 1 << 16)
        reads = [_queue_read(self._receiver, size) for _ in range(count)]

        def all_there() -> bool:
            for read in reads:
                self._arrived += read()
            return self.lossy or len(self._arrived) >= self.due.total()

        return all_there

    def _judge_peer(self, all_there: Callable[[], bool]) -> None:
        if not all_there():
            with self.check:
                self.stage.guest.patience.until(
                    lambda: self._queue_receive(SLOTS)(),
                    lambda: f"{self.due.total() - len(self._arrived)} bytes did not reach the peer",
                )
        arrived = collections.Counter({b: self._arrived.count(b) for b in set(self._arrived)})
        if POISON in arrived:
            self.check.breach("bytes written after their completion reached the peer")
        elif surplus := (arrived - self.due).total():
            self.check.breach(f"{surplus} bytes that were not sent reached the peer")


def _queue_read(sock: Socket, size: int) -> Callable[[], bytes]:
    data = Out(size, counted=True)
    read = sock.process.submit("recvfrom", sock.fd, data, size, socket.MSG_DONTWAIT, None, None)
    return lambda: data.data if read.status() > 0 else b""
