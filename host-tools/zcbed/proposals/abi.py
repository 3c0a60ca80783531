"""sendmsg's structures as a 64-bit and as a 32-bit program lays them out."""

import struct
from dataclasses import dataclass

from zcbed.guest.process import Call
from zcbed.guest.sockets import Socket
from zcbed.zerocopy.memory import Buffer

_I386_CALLS = {"sendmmsg": 345, "sendmsg": 370}


@dataclass(frozen=True)
class Abi:
    word: str
    """A pointer or size_t, in `struct` notation."""

    @property
    def control_header(self) -> struct.Struct:
        return struct.Struct(f"{self.word}ii")

    def vector(self, buffer: Buffer) -> bytes:
        return struct.pack(2 * self.word, buffer.address, len(buffer))

    def message(self, vector: int, control: Buffer) -> bytes:
        """A struct mmsghdr, which begins with a struct msghdr."""
        return struct.pack(8 * self.word, 0, 0, vector, 1, control.address, len(control), 0, 0)

    def submit(self, sock: Socket, name: str, *arguments: int) -> Call:
        if self is NATIVE:
            return sock.process.submit(name, sock.fd, *arguments)
        call = sock.process.submit("i386_call", _I386_CALLS[name], sock.fd, *arguments)
        call.name = f"32-bit {name}"
        return call


NATIVE, COMPAT = Abi("Q"), Abi("I")
