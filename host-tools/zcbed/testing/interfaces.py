"""What a test of io_uring, vsock, RDS, a TX ring or splice imports. See docs/interfaces.md."""

from zcbed.interfaces.congestion import congested, corked
from zcbed.interfaces.rds import RdsFlow
from zcbed.interfaces.splice import SHARING_WAYS, sendfile, share, vmsplice
from zcbed.interfaces.tx_ring import TxRing
from zcbed.interfaces.uring import OPERATIONS, Ring
from zcbed.interfaces.vsock import VsockFlow
from zcbed.zerocopy.memlock import pages_charged_for

__all__ = [
    "OPERATIONS",
    "SHARING_WAYS",
    "RdsFlow",
    "Ring",
    "TxRing",
    "VsockFlow",
    "congested",
    "corked",
    "pages_charged_for",
    "sendfile",
    "share",
    "vmsplice",
]
