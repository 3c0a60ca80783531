"""The other direction of a tap: the host's own MSG_ZEROCOPY sends on their way to a guest."""

import socket
import struct

from zcbed.guest.sockets import inet_address
from zcbed.vhost.frames import UDP_PORT
from zcbed.vhost.network import Network
from zcbed.vhost.routes import BEYOND
from zcbed.zerocopy.abi import TCP_REPAIR
from zcbed.zerocopy.sender import Sender
from zcbed.zerocopy.trial import Trial

_TCP_REPAIR_WINDOW, _REPAIR_OFF_SILENTLY = 29, -1
_WINDOW = 65535


def sender_to_wire(trial: Trial, network: Network, kind: socket.SocketKind) -> Sender:
    """A connected socket. For TCP there is no peer, so nothing is ever acknowledged."""
    sock = trial.keep(network.namespace.socket(socket.AF_INET, kind))
    stream = kind == socket.SOCK_STREAM
    if stream:
        sock.queue_option(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.queue_option(socket.IPPROTO_TCP, TCP_REPAIR, 1)
    sock.queue_connect(inet_address(BEYOND, UDP_PORT))
    if stream:
        windows = struct.pack("5I", 0, _WINDOW, _WINDOW, _WINDOW, 0)
        sock.queue_option(socket.IPPROTO_TCP, _TCP_REPAIR_WINDOW, windows)
        sock.queue_option(socket.IPPROTO_TCP, TCP_REPAIR, _REPAIR_OFF_SILENTLY)
    return Sender(trial.guest, trial.memory, sock, socket.AF_INET)
