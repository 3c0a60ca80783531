"""What a test of io_uring, AF_XDP or another interface imports. See docs/interfaces.md."""

from zcbed.interfaces.caller import Caller
from zcbed.interfaces.congestion import congested, corked
from zcbed.interfaces.devmem import DeviceMemory
from zcbed.interfaces.rds import RdsFlow
from zcbed.interfaces.splice import SHARING_WAYS, sendfile, share, vmsplice
from zcbed.interfaces.tx_ring import TxRing
from zcbed.interfaces.uring import Ring
from zcbed.interfaces.uring_sends import OPERATIONS, require_operation
from zcbed.interfaces.vsock import VsockFlow
from zcbed.interfaces.xdp import XdpSocket
from zcbed.zerocopy.memlock import pages_charged_for

__all__ = [
    "OPERATIONS",
    "SHARING_WAYS",
    "Caller",
    "DeviceMemory",
    "RdsFlow",
    "Ring",
    "TxRing",
    "VsockFlow",
    "XdpSocket",
    "congested",
    "corked",
    "pages_charged_for",
    "require_operation",
    "sendfile",
    "share",
    "vmsplice",
]
