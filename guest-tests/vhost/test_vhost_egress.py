"""MSG_ZEROCOPY from the host into a tap, whose reader may never read."""

import socket

from zcbed.testing import Completion
from zcbed.vhost.egress import sender_to_wire
from zcbed.vhost.testing import only

pytestmark = only("tap")


def test_tap_copies_a_datagram(vhost, trial):
    """A datagram completes as copied when it enters a tap's queue, and not before."""
    sender = sender_to_wire(trial, vhost.network, socket.SOCK_DGRAM)
    buffer = sender.buffer(1400)
    with vhost.hold():
        sender.send(buffer)
        assert sender.read_completions() == []
        late = buffer.rewrite()
    assert sender.completions() == [Completion(0, 0, copied=True)]
    sender.audit(trial.check)
    assert vhost.wire(1)[0][-1000:] == late[-1000:]


def test_tap_drops_a_datagram_uncopied(vhost, trial):
    """A datagram that a tap's filter refuses completes once, without a copy."""
    sender = sender_to_wire(trial, vhost.network, socket.SOCK_DGRAM)
    vhost.network.wire.drop_egress(True)
    sender.send(1400)
    assert sender.completions() == [Completion(0, 0, copied=False)]
    sender.audit(trial.check)


def test_tap_that_drops_a_segment_completes_nothing(vhost, trial):
    """A tap that drops a TCP segment leaves the pages in use, since TCP will send them again."""
    sender = sender_to_wire(trial, vhost.network, socket.SOCK_STREAM)
    vhost.network.wire.drop_egress(True)
    with vhost.hold() as hold:
        sender.send(500)
        assert hold.packets()
    vhost.await_held(hold, 0)
    assert sender.read_completions() == [], "the drop of a clone completed the send"
    sender.disconnect()
    assert sender.completions() == [Completion(0, 0, copied=False)]
