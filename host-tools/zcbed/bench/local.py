"""Two threads that talk across loopback or a bridge, by TCP, as a pair or by SMC-D."""

import contextlib
import itertools
import socket
import statistics
import struct
from collections.abc import Iterator
from typing import NamedTuple

from zcbed.bench.model import Case, Row
from zcbed.errors import KernelFailure, ZcbedError
from zcbed.guest import netlink
from zcbed.guest.arguments import Struct
from zcbed.guest.guest import Guest
from zcbed.guest.namespace import Namespace
from zcbed.guest.process import errno_name
from zcbed.guest.sockets import Socket, inet_address
from zcbed.net.addresses import LOCALHOST, PEER, SENDER
from zcbed.proposals.splice_pair import DIRECT, RING, Pairing, require_splice_pair, tcp_bytes
from zcbed.zerocopy.trial import Trial

BUSY_POLL_MICROSECONDS = 50

_ROUNDS, _TRANSACTIONS, _STREAM_BYTES, _STREAM_MESSAGES = 5, 100, 4 << 20, 2000
_AF_SMC, _NETLINK_GENERIC = 43, 16
_GENL_CONTROLLER, _FAMILY_ID, _FAMILY_NAME, _SMC_EID = 16, 1, 2, 1
_GET_FAMILY, _SMC_ADD_UEID, _SMC_FLUSH_UEID = (bytes([command, 1, 0, 0]) for command in (3, 10, 12))
_SERIES = {"direct": DIRECT, "ring": RING, "ring+poll": RING}
_END = "iiqQQQ"


class _Reading(NamedTuple):
    """struct end of vm/agent/exchange.c."""

    socket: int
    cpu: int
    error: int
    busy: int
    elapsed: int
    switches: int


class LocalPath:
    """Unlike the suite's paths, these keep the kernel's defaults, as netperf would find them."""

    def __init__(self, guest: Guest, client: Namespace, server: Namespace) -> None:
        self._guest, self._client, self._server = guest, client, server
        self._host = LOCALHOST.ipv4 if client is server else PEER.ipv4
        self._ports = itertools.count(20000)

    @classmethod
    @contextlib.contextmanager
    def built(cls, guest: Guest, *, bridged: bool) -> Iterator["LocalPath"]:
        with contextlib.ExitStack() as stack:
            client = server = stack.enter_context(guest.namespace("client"))
            client.configure(["ip link set lo up"])
            if bridged:
                guest.require("VETH", "BRIDGE")
                server, switch = (stack.enter_context(guest.namespace(n)) for n in ("server", "br"))
                switch.configure(["ip link add br0 up type bridge mcast_snooping 0"])
                for end, station in ((client, SENDER), (server, PEER)):
                    link = f"{end.name} up master br0 type veth peer name eth0 netns {end.name}"
                    switch.configure([f"ip link add {link}"])
                    address = f"ip address add {station.ipv4}/24 dev eth0"
                    end.configure([address, "ip link set eth0 up"])
            yield cls(guest, client, server)

    def measure(self, case: Case, cpus: int, *, counting_instructions: bool) -> Row:
        responses = case.pattern == "request-response"
        count = _TRANSACTIONS if responses else min(_STREAM_BYTES // case.size, _STREAM_MESSAGES)
        with Trial(self._guest) as trial:
            client, server = self._connect(trial, case)

            def run() -> tuple[_Reading, _Reading]:
                ends = (int(client.fd), 0, *[0] * 4, int(server.fd), min(1, cpus - 1), *[0] * 4)
                job = Struct(f"4I{_END}{_END}", case.size, count, responses, 0, *ends)
                trial.guest.agent.start("exchange", job).result(trial.guest.patience.hang_seconds)
                readings = _Reading(*job.values[4:10]), _Reading(*job.values[10:])
                if error := readings[0].error or readings[1].error:
                    raise KernelFailure(f"{case.name}: {errno_name(-error)}")
                return readings

            run()  # Windows open, and the emulator translates the path.
            before = tcp_bytes(client)
            rounds = sorted((run() for _ in range(_ROUNDS)), key=lambda ends: ends[0].elapsed)
            tcp_share = (tcp_bytes(client) - before) / (_ROUNDS * count * case.size)
        if case.method == "smc" and tcp_share:
            raise ZcbedError(f"{case.name}: SMC fell back to TCP")

        near, far = rounds[_ROUNDS // 2]
        times = [ends[0].elapsed for ends in rounds]
        return Row(
            case=case,
            gated=False,
            send=near.busy / count,
            peer=far.busy / count,
            read=None,
            sender=near.busy / count,
            system=near.elapsed / count,
            spread=(times[-1] - times[0]) / statistics.median(times),
            zerocopy_share=0,
            ranges={},
            context_switches=(near.switches + far.switches) / count,
            gigabits=None if counting_instructions else 8 * case.size * count / near.elapsed,
            tcp_share=tcp_share,
        )

    def _connect(self, trial: Trial, case: Case) -> tuple[Socket, Socket]:
        family, ports = int(socket.AF_INET), (next(self._ports), next(self._ports))
        pairing = None
        if series := _SERIES.get(case.method):
            require_splice_pair(self._guest, series)
            pairing = Pairing(trial)
        if pairing and case.method == "ring+poll":
            for port in ports:
                pairing.poll_on(port, BUSY_POLL_MICROSECONDS)
        if case.method == "smc":
            trial.keep(_smc_loopback(self._guest))
            family = _AF_SMC
        listener = trial.keep(self._server.socket(family, socket.SOCK_STREAM))
        listener.queue_bind(address := inet_address(self._host, ports[0]))
        listener.queue_deadline()
        listener.queue_listen()
        client = trial.keep(self._client.socket(family, socket.SOCK_STREAM))
        client.queue_bind(inet_address("0.0.0.0", ports[1]))
        client.queue_deadline()
        client.queue_connect(address).result()
        server = trial.keep(listener.queue_accept())
        server.queue_deadline()
        if pairing:
            pairing.expect_paired()
        return client, server


@contextlib.contextmanager
def _smc_loopback(guest: Guest) -> Iterator[None]:
    """Off s390, SMC-D needs an enterprise id, which both ends then share."""
    guest.require("SMC", "DIBS_LO" if guest.has("DIBS") else "SMC_LO")
    with netlink.open_socket(guest.initial_namespace, _NETLINK_GENERIC) as sock:
        query = {_FAMILY_NAME: b"SMC_GEN_NETLINK\0"}
        answer = netlink.request(sock, _GENL_CONTROLLER, _GET_FAMILY, query)
        (family,) = struct.unpack("H", answer[_FAMILY_ID])
        netlink.request(sock, family, _SMC_ADD_UEID, {_SMC_EID: b"ZCBED".ljust(32) + b"\0"})
        try:
            yield
        finally:
            netlink.request(sock, family, _SMC_FLUSH_UEID, {})
