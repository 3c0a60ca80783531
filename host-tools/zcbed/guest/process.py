"""A process in the guest that makes any system call on the host's behalf."""

import errno
import os
import signal
from collections.abc import Callable
from typing import Self

from zcbed.errors import ZcbedError
from zcbed.guest import channel as wire
from zcbed.guest.arguments import BY_POINTER, Argument, Layout, Out, Struct
from zcbed.guest.channel import Channel
from zcbed.guest.patience import Patience

AT_FDCWD = -100
_BACKGROUND_SLOTS = 16


def errno_name(number: int) -> str:
    # Python knows this one by its other name, which the kernel uses for something else.
    return "EOPNOTSUPP" if number == errno.EOPNOTSUPP else errno.errorcode.get(number, str(number))


class GuestError(OSError):
    """A system call failed in the guest. Unless a test expected that, the kernel fails it."""

    def __str__(self) -> str:
        return f"{self.filename} failed with {errno_name(self.errno or 0)}"


def outcome_of(status: int) -> str:
    return "ok" if status >= 0 else errno_name(-status)


class Call:
    """A call on its way. Passed to a later call of the same process, it stands for its result."""

    def __init__(self, process: "Process", name: str, tag: int, layout: Layout | None) -> None:
        self.process = process
        self.name = name
        self.tag = tag
        self._layout = layout
        self.returned: int | None = None

    def status(self, seconds: float | None = None) -> int:
        """Wait for the result, which is minus the errno if the call failed."""
        if self.returned is None:
            seconds = seconds or self.process.patience.hang_seconds
            self.returned, data = self.process.channel.reply(self.tag, seconds, self.name)
            if self._layout:
                self._layout.distribute(data)
        return self.returned

    def result(self, seconds: float | None = None) -> int:
        """Wait for the result, and raise GuestError if this call or a posted one failed."""
        status = self.status(seconds)
        self.process.check_posted(self.tag)
        if status < 0:
            raise GuestError(-status, os.strerror(-status), self.name)
        return status

    def outcome(self) -> str:
        """Wait for the result, and return "ok" or the name of the errno."""
        return outcome_of(self.status())

    def __index__(self) -> int:
        return self.result()


class BackgroundCall(Call):
    """A call in a thread of its own, which may block while the test goes on."""

    thread: int

    def done(self) -> bool:
        self.process.call("nothing")
        return self.returned is not None or self.process.channel.arrived(self.tag)

    def blocks(self) -> bool:
        """Wait until the call either sleeps in the kernel or returns, and say which."""
        self.process.patience.until(
            lambda: self._sleeping() or self.done(), f"{self.name} neither blocked nor returned"
        )
        return not self.done()

    def finish(self) -> int:
        """Wait for a call that is due to return, and give its result."""
        if self.returned is None:
            self.process.patience.until(
                lambda: self.process.channel.arrived(self.tag, 0.02) or self.done(),
                f"{self.name} is still blocked",
            )
        return self.result()

    def _sleeping(self) -> bool:
        # The file names a call only while the thread sleeps in it.
        try:
            state = self.process.read_file(f"/proc/{self.thread}/syscall")
        except GuestError:
            return False
        return state.split()[0] == str(self.process.channel.call_numbers[self.name])


