"""bpf_sock_splice_pair(), from the series `splice-pair`: the program that calls it."""

import functools
import os
import socket
import struct

from zcbed.errors import KernelFailure
from zcbed.guest.guest import Guest
from zcbed.guest.process import AT_FDCWD, errno_name
from zcbed.guest.sockets import Descriptor, Socket
from zcbed.proposals import bpf, btf, lacking
from zcbed.proposals.bpf import FP, R0, R1, R2, R3, R4, R5, R6, R7
from zcbed.zerocopy.abi import SO_BUSY_POLL
from zcbed.zerocopy.trial import Trial

RING_SIZE = 16 << 10

_ACTIVE_ESTABLISHED_CB, _PASSIVE_ESTABLISHED_CB = 4, 5
_CGROUP = "/tmp/cgroup"
_SO_COOKIE = 57
_OP, _LOCAL_PORT, _RCV_NXT, _SND_NXT = 0, 68, 100, 104
"""Offsets in struct bpf_sock_ops."""
_KEY, _PORT = -8, -12
"""Offsets on the program's stack."""
_ONLY, _NOT_CALLED = bytes(4), 1
_SOCKETS = 256
_function_id = functools.lru_cache(1)(btf.function_id)


def require_splice_pair(guest: Guest) -> int:
    """Return the kfunc's BTF id."""
    if (number := _function_id(guest, "bpf_sock_splice_pair")) is None:
        raise lacking(guest, "bpf_sock_splice_pair()", "TCP_SPLICE_PAIR", "splice-pair")
    return number


class Pairing:
    """While the test lasts, a sock_ops program pairs each new TCP connection of the guest.

        if (op == ACTIVE_ESTABLISHED_CB || op == PASSIVE_ESTABLISHED_CB) {
                if ((usec = bpf_map_lookup_elem(&budgets, &local_port)))
                        bpf_setsockopt(ctx, SOL_SOCKET, SO_BUSY_POLL, usec, 4);
                bpf_sock_hash_update(ctx, &sockets, &{snd_nxt, rcv_nxt}, BPF_ANY);
        }
        if (op == PASSIVE_ESTABLISHED_CB &&
            (peer = bpf_map_lookup_elem(&sockets, &{rcv_nxt, snd_nxt}))) {
                result = bpf_sock_splice_pair(ctx, peer);
                bpf_sk_release(peer);
        }

    Sequence numbers are a key that serves both families, across NAT and namespaces.
    """

    def __init__(
        self,
        trial: Trial,
        *,
        callback: int = _PASSIVE_ESTABLISHED_CB,
        peer_key: bytes | None = None,
        inserts_passive: bool = True,
        calls: int = 1,
    ) -> None:
        """The options make a program that misuses the kfunc."""
        guest, agent = trial.guest, trial.guest.agent
        self.kfunc = require_splice_pair(guest)
        self.sockets = trial.keep(bpf.Map(agent, bpf.SOCKHASH, 8, 8, _SOCKETS))
        self._budgets = trial.keep(bpf.Map(agent, bpf.HASH, 4, 4, _SOCKETS))
        self._result = trial.keep(bpf.Map(agent, bpf.ARRAY, 4, 4, 1))
        self._forget_result()

        code = bpf.Assembler()
        code.move(R6, R1)
        code.load(R7, R6, _OP)
        code.jump_if(R7, "==", _ACTIVE_ESTABLISHED_CB, "established")
        code.jump_if(R7, "!=", _PASSIVE_ESTABLISHED_CB if inserts_passive else -1, "pair")
        code.label("established")
        self._set_budget(code)
        self._insert(code)
        code.label("pair")
        code.jump_if(R7, "!=", callback, "out")
        self._find_peer(code, peer_key)
        code.jump_if(R0, "==", 0, "out")
        code.move(R7, R0)
        for _ in range(calls):
            code.move(R1, R6)
            code.move(R2, R7)
            code.call_kfunc(self.kfunc)
        code.map(R1, self._result, value=True)
        code.store(R1, 0, R0)
        code.move(R1, R7)
        code.call("sk_release")
        code.label("out")
        code.exit(1)

        program = trial.keep(code.program(agent, bpf.SOCK_OPS))
        if not guest.exists(_CGROUP):
            agent.post("mkdirat", AT_FDCWD, _CGROUP, 0o755)
            agent.post("mount", "cgroup2", _CGROUP, "cgroup2", 0, None)
        root = trial.keep(Descriptor(agent, agent.open(_CGROUP, os.O_RDONLY).result()))
        program.attach(root, bpf.CGROUP_SOCK_OPS)
        trial.defer(program.detach, root, bpf.CGROUP_SOCK_OPS)

    def outcome(self) -> str:
        """Of the last call since this was asked: "paired", an errno's name, or "not called"."""
        (result,) = struct.unpack("i", self._result.lookup(_ONLY))
        self._forget_result()
        return {0: "paired", _NOT_CALLED: "not called"}.get(result) or errno_name(-result)

    def expect_paired(self) -> None:
        if (outcome := self.outcome()) != "paired":
            raise KernelFailure(f"bpf_sock_splice_pair(): {outcome}")

    def poll_on(self, port: int, microseconds: int) -> None:
        """Have the program set SO_BUSY_POLL for connections with this local port."""
        self._budgets.update(struct.pack("I", port), struct.pack("i", microseconds)).result()

    def remove(self, sock: Socket) -> None:
        cookie = sock.option_bytes(socket.SOL_SOCKET, _SO_COOKIE, 8)
        (key,) = (key for key, value in self.sockets.items().items() if value == cookie)
        self.sockets.delete(key)

    def _forget_result(self) -> None:
        self._result.update(_ONLY, struct.pack("i", _NOT_CALLED)).result()

    def _set_budget(self, code: bpf.Assembler) -> None:
        code.load(R1, R6, _LOCAL_PORT)
        code.store(FP, _PORT, R1)
        code.map(R1, self._budgets)
        code.move(R2, FP, _PORT)
        code.call("map_lookup_elem")
        code.jump_if(R0, "==", 0, "no budget")
        code.move(R1, R6)
        code.set(R2, socket.SOL_SOCKET)
        code.set(R3, SO_BUSY_POLL)
        code.move(R4, R0)
        code.set(R5, 4)
        code.call("setsockopt")
        code.label("no budget")

    def _insert(self, code: bpf.Assembler) -> None:
        for half, field in enumerate((_SND_NXT, _RCV_NXT)):
            code.load(R1, R6, field)
            code.store(FP, _KEY + 4 * half, R1)
        code.move(R1, R6)
        code.map(R2, self.sockets)
        code.move(R3, FP, _KEY)
        code.set(R4, 0)
        code.call("sock_hash_update")

    def _find_peer(self, code: bpf.Assembler, key: bytes | None) -> None:
        for half, field in enumerate((_RCV_NXT, _SND_NXT)):
            if key is None:
                code.load(R1, R6, field)
            else:
                code.set(R1, struct.unpack("ii", key)[half])
            code.store(FP, _KEY + 4 * half, R1)
        code.map(R1, self.sockets)
        code.move(R2, FP, _KEY)
        code.call("map_lookup_elem")


def tcp_bytes(sock: Socket) -> int:
    """How many of the bytes written to a socket were left to TCP, sent yet or not."""
    info = sock.option_bytes(socket.IPPROTO_TCP, socket.TCP_INFO, 216)
    unsent, sent, repeated = struct.unpack("144xI52xQQ", info)
    return int(unsent + sent - repeated)
