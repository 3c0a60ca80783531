"""A path on which nothing waits: a dummy device, and ACKs that the loop itself injects."""

import contextlib
import itertools
import socket
import struct
from collections.abc import Iterator

from zcbed.bench.loop import Connection
from zcbed.bench.model import Case
from zcbed.errors import ZcbedError
from zcbed.guest.arguments import Struct
from zcbed.guest.guest import Guest
from zcbed.guest.namespace import Namespace
from zcbed.guest.sockets import Socket, inet_address
from zcbed.net.addresses import ADDRESS_FAMILIES, LOCALHOST, PEER, SENDER
from zcbed.net.capture import Tap
from zcbed.net.device import Device
from zcbed.zerocopy import abi
from zcbed.zerocopy.sender import Sender
from zcbed.zerocopy.trial import Trial

REVERTS = ("no-sg", "no-csum", "ipsec", "capture", "loopback")

_TCP_REPAIR_OPTIONS, _TCP_REPAIR_WINDOW = 22, 29
_RECEIVE_QUEUE, _SEND_QUEUE, _OPTION_WINDOW_SCALE = 1, 2, 3
_SEQUENCE, _WINDOW_SCALE, _WINDOW = 1000, 14, 0x4000
_ETHERNET_MSS, _JUMBO_MSS, _SOCKET_BUFFER = 1440, 32000, 32 << 20
_ROUTE = "initcwnd 4000 initrwnd 4000 rto_min 100s quickack 1"
_SYSCTLS = {"tcp_min_tso_segs": 64, "tcp_slow_start_after_idle": 0, "tcp_no_metrics_save": 1}
_ESP = f"src {SENDER.ipv4} dst {PEER.ipv4} proto esp"
_TEST_KEY = "aead rfc4106(gcm(aes)) 0x" + bytes(range(20)).hex() + " 128"


