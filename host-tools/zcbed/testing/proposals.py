"""What a test of an experimental series imports. See docs/writing-tests.md."""

from zcbed.proposals.cgroup import MemoryCgroup
from zcbed.proposals.splice_pair import (
    DIRECT,
    RING,
    RING_SIZE,
    STRANGER,
    Pairing,
    tcp_bytes,
    waiting_reader,
)
from zcbed.proposals.zc_notification import TYPES, Mailbox

__all__ = [
    "DIRECT",
    "RING",
    "RING_SIZE",
    "STRANGER",
    "TYPES",
    "Mailbox",
    "MemoryCgroup",
    "Pairing",
    "tcp_bytes",
    "waiting_reader",
]
