"""A socket in the guest, much as the `socket` module offers one on the host."""

import contextlib
import errno
import select
import socket
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from zcbed.errors import KernelFailure
from zcbed.guest.arguments import Argument, Out, Pointer, Struct, iovecs, timespec
from zcbed.guest.process import Call, GuestError, Process, errno_name

_SO_ATTACH_FILTER, _SO_DETACH_FILTER, _SO_MEMINFO = 26, 27, 55
_BPF_RETURN_ZERO = struct.pack("HBBI", 0x06, 0, 0, 0)
MSGHDR = "PIPNPNi0P"
MMSGHDR = f"{MSGHDR}I0P"
_CMSG_HEADER = struct.Struct("Nii")
_MEMINFO = struct.Struct("9i")
_QUANTUM = 4096


class ControlMessage(NamedTuple):
    level: int
    type: int
    data: bytes


class Message(NamedTuple):
    data: bytes
    control: list[ControlMessage]
    flags: int


class MemoryInfo(NamedTuple):
    """SO_MEMINFO."""

    rmem_alloc: int
    rcvbuf: int
    wmem_alloc: int
    sndbuf: int
    fwd_alloc: int
    wmem_queued: int
    optmem: int
    backlog: int
    drops: int

    def check_reserve(self) -> None:
        """With nothing queued, all that a socket has reserved is unused, and whole pages."""
        idle = not (self.rmem_alloc or self.wmem_queued)
        if self.fwd_alloc < 0 or (idle and self.fwd_alloc % _QUANTUM):
            raise KernelFailure(f"sk_forward_alloc of an idle socket is {self.fwd_alloc}")


def inet_address(host: str, port: int) -> bytes:
    if ":" in host:
        packed = socket.inet_pton(socket.AF_INET6, host)
        return struct.pack("H", socket.AF_INET6) + struct.pack("!HI16sI", port, 0, packed, 0)
    return struct.pack("H", socket.AF_INET) + struct.pack("!H4s8x", port, socket.inet_aton(host))


def pack_control(messages: Sequence[ControlMessage], word: str = "N") -> bytes:
    """`word` is the caller's size_t, in `struct` notation."""
    header, alignment = struct.Struct(f"{word}ii"), struct.calcsize(word)
    return b"".join(
        header.pack(header.size + len(data), level, kind) + data + bytes(-len(data) % alignment)
        for level, kind, data in messages
    )


def parse_control(data: bytes) -> list[ControlMessage]:
    messages = []
    while len(data) >= _CMSG_HEADER.size:
        size, level, kind = _CMSG_HEADER.unpack_from(data)
        messages.append(ControlMessage(level, kind, data[_CMSG_HEADER.size : size]))
        data = data[max(size + -size % 8, _CMSG_HEADER.size) :]
    return messages


def message_header(
    parts: Sequence[tuple[Argument, int]],
    address: bytes | None = None,
    control: Sequence[ControlMessage] = (),
) -> Struct:
    packed = pack_control(control)
    return Struct(
        MSGHDR,
        *(Pointer(address), len(address or b""), Pointer(iovecs(parts)), len(parts)),
        *(Pointer(packed or None), len(packed), 0),
    )


class PendingMessage:
    """A queued, non-blocking `recvmsg`."""

    def __init__(self, sock: "Socket", size: int, flags: int) -> None:
        self._data, self._control = Out(size, counted=True), Out(256)
        vector = Pointer(iovecs([(self._data, size)]))
        self._header = Struct(MSGHDR, 0, 0, vector, 1, Pointer(self._control), 256, 0)
        self._call = sock.process.submit("recvmsg", sock.fd, self._header, flags)

    def get(self) -> Message | None:
        """Return the message, or None for EAGAIN."""
        if self._call.status() == -errno.EAGAIN:
            return None
        self._call.result()
        *_, control_size, flags = self._header.values
        return Message(self._data.data, parse_control(self._control.data[:control_size]), flags)


class BlockingReceive:
    """A `recv` in a thread of its own."""

    def __init__(self, sock: "Socket", size: int, flags: int) -> None:
        self._data = Out(size, counted=True)
        self.call = sock.process.start("recvfrom", sock.fd, self._data, size, flags, None, None)

    def data(self) -> bytes:
        """Wait for a call that is due to return."""
        self.call.finish()
        return self._data.data

    def outcome(self) -> str:
        with contextlib.suppress(GuestError):
            self.call.finish()
        return self.call.outcome()


