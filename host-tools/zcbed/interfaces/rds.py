"""RDS zerocopy: the caller names each send by a cookie, which a later recvmsg hands back."""

import select
import socket
import struct
from collections.abc import Sequence

from zcbed.errors import KernelFailure
from zcbed.guest.arguments import Struct
from zcbed.guest.checks import Checks
from zcbed.guest.namespace import Namespace
from zcbed.guest.process import Call
from zcbed.guest.sockets import ControlMessage, Socket, inet_address, message_header
from zcbed.interfaces.leaks import await_freed
from zcbed.net.addresses import LOCALHOST, PEER, SENDER, Station
from zcbed.net.device import Device
from zcbed.net.hold import Gate, Hold, Lane
from zcbed.net.topology import Family
from zcbed.zerocopy.abi import MSG_ZEROCOPY, SO_ZEROCOPY
from zcbed.zerocopy.flow import check_unpoisoned
from zcbed.zerocopy.memory import Buffer
from zcbed.zerocopy.trial import Trial

MAX_COOKIES = 8
SOL_RDS, ZCOPY_COOKIE, ZCOPY_COMPLETION = 276, 12, 13
_COMPLETION = struct.Struct(f"I{MAX_COOKIES}I")
_CONG_UPDATE, _CONG_MONITOR, _SO_RDS_TRANSPORT, _TRANSPORT_TCP = 5, 6, 8, 2
_READ_SIZE = 1 << 18


class CookieLedger:
    """Each cookie of a successful send must come back exactly once."""

    def __init__(self, check: Checks) -> None:
        self.pending: dict[int, Sequence[Buffer]] = {}
        self.written_off: set[int] = set()
        self._check = check

    def owed(self) -> list[int]:
        return [cookie for cookie in self.pending if cookie not in self.written_off]

    def read(self, control: Sequence[ControlMessage]) -> list[int]:
        """Judge the control data of a message that the sender received, and return its cookies."""
        cookies: list[int] = []
        for level, kind, data in control:
            if (level, kind) == (SOL_RDS, _CONG_UPDATE):
                continue
            if (level, kind, len(data)) != (SOL_RDS, ZCOPY_COMPLETION, _COMPLETION.size):
                self._check.breach(f"malformed RDS completion: {control}")
                continue
            count, *slots = _COMPLETION.unpack(data)
            if not 0 < count <= MAX_COOKIES or any(slots[count:]):
                self._check.breach(f"malformed RDS completion: {count} cookies in {slots}")
                self.written_off.update(slots)
            else:
                cookies += slots[:count]
        for cookie in cookies:
            if cookie not in self.pending:
                self._check.breach(f"the cookie {cookie:#x} came back, and is not owed")
            for buffer in self.pending.pop(cookie, ()):
                buffer.poison()
        return cookies


