"""A tap that drops every frame before it would copy it, and so calls skb_tx_error()."""

import socket
import struct

from zcbed.net.relay import tap_file
from zcbed.zerocopy.flow import Flow
from zcbed.zerocopy.trial import Trial

_NAME = "drop0"
_TUNSETTXFILTER, _SIOCSIFFLAGS = 0x400454D1, 0x8914
_UP_WITHOUT_ARP = 0x81


def connect_to_dropping_tap(trial: Trial, flow: Flow) -> None:
    """Connect a UDP flow over IPv4, which takes the peer to be on any link that it is bound to."""
    tap = trial.keep(tap_file(trial.guest, flow.path.sender, _NAME))
    only_another_address = struct.pack("HH6s", 0, 1, b"\2other")
    trial.guest.agent.post("ioctl", tap, _TUNSETTXFILTER, only_another_address)
    flow.socket.ioctl(_SIOCSIFFLAGS, struct.pack("16sH22x", _NAME.encode(), _UP_WITHOUT_ARP))
    flow.socket.queue_option(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _NAME.encode())
    flow.connect()
