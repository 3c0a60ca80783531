"""A program in the guest that is attached to our own standard streams."""

import contextlib
import errno
import fcntl
import os
import select
import struct
import termios
import tty
from collections.abc import Iterator, Sequence

from zcbed.guest.arguments import Out, Pointer, Struct, timespec
from zcbed.guest.guest import Guest
from zcbed.guest.process import BackgroundCall, GuestError

_TIOCSPTLCK, _TIOCGPTPEER = 0x40045431, 0x5441
_CHUNK = 1 << 16
_LOOK_SECONDS = 1.0  # How soon a resized window or a hung guest is noticed.


class Attached:
    """On a terminal the program gets one too; otherwise three pipes, which carry any bytes."""

    def __init__(self, guest: Guest, argv: Sequence[str]) -> None:
        self._guest, self._agent = guest, guest.agent
        self._on_terminal = all(map(os.isatty, range(3)))
        self._window = b""
        self._unsent = b""
        self._outputs: dict[int, int] = {}
        """Our descriptor for each of the guest's that is still open."""
        self._input: int | None = None
        theirs = self._make_terminal() if self._on_terminal else self._make_pipes()

        session = ["setsid", "-c"] if self._on_terminal else ["setsid"]
        words = [Pointer(os.fsencode(word) + b"\0") for word in (*session, *argv)]
        self._pid = self._agent.call("spawn", Struct("P" * (len(words) + 1), *words, 0), *theirs)
        for descriptor in set(theirs):
            self._agent.post("close", descriptor)
        self._ended = self._agent.call("pidfd_open", self._pid, 0)
        self._wakeup = self._agent.call("eventfd2", 0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def wait(self) -> int:
        """Relay until the program ends, and return its status as a shell would."""
        with _raw_terminal() if self._on_terminal else contextlib.nullcontext():
            ended = False
            while not ended:
                ended = self._await_event()
                self._send_input()
                # At the end, all that the pipes can hold; its children may write for ever.
                for _ in range(32 if ended else 1):
                    if not self._relay_output():
                        break
        status = Struct("i", 0)
        self._agent.call("wait4", self._pid, status, 0, None)
        code = os.waitstatus_to_exitcode(status.values[0])
        return code if code >= 0 else 128 - code

    def _make_pipes(self) -> list[int]:
        theirs = []
        for stream in range(3):
            ends = Struct("ii", 0, 0)
            self._agent.call("pipe2", ends, os.O_CLOEXEC)
            ours, other = ends.values if stream else reversed(ends.values)
            self._agent.post("fcntl", ours, fcntl.F_SETFL, os.O_NONBLOCK)
            theirs.append(other)
            if stream:
                self._outputs[ours] = stream
            else:
                self._input = ours
        return theirs

    def _make_terminal(self) -> list[int]:
        flags = os.O_RDWR | os.O_NOCTTY
        self._input = self._agent.open("/dev/ptmx", flags | os.O_NONBLOCK).result()
        self._outputs[self._input] = 1
        self._agent.post("ioctl", self._input, _TIOCSPTLCK, struct.pack("i", 0))
        self._resize()
        return [self._agent.call("ioctl", self._input, _TIOCGPTPEER, flags | os.O_CLOEXEC)] * 3

    def _resize(self) -> None:
        window = fcntl.ioctl(1, termios.TIOCGWINSZ, bytes(8))
        if window != self._window:
            self._window = window
            self._agent.post("ioctl", self._input, termios.TIOCSWINSZ, window)

    def _await_event(self) -> bool:
        """Sleep on both sides until either has something. Return whether the program ended."""
        if self._on_terminal:
            self._resize()
        watched = [(fd, select.POLLIN) for fd in (self._ended, self._wakeup, *self._outputs)]
        if self._unsent and self._input is not None:
            watched.append((self._input, select.POLLOUT))
        table = Struct("ihh" * len(watched), *(x for pair in watched for x in (*pair, 0)))
        poll = self._agent.start("ppoll", table, len(watched), timespec(_LOOK_SECONDS), None, 0)
        if self._input_comes_first(poll):
            self._agent.post("write", self._wakeup, struct.pack("Q", 1), 8)
            poll.result()
            self._agent.post("read", self._wakeup, Out(8), 8)
            self._take_input()
        poll.result()
        return bool(table.values[2])

    def _input_comes_first(self, poll: BackgroundCall) -> bool:
        if self._unsent or self._input is None:
            return False
        # A program that prints without pause must still get its Ctrl-C.
        seconds = 0 if self._agent.channel.arrived(poll.tag) else 2 * _LOOK_SECONDS
        return 0 in select.select([0, self._guest.qemu.agent_port.fileno()], [], [], seconds)[0]

    def _take_input(self) -> None:
        try:
            self._unsent = os.read(0, _CHUNK)
        except OSError:
            self._unsent = b""
        if not self._unsent:
            self._close_input()

    def _send_input(self) -> None:
        if self._unsent:
            written = self._agent.submit("write", self._input, self._unsent, len(self._unsent))
            if written.status() >= 0:
                self._unsent = self._unsent[written.status() :]
            elif written.status() != -errno.EAGAIN:
                self._close_input()

    def _close_input(self) -> None:
        self._agent.post("close", self._input)
        if self._input in self._outputs:
            del self._outputs[self._input]
        self._input, self._unsent, self._on_terminal = None, b"", False

    def _relay_output(self) -> bool:
        relayed = False
        for source, target in list(self._outputs.items()):
            chunk = Out(_CHUNK, counted=True)
            try:
                self._agent.call("read", source, chunk, chunk.size)
            except GuestError as error:
                if error.errno == errno.EAGAIN:
                    continue
            if not chunk.data:
                del self._outputs[source]
            with open(target, "wb", closefd=False) as stream:
                relayed |= bool(stream.write(chunk.data))
        return relayed


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    saved = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # The terminal may have hung up.
            termios.tcsetattr(0, termios.TCSADRAIN, saved)
