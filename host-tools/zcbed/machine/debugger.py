"""The memory of a guest's kernel, through QEMU's gdb stub. The kernel needs no support for it."""

import contextlib
import re
import socket
import tempfile
from collections.abc import Iterator

from zcbed.errors import MissingFeature, ZcbedError
from zcbed.machine.qemu import Qemu

_DEADLINE = 30.0
_PACKET = re.compile(rb"\$([^#]*)#..")


class Debugger:
    """Addresses are virtual."""

    def __init__(self, port: socket.socket) -> None:
        self._port = port
        self._unread = b""

    def read(self, address: int, size: int) -> bytes:
        """Return up to 2000 bytes, or none if they are not mapped."""
        reply = self._ask(f"m{address:x},{size:x}")
        return bytes.fromhex(reply) if len(reply) == 2 * size else b""

    def write(self, address: int, data: bytes) -> None:
        if self._ask(f"M{address:x},{len(data):x}:{data.hex()}") != "OK":
            raise ZcbedError("QEMU's gdb stub refused to write to the guest's memory")

    def _ask(self, request: str) -> str:
        try:
            self._port.sendall(f"${request}#{sum(request.encode()) % 256:02x}".encode())
            while not (reply := _PACKET.search(self._unread)):
                if not (more := self._port.recv(1 << 16)):
                    raise ConnectionResetError("it hung up")
                self._unread += more
            self._port.sendall(b"+")
        except OSError as error:
            raise ZcbedError(f"QEMU's gdb stub did not answer: {error}") from error
        self._unread = self._unread[reply.end() :]
        return reply[1].decode()


@contextlib.contextmanager
def debugging(qemu: Qemu) -> Iterator[Debugger]:
    """The guest stands still for the block."""

    def serve(device: str) -> None:
        qemu.command("human-monitor-command", **{"command-line": f"gdbserver {device}"})

    # TMPDIR may be too long for the name of a socket.
    with tempfile.TemporaryDirectory(dir="/tmp") as private, socket.socket(socket.AF_UNIX) as port:
        qemu.command("stop")
        try:
            serve(f"unix:{private}/gdb,server=on,wait=off")
            port.settimeout(_DEADLINE)
            if port.connect_ex(f"{private}/gdb"):
                raise MissingFeature("QEMU has no gdb stub for this guest")
            yield Debugger(port)
        finally:
            serve("none")
            qemu.command("cont")
