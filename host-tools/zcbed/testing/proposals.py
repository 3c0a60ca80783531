"""What a test of an experimental series imports. See docs/writing-tests.md."""

from zcbed.proposals import bpf
from zcbed.proposals.splice_pair import RING_SIZE, Pairing, tcp_bytes
from zcbed.proposals.zc_notification import TYPES, Mailbox

__all__ = ["RING_SIZE", "TYPES", "Mailbox", "Pairing", "bpf", "tcp_bytes"]
