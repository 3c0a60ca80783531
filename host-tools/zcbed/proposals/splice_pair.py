"""The series `splice-pair` and `splice-pair-direct`: the program that calls their kfunc."""

import functools
import os
import socket
import struct

from zcbed.errors import KernelFailure, MissingFeature
from zcbed.guest.arguments import Argument
from zcbed.guest.guest import Guest
from zcbed.guest.process import errno_name
from zcbed.guest.sockets import BlockingReceive, Descriptor, Socket
from zcbed.proposals import bpf, btf, lacking
from zcbed.proposals.bpf_object import compiled
from zcbed.proposals.cgroup import cgroup_root
from zcbed.zerocopy.sender import Sender
from zcbed.zerocopy.trial import Trial

RING, DIRECT = "splice-pair", "splice-pair-direct"
RING_SIZE = 16 << 10
STRANGER = bytes(8)
"""The key under which vm/bpf/test_programs.c looks for a socket of the test's choice."""

_KFUNCS = {RING: "bpf_sock_splice_pair", DIRECT: "bpf_tcp_splice_pair"}
_SO_COOKIE = 57
_ONLY, _NOT_CALLED = bytes(4), 1


@functools.lru_cache(1)
def _kfunc_ids(guest: Guest) -> dict[str, int]:
    return btf.function_ids(guest, _KFUNCS.values())


def require_splice_pair(guest: Guest, *wanted: str) -> str:
    """Return which of these series, by default of the two, the kernel has."""
    wanted, present = wanted or (RING, DIRECT), _kfunc_ids(guest)
    for series in wanted:
        if _KFUNCS[series] in present:
            return series
    kfunc = f"{_KFUNCS[wanted[0]]}()"
    if present:  # The two share their option.
        raise MissingFeature(f"the kernel has the other design; --patch {wanted[0]} adds {kfunc}")
    raise lacking(guest, kfunc, "TCP_SPLICE_PAIR", wanted[0])


class Pairing:
    """While the test lasts, vm/bpf/splice_pair.c pairs each new TCP connection of the guest."""

    def __init__(self, trial: Trial, program: str = "splice_pair") -> None:
        """The other programs of vm/bpf/test_programs.c misuse the kfunc."""
        guest, agent = trial.guest, trial.guest.agent
        self._trial = trial
        self.series = require_splice_pair(guest)
        self.room = RING_SIZE if self.series == RING else 0
        """How many bytes a pair takes that no reader waits for."""
        self._object = compiled("test_programs.c", f"-DKFUNC={_KFUNCS[self.series]}")
        self.maps = {
            name: trial.keep(bpf.Map(agent, **attributes))
            for name, attributes in self._object.maps.items()
        }
        self._forget_result()

        root = trial.keep(Descriptor(agent, agent.open(cgroup_root(guest), os.O_RDONLY).result()))
        loaded = self.load(program)
        loaded.attach(root)
        trial.defer(loaded.detach, root)

    def load(self, program: str) -> bpf.Program:
        guest = self._trial.guest
        numbers = {name: int(map_.fd) for name, map_ in self.maps.items()} | _kfunc_ids(guest)
        return self._trial.keep(bpf.Program(guest.agent, *self._object.link(program, numbers)))

    def outcome(self) -> str:
        """Of the last call since this was asked: "paired", an errno's name, or "not called"."""
        (result,) = struct.unpack("i", self.maps["result"].lookup(_ONLY))
        self._forget_result()
        return {0: "paired", _NOT_CALLED: "not called"}.get(result) or errno_name(-result)

    def expect_paired(self, flow: Sender | None = None) -> None:
        """The audit of `flow` then allows for the option memory that its channel takes."""
        if (outcome := self.outcome()) != "paired":
            raise KernelFailure(f"{_KFUNCS[self.series]}(): {outcome}")
        if flow:
            flow.allow_option_memory()

    def poll_on(self, port: int, microseconds: int) -> None:
        """Have the program set SO_BUSY_POLL for connections with this local port."""
        self.maps["budgets"].update(struct.pack("I", port), struct.pack("i", microseconds)).result()

    def removal(self, sock: Socket) -> tuple[Argument, ...]:
        """The arguments of the bpf() that takes a socket out of the program's map."""
        cookie, sockets = sock.option_bytes(socket.SOL_SOCKET, _SO_COOKIE, 8), self.maps["sockets"]
        (key,) = (key for key, value in sockets.items().items() if value == cookie)
        return sockets.deletion(key)

    def remove(self, sock: Socket) -> None:
        self._trial.guest.agent.call("bpf", *self.removal(sock))

    def _forget_result(self) -> None:
        self.maps["result"].update(_ONLY, struct.pack("i", _NOT_CALLED)).result()


def waiting_reader(sock: Socket, size: int, flags: int = 0) -> BlockingReceive:
    """A read that has gone to sleep. Without one, the single-copy design leaves all to TCP."""
    reading = sock.start_receive(size, flags)
    if not reading.call.blocks():
        raise KernelFailure(f"a read that had to wait gave {reading.outcome()}")
    return reading


def tcp_bytes(sock: Socket) -> int:
    """How many of the bytes written to a socket were left to TCP, sent yet or not."""
    info = sock.option_bytes(socket.IPPROTO_TCP, socket.TCP_INFO, 216)
    unsent, sent, repeated = struct.unpack("144xI52xQQ", info)
    return int(unsent + sent - repeated)
