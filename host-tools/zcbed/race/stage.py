"""What the turns of one test share: the gates, the peer's socket and the buffers."""

import socket
from collections.abc import Callable
from typing import NamedTuple

from zcbed.errors import MissingFeature
from zcbed.guest.arguments import Out
from zcbed.guest.sockets import Socket, inet_address
from zcbed.net.addresses import ADDRESS_FAMILIES
from zcbed.net.device import Device
from zcbed.net.hold import Gate
from zcbed.net.topology import Family, Protocol
from zcbed.race.cpus import Cpus
from zcbed.zerocopy.abi import SO_RCVBUFFORCE, SO_ZEROCOPY
from zcbed.zerocopy.memlock import locked_pages, queue_probes
from zcbed.zerocopy.memory import Buffer
from zcbed.zerocopy.trial import Trial

SLOTS = 16
"""Buffers, of a page each."""


class Endpoint(NamedTuple):
    """What one connection at a time sends to, and from."""

    address: bytes
    listener: Socket
    pool: Buffer


class Stage:
    def __init__(self, trial: Trial, cpus: Cpus, protocol: Protocol, family: Family) -> None:
        self.guest = guest = trial.guest
        self.path = path = trial.path
        if family not in path.families:
            raise MissingFeature("the kernel lacks CONFIG_IPV6")
        self.cpus = cpus
        self.protocol = protocol
        self.domain = ADDRESS_FAMILIES[family]
        self.kind = socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM
        self.check = trial.check
        self.locked_at_rest = 0
        self.trial = trial
        self._gates: set[Gate] = set()

        self.endpoints = [self._new_endpoint(family) for _ in range(2)]

        # TCP charges a send before it notices that there is no connection.
        self._gauge = trial.keep(path.peer.socket(kind=socket.SOCK_STREAM))
        self._gauge.queue_option(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
        self._statistics = path.sender.enter().open("/proc/self/net/sockstat")
        trial.defer(guest.agent.post, "close", self._statistics)
        self._sockets_at_rest = path.sender.sockets_in_use()

    def gate(self, device: Device) -> Gate:
        gate = self.path.gate(device)
        if gate not in self._gates:
            self._gates.add(gate)
            self._sockets_at_rest += device.namespace is self.path.sender  # The gate's own.
        return gate

    def steer_arrivals(self, cpu: int) -> None:
        """Have RPS move the peer's receiving, and so each copy and completion, to one CPU."""
        self.guest.require("RPS")
        mask = f"{Device(self.path.peer, 'eth0').sysfs}/queues/rx-0/rps_cpus"
        self.guest.write(mask, f"{1 << cpu:x}")
        self.trial.defer(self.guest.write, mask, "0")

    def audit_rest(self) -> None:
        """Between turns, no socket is left and no page is charged. A breach is written off."""
        patience, check = self.guest.patience, self.check
        sockets, locked_as_at_rest = self._queue_socket_count(), self._queue_gauge()
        if sockets() > self._sockets_at_rest:
            with check:
                patience.until(
                    lambda: self._queue_socket_count()() <= self._sockets_at_rest,
                    "a closed socket is never freed",
                )
            self._sockets_at_rest = self._queue_socket_count()()
        if not locked_as_at_rest():
            with check:
                patience.until(
                    lambda: self._queue_gauge()(),
                    lambda: (
                        f"{self._locked() - self.locked_at_rest} pages of locked memory"
                        " stay charged"
                    ),
                )
            if not self._queue_gauge()():
                self.cpus.charge_to_new_user()
                self.locked_at_rest = 0

    def _new_endpoint(self, family: Family) -> Endpoint:
        path, trial = self.path, self.trial
        address = inet_address(path.peer_station.address(family), path.new_port())
        listener = trial.keep(path.peer.socket(self.domain, self.kind))
        listener.queue_option(socket.SOL_SOCKET, SO_RCVBUFFORCE, 8 << 20)
        listener.queue_bind(address)
        if self.protocol == "tcp":
            listener.queue_deadline()
            listener.reset_on_close()
            listener.queue_listen()
        return Endpoint(address, listener, trial.memory.map(SLOTS * self.guest.page_size))

    def _locked(self) -> int:
        return locked_pages(self.guest, guess=self.locked_at_rest)

    def _queue_socket_count(self) -> Callable[[], int]:
        text = Out(32, counted=True)
        read = self.guest.agent.submit("pread64", self._statistics, text, text.size, 0)
        return lambda: read.result() and int(text.data.split()[2])

    def _queue_gauge(self) -> Callable[[], bool]:
        fits = queue_probes(self.guest, self._gauge, self.locked_at_rest - 1, self.locked_at_rest)
        return lambda: fits() == [False, True]