class ClosedPath:
    """`name` is `closed`, `jumbo`, or one of REVERTS.

    Only `closed` has segments of Ethernet's size. On the others a send is one segment, since
    segmentation copies without saying so in ee_code.
    """

    def __init__(self, guest: Guest, namespace: Namespace, name: str) -> None:
        self._guest, self.namespace, self._name = guest, namespace, name
        self._device = Device(namespace, "lo" if name == "loopback" else "sink")
        self._ports = itertools.count(20000)

    @classmethod
    @contextlib.contextmanager
    def built(cls, guest: Guest, name: str) -> Iterator["ClosedPath"]:
        guest.require("DUMMY", "IPV6", *(("XFRM_USER", "INET_ESP") if name == "ipsec" else ()))
        with guest.namespace("bench") as namespace, contextlib.ExitStack() as stack:
            path = cls(guest, namespace, name)
            path._configure()
            if name == "capture":
                capture = stack.enter_context(Tap(guest, path._device))
                capture.queue_option(socket.SOL_SOCKET, socket.SO_RCVBUF, 0)
            yield path

    def connect(self, trial: Trial, case: Case, *, blocking: bool) -> Connection:
        domain, port = ADDRESS_FAMILIES[case.family], next(self._ports)
        kind = socket.SOCK_STREAM if case.protocol == "tcp" else socket.SOCK_DGRAM
        sock = trial.keep(self.namespace.socket(domain, kind))
        sender = Sender(self._guest, trial.memory, sock, domain)
        sock.queue_option(socket.SOL_SOCKET, abi.SO_SNDBUFFORCE, _SOCKET_BUFFER)
        if case.protocol == "tcp":
            sock.queue_option(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._name == "loopback":
            far = trial.keep(self.namespace.socket(domain, kind))
            far.queue_option(socket.SOL_SOCKET, abi.SO_RCVBUFFORCE, _SOCKET_BUFFER)
            far.queue_deadline()
            far.queue_bind(address := inet_address(LOCALHOST.address(case.family), port))
            if case.protocol == "tcp":
                far.queue_listen()
            sock.queue_connect(address)
            far = trial.keep(far.queue_accept()) if case.protocol == "tcp" else far
            return Connection(sender, far, blocking=blocking)
        sock.queue_bind(inet_address(SENDER.address(case.family), port))
        if case.protocol == "udp":
            sock.queue_connect(inet_address(PEER.address(case.family), port))
            return Connection(sender)
        self._establish(sock, inet_address(PEER.address(case.family), port))
        injector = trial.keep(self.namespace.socket(domain, socket.SOCK_RAW, socket.IPPROTO_RAW))
        injector.queue_connect(inet_address(SENDER.address(case.family), 0))
        return Connection(sender, ack=_ack(injector, case, port))

    @contextlib.contextmanager
    def carrying(self, size: int) -> Iterator[None]:
        """A path that drops its packets would be quick, and would report zerocopy."""
        counter = f"{self._device.sysfs}/statistics/tx_bytes"
        before = int(self._guest.read(counter))
        yield
        if (carried := int(self._guest.read(counter)) - before) < size:
            raise ZcbedError(f"the {self._name} path carried {carried} of {size} bytes")

    def _configure(self) -> None:
        for key, value in _SYSCTLS.items():
            self.namespace.set_sysctl(f"net.ipv4.{key}", value)
        self.namespace.set_sysctl("net.ipv6.conf.default.addr_gen_mode", 1)
        lines = ["link set lo up", "link add sink mtu 65535 type dummy", "link set sink up"]
        for family, flags in (("ipv4", ""), ("ipv6", " nodad")):
            lines.append(f"address add {getattr(SENDER, family)} dev sink{flags}")
            lines.append(f"route add {getattr(PEER, family)} dev sink {_ROUTE}")
        lines.append(f"route replace local {LOCALHOST.ipv4} dev lo table local {_ROUTE}")
        if self._name == "ipsec":
            lines.append(f"xfrm state add {_ESP} spi 256 {_TEST_KEY}")
            lines.append(f"xfrm policy add src {SENDER.ipv4} dst {PEER.ipv4} dir out tmpl {_ESP}")
        self.namespace.configure(f"ip {line}" for line in lines)
        if offload := {"no-sg": "sg", "no-csum": "tx"}.get(self._name):
            self._device.set_offloads(**{offload: False})

    def _establish(self, sock: Socket, peer: bytes) -> None:
        """With TCP_REPAIR, connect() needs no handshake."""

        def option(name: int, value: int | bytes) -> None:
            sock.queue_option(socket.IPPROTO_TCP, name, value)

        window = _WINDOW << _WINDOW_SCALE
        option(socket.TCP_MAXSEG, _ETHERNET_MSS if self._name == "closed" else _JUMBO_MSS)
        option(abi.TCP_REPAIR, 1)
        for queue in (_RECEIVE_QUEUE, _SEND_QUEUE):
            option(abi.TCP_REPAIR_QUEUE, queue)
            option(abi.TCP_QUEUE_SEQ, _SEQUENCE)
        sock.queue_connect(peer)
        scales = _WINDOW_SCALE | _WINDOW_SCALE << 16
        option(_TCP_REPAIR_OPTIONS, struct.pack("2I", _OPTION_WINDOW_SCALE, scales))
        option(_TCP_REPAIR_WINDOW, struct.pack("5I", _SEQUENCE, window, window, 65535, _SEQUENCE))
        option(abi.TCP_REPAIR, -1)


def _ack(injector: Socket, case: Case, port: int) -> Struct:
    domain = ADDRESS_FAMILIES[case.family]
    ends = b"".join(socket.inet_pton(domain, end.address(case.family)) for end in (PEER, SENDER))
    tcp = struct.pack("!HHIIBBH4x", port, port, _SEQUENCE, 0, 5 << 4, 0x10, _WINDOW)
    if case.family == "ipv4":  # The kernel fills in the length and the checksum.
        packet = struct.pack("!B7xBB2x", 0x45, 64, socket.IPPROTO_TCP) + ends + tcp
    else:
        packet = struct.pack("!IHBB", 6 << 28, len(tcp), socket.IPPROTO_TCP, 64) + ends + tcp
    words = sum(word for (word,) in struct.iter_unpack("!H", ends + tcp))
    total = words + socket.IPPROTO_TCP + len(tcp)
    return Struct("i3I64s", int(injector.fd), _SEQUENCE, total, len(packet), packet)
