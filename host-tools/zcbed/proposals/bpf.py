"""Maps, and programs written as instructions, so that no BPF compiler is needed."""

import errno
import struct
from typing import Literal

from zcbed.errors import KernelFailure
from zcbed.guest.arguments import Argument, Out, Pointer, Struct
from zcbed.guest.process import Call, Process
from zcbed.guest.sockets import Descriptor

HASH, ARRAY, SOCKHASH = 1, 2, 18
CGROUP_SKB, SOCK_OPS, SK_SKB = 8, 13, 14
CGROUP_SOCK_OPS, SK_SKB_VERDICT = 3, 38
R0, R1, R2, R3, R4, R5, R6, R7, FP = *range(8), 10

_MAP_CREATE, _LOOKUP, _UPDATE, _DELETE, _NEXT_KEY, _PROG_LOAD = range(6)
_PROG_ATTACH, _PROG_DETACH = 8, 9
_HELPERS = {"map_lookup_elem": 1, "setsockopt": 49, "sock_hash_update": 70, "sk_release": 86}
_JUMPS = {"==": 0x15, "!=": 0x55}
_MAP_FD, _MAP_VALUE, _KFUNC = 1, 2, 2
_LOG_SIZE = 1 << 16


def _bpf(process: Process, command: int, layout: str, *fields: object) -> Call:
    attributes = Struct(layout, *fields)
    return process.submit("bpf", command, attributes, attributes.size)


class Map(Descriptor):
    def __init__(self, process: Process, kind: int, key: int, value: int, entries: int) -> None:
        """`key` and `value` are sizes."""
        fd = _bpf(process, _MAP_CREATE, "4I", kind, key, value, entries).result()
        super().__init__(process, fd)
        self._key_size, self._value_size = key, value

    def update(self, key: bytes, value: bytes) -> Call:
        return self._element(_UPDATE, key, value)

    def delete(self, key: bytes) -> None:
        self._element(_DELETE, key, None).result()

    def lookup(self, key: bytes) -> bytes:
        self._element(_LOOKUP, key, value := Out(self._value_size)).result()
        return value.data

    def items(self) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        while True:
            call = self._element(_NEXT_KEY, next(reversed(found), None), key := Out(self._key_size))
            if call.status() == -errno.ENOENT:
                return found
            call.result()
            found[key.data] = self.lookup(key.data)

    def _element(self, command: int, key: Argument, value: Argument) -> Call:
        return _bpf(self.process, command, "IPP", self.fd, Pointer(key), Pointer(value))


class Program(Descriptor):
    def attach(self, target: Descriptor, hook: int) -> None:
        _bpf(self.process, _PROG_ATTACH, "3I", target.fd, self.fd, hook).result()

    def detach(self, target: Descriptor, hook: int) -> None:
        _bpf(self.process, _PROG_DETACH, "3I", target.fd, self.fd, hook).result()


class Assembler:
    """All memory accesses are 32 bits wide."""

    def __init__(self) -> None:
        self._code: list[tuple[int, int, int, int | str, int]] = []
        self._labels: dict[str, int] = {}

    def set(self, register: int, value: int) -> None:
        self._code.append((0xB7, register, 0, 0, value))

    def move(self, register: int, source: int, plus: int = 0) -> None:
        self._code.append((0xBF, register, source, 0, 0))
        if plus:
            self._code.append((0x07, register, 0, 0, plus))

    def load(self, register: int, base: int, offset: int) -> None:
        self._code.append((0x61, register, base, offset, 0))

    def store(self, base: int, offset: int, source: int) -> None:
        self._code.append((0x63, base, source, offset, 0))

    def map(self, register: int, map_: Map, *, value: bool = False) -> None:
        """Load a map, or with `value` the address of an array's only element."""
        source = _MAP_VALUE if value else _MAP_FD
        self._code += [(0x18, register, source, 0, int(map_.fd)), (0,) * 5]

    def call(self, helper: str) -> None:
        self._code.append((0x85, 0, 0, 0, _HELPERS[helper]))

    def call_kfunc(self, btf_id: int) -> None:
        self._code.append((0x85, 0, _KFUNC, 0, btf_id))

    def jump_if(self, register: int, test: Literal["==", "!="], value: int, label: str) -> None:
        self._code.append((_JUMPS[test], register, 0, label, value))

    def label(self, name: str) -> None:
        self._labels[name] = len(self._code)

    def exit(self, result: int) -> None:
        self.set(R0, result)
        self._code.append((0x95, 0, 0, 0, 0))

    def program(self, process: Process, kind: int) -> Program:
        code = b""
        for index, (opcode, target, source, offset, value) in enumerate(self._code):
            offset = self._labels[offset] - index - 1 if isinstance(offset, str) else offset
            code += struct.pack("BBhi", opcode, source << 4 | target, offset, value)
        log = Out(_LOG_SIZE)
        fields = (kind, len(self._code), Pointer(code), Pointer("GPL"), 1, log.size, Pointer(log))
        call = _bpf(process, _PROG_LOAD, "IIPPIIP", *fields)
        if call.status() < 0:
            lines = log.data.partition(b"\0")[0].decode(errors="replace").splitlines()[-4:]
            raise KernelFailure("\n".join([f"BPF_PROG_LOAD: {call.outcome()}", *lines]))
        return Program(process, call.result())
