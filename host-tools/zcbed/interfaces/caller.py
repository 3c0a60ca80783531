"""Messages and system calls as a 64-bit program makes them, or a 32-bit one."""

import struct
from collections.abc import Sequence

from zcbed.guest.process import Call
from zcbed.guest.sockets import Socket
from zcbed.zerocopy.memory import Buffer, Memory
from zcbed.zerocopy.trial import Trial

_I386_CALLS = {"sendmmsg": 345, "sendmsg": 370}
_BELOW_4_GIB = 0x8000_0000
"""And above what MAP_32BIT hands out."""


class Caller:
    def __init__(self, trial: Trial, compat: bool = False) -> None:
        """With `compat` it is 32-bit, and can point only into its own `memory`."""
        self._compat = compat
        self.word, self.memory = "Q", trial.memory
        if compat:
            trial.guest.require("IA32_EMULATION")
            self.word, self.memory = "I", Memory(trial.guest, _BELOW_4_GIB)
            trial.defer(self.memory.release, None)

    def headers(self, payloads: Sequence[Buffer], control: Buffer | None = None) -> Buffer:
        """Lay out an mmsghdr, which begins with a msghdr, for each payload."""
        process = payloads[0].mapping.process
        vector, header = struct.Struct(2 * self.word), struct.Struct(8 * self.word)
        parts = b"".join(vector.pack(payload.address, len(payload)) for payload in payloads)
        vectors = self.memory.buffer(parts, process=process)
        places = range(vectors.address, vectors.address + len(vectors), vector.size)
        extra = (control.address, len(control)) if control else (0, 0)
        headers = b"".join(header.pack(0, 0, place, 1, *extra, 0, 0) for place in places)
        return self.memory.buffer(headers, process=process)

    def submit(self, name: str, sock: Socket, headers: Buffer, *arguments: int) -> Call:
        """Queue a sendmsg or a sendmmsg."""
        process = headers.mapping.process
        if not self._compat:
            return process.submit(name, sock.fd, headers.address, *arguments)
        call = process.submit("i386_call", _I386_CALLS[name], sock.fd, headers.address, *arguments)
        call.name = f"32-bit {name}"
        return call
