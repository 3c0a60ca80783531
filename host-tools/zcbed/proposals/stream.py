"""The loop of vm/agent/stream.c: a byte stream between two threads, each on a CPU of its own."""

import errno

from zcbed.errors import KernelFailure
from zcbed.guest.arguments import Struct
from zcbed.guest.process import errno_name
from zcbed.guest.sockets import Socket

TWO_CPUS = "nr_cpus=2"


class Stream:
    """Starts at once, so that several can run together."""

    def __init__(self, writer: Socket, reader: Socket, size: int, seed: int, cpu: int) -> None:
        """The writer runs on `cpu`, and the reader on the other."""
        self._job = Struct("2i3I3Ii", int(writer.fd), int(reader.fd), size, seed, cpu, 0, 0, 0, 0)
        self._call = writer.process.start("stream", self._job)

    def switches(self) -> int:
        """Wait for the end, and return how often the writer went from TCP back to the ring."""
        self._call.result(10 * self._call.process.patience.hang_seconds)
        sent, received, switches, error = self._job.values[-4:]
        if error:
            what = "a wrong byte" if error == -errno.EILSEQ else errno_name(-error)
            raise KernelFailure(f"{what} after {sent} bytes were sent and {received} received")
        return int(switches)
