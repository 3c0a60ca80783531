"""MSG_ZEROCOPY over the vsock loopback transport, where an unread packet is a held one."""

import socket
import struct

from zcbed.errors import MissingFeature
from zcbed.guest.arguments import Out, Struct
from zcbed.guest.checks import Checks
from zcbed.guest.sockets import Socket
from zcbed.interfaces.leaks import await_freed
from zcbed.zerocopy.abi import SO_ZEROCOPY
from zcbed.zerocopy.flow import check_unpoisoned
from zcbed.zerocopy.ledger import Completion
from zcbed.zerocopy.sender import Sender
from zcbed.zerocopy.trial import Trial

_CID_LOCAL, _PORT_ANY = 1, 0xFFFFFFFF
_BUFFER_SIZE, _CONNECT_TIMEOUT = 0, 6


class VsockFlow(Sender):
    """A connected pair. The receiver reads nothing until the test asks."""

    PACKET_SIZE = 64 << 10
    """The most that the transport puts into one packet."""

    def __init__(
        self,
        trial: Trial,
        kind: int = socket.SOCK_STREAM,
        *,
        credit: int = 256 << 10,
        opt_in: bool = True,
        from_accepted: bool = False,
    ) -> None:
        guest = trial.guest
        guest.require("VSOCKETS", "VSOCKETS_LOOPBACK")
        # An older kernel may have a backport, and a newer one has no excuse.
        if guest.kernel.version < (6, 7):
            with guest.initial_namespace.socket(socket.AF_VSOCK, socket.SOCK_STREAM) as sock:
                if sock.try_option(socket.SOL_SOCKET, SO_ZEROCOPY, 1) != "ok":
                    raise MissingFeature("the kernel lacks MSG_ZEROCOPY on vsock (6.7)")
        self._sockets_before = guest.initial_namespace.sockets_in_use()
        ends = _connected_pair(trial, kind, credit, opt_in)
        sender, self.receiver = reversed(ends) if from_accepted else ends
        super().__init__(guest, trial.memory, sender, socket.AF_VSOCK, opt_in and from_accepted)
        self.opted_in = opt_in
        self._read = 0
        trial.audited(self)

    def barrier(self) -> None:
        """Return once all that was sent is queued at the receiver. One queue carries both ways."""
        self.receiver.send(b".")
        self.socket.next_message()

    def completed_so_far(self) -> list[Completion]:
        self.barrier()
        return self.read_completions()

    def received(self, size: int | None = None) -> bytes:
        """Read `size` bytes, by default all that were sent and not read."""
        size = sum(map(len, self.sent)) - self._read if size is None else size
        self._read += size  # Also if they never come, so that nobody waits for them again.
        data = b""
        while len(data) < size and (more := self.receiver.next_message(size - len(data)).data):
            data += more
        self.guest.timeline.append(f"the peer reads {len(data)} bytes")
        check_unpoisoned(self.memory, data, "the peer")
        return data

    def audit(self, check: Checks) -> None:
        if not self.receiver.closed:
            with check:
                self.received()
        super().audit(check)
        self.dispose()
        await_freed(self.memory, self._sockets_before)

    def dispose(self) -> None:
        self.socket.close()
        self.receiver.close()


def _connected_pair(trial: Trial, kind: int, credit: int, opt_in: bool) -> tuple[Socket, Socket]:
    namespace, patience = trial.guest.initial_namespace, trial.guest.patience
    client = namespace.socket(socket.AF_VSOCK, kind)
    client.queue_option(socket.SOL_SOCKET, SO_ZEROCOPY, opt_in)  # It has no transport yet.
    with namespace.socket(socket.AF_VSOCK, kind) as listener:
        for sock in (listener, client):
            sock.queue_option(socket.AF_VSOCK, _BUFFER_SIZE, struct.pack("Q", credit))
            sock.queue_deadline()
        timeout = struct.pack("qq", int(patience.hang_seconds / 2) + 1, 0)
        client.queue_option(socket.AF_VSOCK, _CONNECT_TIMEOUT, timeout)
        listener.queue_bind(struct.pack("H2xII4x", socket.AF_VSOCK, _PORT_ANY, _CID_LOCAL))
        listener.queue_listen()
        address = Out(16)
        listener.process.call("getsockname", listener.fd, address, Struct("i", address.size))
        client.queue_connect(address.data)
        return client, listener.queue_accept()