class Process:
    def __init__(
        self, channel: Channel, patience: Patience, pid: int, scratch: range, worker: int = 0
    ) -> None:
        self.channel = channel
        self.patience = patience
        self.pid = pid
        self.namespace: object = None
        """The network namespace that the process is in, as `Namespace.enter` last left it."""
        self._scratch = scratch
        self._worker = worker
        self._posted: list[Call] = []
        self._slot_size = len(scratch) // 2 // _BACKGROUND_SLOTS
        self._slots: dict[int, Call | None]
        self._slots = dict.fromkeys(scratch[len(scratch) // 2 :: self._slot_size])
        """Room for the arguments of a background call, and the last call that had it."""

    def call(self, name: str, *arguments: Argument) -> int:
        """Make a system call and return its result, or raise GuestError."""
        return self.submit(name, *arguments).result()

    def submit(self, name: str, *arguments: Argument) -> Call:
        """Queue a call. Nothing is sent until some result is asked for."""
        layout = self._lay_out(arguments, self._scratch.start, len(self._scratch) // 2)
        return Call(self, name, self._queue(name, arguments, layout), layout)

    def post(self, name: str, *arguments: Argument) -> Call:
        """Queue a call that must succeed. If it does not, the next result raises its error."""
        call = self.submit(name, *arguments)
        self._posted.append(call)
        return call

    def start(self, name: str, *arguments: Argument) -> BackgroundCall:
        address = self._free_slot()
        layout = self._lay_out(arguments, address, self._slot_size)
        tag = self._queue(name, arguments, layout, address, wire.BACKGROUND)
        call = BackgroundCall(self, name, tag, layout)
        self._slots[address] = call if layout else None
        call.thread = Call(self, name, tag | wire.TAG_STARTED, None).status()
        return call

    def sync(self) -> None:
        """Return once every queued call has been made."""
        self.call("nothing")

    def check_posted(self, before: int) -> None:
        if self._posted and self._posted[0].tag <= before:
            due = [call for call in self._posted if call.tag <= before]
            del self._posted[: len(due)]
            for call in [call for call in due if call.status() < 0]:
                call.result()

    def poke(self, address: int, data: bytes) -> None:
        """Queue a write to the process's memory."""
        self._posted.append(self._transfer(address, data, 0))

    def peek(self, address: int, size: int) -> bytes:
        return self.queue_peek(address, size)()

    def queue_peek(self, address: int, size: int) -> Callable[[], bytes]:
        """Queue a read of the process's memory. Call the result, once, to get the bytes."""
        tag = self._transfer(address, b"", size).tag

        def content() -> bytes:
            self.check_posted(tag - 1)
            return self.channel.reply(tag, self.patience.hang_seconds, "a read of memory").data

        return content

    def open(self, path: str, flags: int = os.O_RDONLY) -> Call:
        call = self.post("openat", AT_FDCWD, path, flags | os.O_CLOEXEC, 0o644)
        call.name = f"opening {path}"
        return call

    def read_file(self, path: str) -> str:
        return self.read_bytes(path).decode(errors="replace")

    def read_bytes(self, path: str) -> bytes:
        file, content = self.open(path), b""
        try:
            while True:
                first, second = Out(1 << 20, counted=True), Out(1 << 20, counted=True)
                self.post("read", file, first, first.size)
                more = self.call("read", file, second, second.size)
                content += first.data + second.data
                if not more:
                    return content
        finally:
            if not self.channel.lost and file.status() >= 0:
                self.post("close", file)

    def write_file(self, path: str, content: str | bytes) -> None:
        """Queue a write to a file, creating it if need be."""
        data = content.encode() if isinstance(content, str) else content
        file = self.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        self.post("write", file, data, len(data)).name = f"writing {data[:40]!r} to {path}"
        self.post("close", file)

    def fork(self) -> "Worker":
        """Start a worker with a copy of this process's memory and descriptors."""
        pid = Struct("i", 0)
        return Worker(self, self.call("fork_worker", pid), pid.values[0])

    def _free_slot(self) -> int:
        for _ in range(2):
            for address, call in self._slots.items():
                if call is None or call.returned is not None or self.channel.arrived(call.tag):
                    return address
            self.sync()
        raise ZcbedError(f"at most {_BACKGROUND_SLOTS} calls with pointers can block at once")

    def _lay_out(self, arguments: tuple[Argument, ...], address: int, room: int) -> Layout | None:
        if not (pointed := [each for each in arguments if isinstance(each, BY_POINTER)]):
            return None
        layout = Layout(pointed, address)
        if layout.size > room:
            raise ZcbedError(f"a call's arguments may take at most {room >> 20} MiB")
        return layout

    def _queue(
        self,
        name: str,
        arguments: tuple[Argument, ...],
        layout: Layout | None,
        address: int | None = None,
        flags: int = 0,
    ) -> int:
        words, references, layout = [0] * 6, 0, layout or _NO_LAYOUT
        for index, argument in enumerate(arguments):
            if type(argument) is int:
                words[index] = argument % 2**64
            elif isinstance(argument, Call) and argument.process is self:
                if argument.returned is None:
                    words[index] = argument.tag
                    references |= 1 << index
                else:
                    words[index] = argument.returned % 2**64
            else:
                words[index] = layout.word(argument)
        tag = self.channel.new_tag()
        header = wire.REQUEST.pack(
            *(tag, self._worker, flags | wire.COUNTED * layout.counted, references),
            *(
                self.channel.call_numbers[name],
                len(layout.data),
                layout.out_offset,
                layout.out_size,
            ),
            *(address or self._scratch.start, *words),
        )
        self.channel.queue(header + layout.data)
        return tag

    def _transfer(self, address: int, data: bytes, size: int) -> Call:
        tag, nothing = self.channel.new_tag(), self.channel.call_numbers["nothing"]
        fields = (tag, self._worker, 0, 0, nothing, len(data), 0, size, address, *[0] * 6)
        self.channel.queue(wire.REQUEST.pack(*fields) + data)
        return Call(self, "a write to memory", tag, None)


_NO_LAYOUT = Layout((), 0)


class Worker(Process):
    """A child of the agent, for what needs another user or address space, or must die."""

    def __init__(self, parent: Process, requests: int, pid: int) -> None:
        super().__init__(parent.channel, parent.patience, pid, parent._scratch, requests)
        self.namespace = parent.namespace
        self._parent = parent
        self.alive = True

    def become(self, uid: int) -> None:
        """Drop root and every capability for good."""
        self.post("setresgid", uid, uid, uid)
        self.call("setresuid", uid, uid, uid)

    def kill(self) -> BackgroundCall:
        """Send SIGKILL. The returned call ends once the process has released all that it held."""
        self.alive = False
        self._parent.post("kill", self.pid, signal.SIGKILL)
        self._parent.post("close", self._worker)
        return self._parent.start("wait4", self.pid, None, 0, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.alive and not self.channel.lost:
            self.kill().finish()
