"""MSG_ZEROCOPY from the host into a tap, whose reader may never read."""

import socket

from zcbed.testing import Completion
from zcbed.testing.vhost import only

pytestmark = only("tap")


def test_tap_copies_a_datagram(vhost):
    """A datagram completes as copied when it enters a tap's queue, and not before."""
    sender = vhost.sender(socket.SOCK_DGRAM)
    buffer = sender.buffer(1400)
    with vhost.hold():
        sender.send(buffer)
        assert sender.read_completions() == []
        late = buffer.rewrite()
    assert sender.completions() == [Completion(0, 0, copied=True)]
    assert vhost.wire(1)[0][-1000:] == late[-1000:]


def test_tap_drops_a_datagram_uncopied(vhost):
    """A datagram that a tap's filter refuses completes once, without a copy."""
    sender = vhost.sender(socket.SOCK_DGRAM)
    vhost.network.wire.drop_egress(True)
    sender.send(1400)
    assert sender.completions() == [Completion(0, 0, copied=False)]


def test_tap_that_drops_a_segment_completes_nothing(vhost, check):
    """A tap that drops a TCP segment leaves the pages in use, since TCP will send them again."""
    sender = vhost.sender(socket.SOCK_STREAM)
    vhost.network.wire.drop_egress(True)
    with vhost.hold() as hold:
        sender.send(500)
        assert hold.packets()
    vhost.await_held(hold, 0)
    early = sender.read_completions()
    check.equal(early, [], "the drop of a clone completed the send")
    sender.disconnect()
    assert early + sender.completions() == [Completion(0, 0, copied=False)]
