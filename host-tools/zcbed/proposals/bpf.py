"""Maps and programs in a guest."""

import errno

from zcbed.errors import KernelFailure
from zcbed.guest.arguments import Argument, Out, Pointer, Struct
from zcbed.guest.process import Call, Process
from zcbed.guest.sockets import Descriptor

_MAP_CREATE, _LOOKUP, _UPDATE, _DELETE, _NEXT_KEY, _PROG_LOAD = range(6)
_PROG_ATTACH, _PROG_DETACH = 8, 9
_SECTIONS = {
    "sockops": (13, 3),
    "cgroup_skb/egress": (8, 1),
    "sk_skb/verdict": (14, 38),
    "sk_msg": (16, 7),
}
"""The type of program that each holds, and the hook to which that attaches."""
_INSTRUCTION_SIZE, _LOG_SIZE = 8, 1 << 16


def _bpf(process: Process, command: int, layout: str, *fields: object) -> Call:
    attributes = Struct(layout, *fields)
    return process.submit("bpf", command, attributes, attributes.size)


class Map(Descriptor):
    def __init__(
        self, process: Process, type: int, key_size: int, value_size: int, max_entries: int
    ) -> None:
        fd = _bpf(process, _MAP_CREATE, "4I", type, key_size, value_size, max_entries).result()
        super().__init__(process, fd)
        self._key_size, self._value_size = key_size, value_size

    def update(self, key: bytes, value: bytes) -> Call:
        return self._element(_UPDATE, key, value)

    def deletion(self, key: bytes) -> tuple[Argument, ...]:
        """The arguments of the bpf() that deletes an element."""
        attributes = Struct("IP", self.fd, Pointer(key))
        return _DELETE, attributes, attributes.size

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
    def __init__(self, process: Process, section: str, code: bytes) -> None:
        kind, self._hook = _SECTIONS[section]
        log, count = Out(_LOG_SIZE), len(code) // _INSTRUCTION_SIZE
        fields = (kind, count, Pointer(code), Pointer("GPL"), 1, log.size, Pointer(log))
        call = _bpf(process, _PROG_LOAD, "IIPPIIP", *fields)
        if call.status() < 0:
            # Recent verifiers follow the cause with paragraphs of advice.
            lines = log.data.partition(b"\0")[0].decode(errors="replace").splitlines()[-40:]
            raise KernelFailure("\n".join([f"BPF_PROG_LOAD: {call.outcome()}", *lines]))
        super().__init__(process, call.result())

    def attach(self, target: Descriptor) -> None:
        _bpf(self.process, _PROG_ATTACH, "3I", target.fd, self.fd, self._hook).result()

    def detach(self, target: Descriptor) -> None:
        _bpf(self.process, _PROG_DETACH, "3I", target.fd, self.fd, self._hook).result()