class RdsFlow:
    """Two RDS sockets on the TCP transport.

    Within a namespace RDS hands the message itself to the receiver, so an unread one is held.
    With `remote`, a TCP connection over a veth pair carries it.
    """

    def __init__(self, trial: Trial, family: Family = "ipv4", *, remote: bool = False) -> None:
        self._trial = trial
        self.guest = guest = trial.guest
        guest.require("RDS", "RDS_TCP", *(["IPV6"] if family == "ipv6" else []))
        near = far = guest.initial_namespace
        self._sockets_before = near.sockets_in_use()
        if remote:
            near, far = _linked_namespaces(trial, family)
        self._device = Device(near, "rds0")
        stations = (SENDER, PEER) if remote else (LOCALHOST, LOCALHOST)
        self.address = inet_address(stations[0].address(family), 4000)
        self.peer_address = inet_address(stations[1].address(family), 4001)
        self.socket = _bound_socket(near, self.address)
        self.receiver = _bound_socket(far, self.peer_address)
        self.socket.queue_option(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
        self.ledger = CookieLedger(trial.check)
        self._hold: Hold | None = None
        trial.audited(self)
        self._connect()

    def header(self, buffers: Sequence[Buffer], cookie: int | bytes | None) -> Struct:
        data = struct.pack("I", cookie) if isinstance(cookie, int) else cookie
        control = [ControlMessage(SOL_RDS, ZCOPY_COOKIE, data)] if data else []
        return message_header([(b.address, len(b)) for b in buffers], self.peer_address, control)

    def queue_send(
        self, buffers: Sequence[Buffer], cookie: int | bytes | None, flags: int = MSG_ZEROCOPY
    ) -> Call:
        header = self.header(buffers, cookie)
        return self.guest.agent.submit("sendmsg", self.socket.fd, header, flags)

    def send(self, cookie: int, *buffers: Buffer) -> None:
        size, taken = sum(map(len, buffers)), self.queue_send(buffers, cookie).result()
        self.ledger.pending[cookie] = buffers
        if taken != size:
            raise KernelFailure(f"a send took {taken} of {size} bytes")
        self.guest.timeline.append(f"send {size} bytes, cookie {cookie:#x}")

    def held(self) -> Hold:
        """Hold the TCP segments of a remote flow."""
        self.guest.require("NET_SCH_PRIO", "NET_SCH_PLUG")
        gate = Gate(self._device)
        self._trial.defer(gate.remove)
        self._hold = Hold(gate, Lane.FIRST, self.guest.timeline)
        return self._hold

    def received(self) -> bytes:
        """Read the peer's next message."""
        data = self.receiver.next_message(_READ_SIZE).data
        check_unpoisoned(self._trial.memory, data, "the peer")
        return data

    def read_batches(self) -> list[list[int]]:
        """Read the completions that are in."""
        batches = []
        while message := self.socket.receive():
            batches.append(self.ledger.read(message.control))
            self.guest.timeline.append(f"cookies {', '.join(map(hex, batches[-1]))}")
        return batches

    def cookies(self) -> list[int]:
        """Wait for all cookies that are owed, and return them in order."""
        found: list[int] = []
        owed = self.ledger.owed

        def all_in() -> bool:
            self.socket.queue_wait(select.POLLIN, 0.05 if owed() else 0)
            found.extend(cookie for batch in self.read_batches() for cookie in batch)
            return not owed()

        try:
            self.guest.patience.until(
                all_in, lambda: f"no completion for cookies {', '.join(map(hex, owed()))}"
            )
        finally:
            self.ledger.written_off.update(owed())
        return found

    def audit(self, check: Checks) -> None:
        if self._hold:
            self._hold.release()
        while not self.receiver.closed and (unread := self.receiver.receive(_READ_SIZE)):
            with check:
                check_unpoisoned(self._trial.memory, unread.data, "the peer")
        self.receiver.close()  # What is still on its way must not stay there.
        if not self.socket.closed:
            with check:
                self.cookies()
            self._trial.memory.lost_sends += self.ledger.pending.values()
        self.dispose()
        await_freed(self._trial.memory, self._sockets_before)

    def dispose(self) -> None:
        self.socket.close()
        self.receiver.close()

    def _connect(self) -> None:
        """RDS opens eight connections at the first send, and may lose messages while it does."""

        def greeted() -> bool:
            self.socket.send(b"hello", 0, self.peer_address)
            return bool(self.receiver.poll(select.POLLIN, 0.05))

        self.guest.patience.until(greeted, "RDS does not connect")
        self.socket.send(b"ready", 0, self.peer_address)
        while self.received() != b"ready":
            pass


def _bound_socket(namespace: Namespace, address: bytes) -> Socket:
    sock = namespace.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
    sock.queue_option(SOL_RDS, _SO_RDS_TRANSPORT, _TRANSPORT_TCP)
    # Otherwise a change in any port's congestion would show as POLLIN.
    sock.queue_option(SOL_RDS, _CONG_MONITOR, 1)
    sock.queue_deadline()
    sock.queue_bind(address)
    return sock


def _linked_namespaces(trial: Trial, family: Family) -> tuple[Namespace, Namespace]:
    """RDS keeps its connections for as long as their namespace, so it cannot borrow a path."""
    trial.guest.require("VETH")
    near, far = (trial.keep(trial.guest.namespace(name)) for name in ("rds-near", "rds-far"))

    def station(own: Station, other: Station) -> list[str]:
        address = f"{own.ipv4}/24" if family == "ipv4" else f"{own.ipv6}/64 nodad"
        return [
            f"ip link set rds0 address {own.mac} up",
            f"ip address add {address} dev rds0",
            f"ip neighbor replace {other.address(family)} lladdr {other.mac} dev rds0",
        ]

    near.configure(
        ["ip link add rds0 type veth peer name rds0 netns rds-far", *station(SENDER, PEER)]
    )
    far.configure(station(PEER, SENDER))
    return near, far
