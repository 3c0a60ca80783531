"""Where a worker can run: in a process here, or on another machine."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NamedTuple

from zcbed.kernel.model import Kernel
from zcbed.tools import dying_with_parent

_SERVE = "from zcbed.engine.worker import serve; serve(channel.send, channel.receive)"


class Link(NamedTuple):
    """To a worker. Once that has gone, each direction raises EOFError or OSError."""

    send: Callable[[bytes], object]
    receive: Callable[[], bytes]
    ending: Callable[[], str]


class LocalHost:
    @contextlib.contextmanager
    def start(self) -> Iterator[Link]:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*dying_with_parent(), sys.executable, "-P", "-m", "zcbed.engine.worker"]
            port = theirs.fileno()
            # In a group of its own, so that the terminal's signals are ours to act on.
            process = subprocess.Popen(command, stdin=port, close_fds=False, process_group=0)
        connection = Connection(ours.detach())

        def ending() -> str:
            status = process.wait()
            return f"ended by signal {-status}" if status < 0 else f"exited with status {status}"

        try:
            yield Link(connection.send_bytes, connection.recv_bytes, ending)
        finally:
            process.kill()
            process.wait()

    def locate(self, kernel: Kernel) -> Kernel | str:
        return kernel


@dataclass(frozen=True)
class RemoteHost:
    spec: str
    """As execnet takes it."""
    kernels: Mapping[str, str]
    """The directory of each, by its fingerprint."""

    @contextlib.contextmanager
    def start(self) -> Iterator[Link]:
        import execnet

        def receive() -> bytes:
            try:
                return bytes(channel.receive())
            except execnet.RemoteError as error:
                raise EOFError from error

        group = execnet.Group()
        try:
            try:
                gateway = group.makegateway(f"{self.spec}//execmodel=main_thread_only")
            except execnet.HostNotFound as error:
                raise EOFError from error
            channel = gateway.remote_exec(_SERVE)
            yield Link(channel.send, receive, lambda: "was lost")
        finally:
            group.terminate(0.5)

    def locate(self, kernel: Kernel) -> Kernel | str:
        return self.kernels[kernel.fingerprint]


Host = LocalHost | RemoteHost
"""`start()` gives a worker for a `with` block, and `locate()` the kernel or its directory there."""
