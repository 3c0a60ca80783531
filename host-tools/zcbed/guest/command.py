"""Programs in the guest."""

import os
import shlex
import signal
from collections.abc import Sequence

from zcbed.errors import ZcbedError
from zcbed.guest.arguments import Out, Pointer, Struct
from zcbed.guest.process import Call, GuestError, Process

_OUTPUT_LIMIT = 16 << 20


class CommandFailed(ZcbedError):
    pass


class Command:
    """A running program. Its output collects in memory, so it never blocks on a pipe."""

    def __init__(self, process: Process, argv: Sequence[str], stdin: str = "") -> None:
        self._process = process
        self._argv = list(argv)
        self._stdin = stdin
        self._streams = [process.post("memfd_create", "stream", os.MFD_CLOEXEC) for _ in range(3)]
        process.post("pwrite64", self._streams[0], stdin, len(stdin.encode()), 0)
        words = [Pointer(os.fsencode(word) + b"\0") for word in argv]
        vector = Struct("P" * (len(words) + 1), *words, 0)
        try:
            self.pid = process.call("spawn", vector, *self._streams)
        except GuestError as error:
            raise CommandFailed(f"cannot start {argv[0]} in the guest: {error.strerror}") from None
        self.status: int | None = None
        self.stdout = self.stderr = b""

    def refresh(self) -> None:
        """Fetch the output so far into `stdout` and `stderr`."""
        outputs = [Out(_OUTPUT_LIMIT, counted=True) for _ in range(2)]
        for stream, output in zip(self._streams[1:], outputs, strict=True):
            self._process.post("pread64", stream, output, output.size, 0)
        self._process.sync()
        self.stdout, self.stderr = (output.data for output in outputs)

    def wait(self, *, check: bool = True, seconds: float | None = None) -> str:
        """Wait for the end and return the standard output."""
        if self.status is None:
            status = Struct("i", 0)
            waiting: Call = self._process.submit("wait4", self.pid, status, 0, None)
            waiting.name = f"`{shlex.join(self._argv)}`"
            waiting.result(seconds)
            self.status = os.waitstatus_to_exitcode(status.values[0])
            self.refresh()
            for stream in self._streams:
                self._process.post("close", stream)
        if check and self.status:
            output = (self.stdout + self.stderr).decode(errors="replace").strip()
            given = f"\nits input was:\n{self._stdin}" if self._stdin else ""
            command = shlex.join(self._argv)
            raise CommandFailed(f"`{command}` exited with {self.status}: {output}{given}")
        return self.stdout.decode(errors="replace")

    def stop(self, signal_number: int = signal.SIGTERM) -> None:
        if self.status is None:
            self._process.post("kill", self.pid, signal_number)
            self.wait(check=False)