class Descriptor:
    """An open file of a process, which a `with` block closes."""

    def __init__(self, process: Process, fd: Call | int) -> None:
        self.process = process
        self.fd = fd
        self.closed = False

    def close(self) -> None:
        """Queue the close."""
        if not self.closed:
            self.closed = True
            self.process.post("close", self.fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Socket(Descriptor):
    """Methods named `queue_*` wait for nothing: an error surfaces at the next result."""

    def queue_option(self, level: int, name: int, value: int | bytes) -> Call:
        data = struct.pack("i", value) if isinstance(value, int) else value
        call = self.process.post("setsockopt", self.fd, level, name, data, len(data))
        call.name = f"setsockopt({level}, {name})"
        return call

    def set_option(self, level: int, name: int, value: int | bytes) -> None:
        self.queue_option(level, name, value).result()

    def try_option(self, level: int, name: int, value: int) -> str:
        """Set an option, and return "ok" or the name of the errno."""
        data = struct.pack("i", value)
        return self.process.submit("setsockopt", self.fd, level, name, data, len(data)).outcome()

    def reject_everything(self, on: bool = True) -> None:
        """Attach a socket filter that drops each packet, or detach it."""
        program = Struct("HP", 1, Pointer(_BPF_RETURN_ZERO))
        name = _SO_ATTACH_FILTER if on else _SO_DETACH_FILTER
        self.process.call("setsockopt", self.fd, socket.SOL_SOCKET, name, program, program.size)

    def reset_on_close(self) -> None:
        self.queue_option(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def pending_error(self) -> str | None:
        """Read SO_ERROR, which clears it."""
        error = self.option(socket.SOL_SOCKET, socket.SO_ERROR)
        return errno_name(error) if error else None

    def option_bytes(self, level: int, name: int, size: int) -> bytes:
        value, length = Out(size), Struct("i", size)
        self.process.call("getsockopt", self.fd, level, name, value, length)
        return value.data[: length.values[0]]

    def option(self, level: int, name: int) -> int:
        return int.from_bytes(self.option_bytes(level, name, 4), "little", signed=True)

    def memory(self) -> MemoryInfo:
        return self.queue_memory()()

    def queue_memory(self) -> Callable[[], MemoryInfo]:
        value, size = Out(_MEMINFO.size), Struct("i", _MEMINFO.size)
        arguments = (self.fd, socket.SOL_SOCKET, _SO_MEMINFO, value, size)
        call = self.process.submit("getsockopt", *arguments)

        def memory() -> MemoryInfo:
            call.result()
            return MemoryInfo(*_MEMINFO.unpack(value.data))

        return memory

    def queue_bind(self, address: bytes) -> Call:
        return self.process.post("bind", self.fd, address, len(address))

    def queue_connect(self, address: bytes) -> Call:
        return self.process.post("connect", self.fd, address, len(address))

    def queue_listen(self) -> Call:
        return self.process.post("listen", self.fd, 8)

    def queue_accept(self) -> "Socket":
        accepted = self.process.post("accept4", self.fd, None, None, socket.SOCK_CLOEXEC)
        return Socket(self.process, accepted)

    def queue_deadline(self) -> None:
        """Make blocking calls give up, rather than hang the agent."""
        seconds = self.process.patience.seconds
        timeval = struct.pack("qq", int(seconds), int(seconds % 1 * 1e6))
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            self.queue_option(socket.SOL_SOCKET, option, timeval)

    def send(self, data: bytes, flags: int = 0, address: bytes | None = None) -> int:
        size = len(address or b"")
        return self.process.call("sendto", self.fd, data, len(data), flags, address, size)

    def queue_receive(self, size: int = 1 << 16, flags: int = 0) -> PendingMessage:
        return PendingMessage(self, size, flags | socket.MSG_DONTWAIT)

    def receive(self, size: int = 1 << 16, flags: int = 0) -> Message | None:
        """Return what is queued, or None if nothing is."""
        return self.queue_receive(size, flags).get()

    def start_receive(self, size: int, flags: int = 0) -> BlockingReceive:
        return BlockingReceive(self, size, flags)

    def next_message(self, size: int = 1 << 16) -> Message:
        """Wait for a message that is due."""
        patience, found = self.process.patience, list[Message]()

        def arrived() -> bool:
            self.queue_wait(select.POLLIN, patience.seconds / 8)
            found.extend(filter(None, [self.receive(size)]))
            return bool(found)

        patience.until(arrived, "nothing arrived on a socket")
        return found[0]

    def queue_wait(self, events: int, seconds: float) -> Struct:
        """Queue a poll. Afterwards the last of the structure's values holds the events."""
        watched = Struct("ihh", int(self.fd), events, 0)
        self.process.post("ppoll", watched, 1, timespec(seconds), None, 0)
        return watched

    def poll(self, events: int = 0, seconds: float = 0) -> int:
        watched = self.queue_wait(events, seconds)
        self.process.sync()
        return int(watched.values[2])

    def ioctl(self, request: int, argument: Argument) -> int:
        return self.process.call("ioctl", self.fd, request, argument)
