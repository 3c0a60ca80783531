"""What vhost does at the very point where an index starts again."""

import pytest

from zcbed.testing.vhost import Frame, on_and_off, only, routes, zerocopy_on

SLOW = Frame(300, routes.SINK)
FAST = Frame(244, routes.SECOND_SINK)
PENDING_SLOTS, INDICES = 1024, 2**16
ONE_FRAME = 64


@zerocopy_on
@only("tap")
@pytest.mark.slow
@pytest.mark.parametrize("released", [1, 2, 3])
def test_release_ends_at_the_last_pending_slot(vhost, ring, released):
    """A release that ends before, at or after slot 1023 returns its frames; a flush the rest."""
    ring.send(*[FAST] * (PENDING_SLOTS - 2))
    with vhost.hold(routes.SINK) as hold:
        ring.send(*[SLOW] * released)
        hold.mark()
        kept = ring.send(*[SLOW] * (5 - released))
        hold.release_marked()
        vhost.await_held(hold, len(kept))
        ring.kick()
        assert ring.outstanding() == kept
        removal = ring.set_backend(None)
        assert vhost.waits(removal)
    removal.finish()
    assert (ring.outstanding(), ring.returned) == ([], vhost.ledger.sent)


@on_and_off
@only("tap")
def test_retry_steps_back_over_the_wrap(vhost):
    """A frame that must wait is taken again, although the available index has wrapped behind it."""
    ring = vhost.ring(size=8, first_index=INDICES - 2)
    vhost.backend.set_send_buffer(ONE_FRAME)
    with vhost.hold(routes.SINK) as hold:
        sent = ring.send(*[SLOW] * 4)
        assert (hold.packets(), ring.outstanding()[-3:]) == (1, sent[1:])
    ring.drain()
    assert ring.returned == sent


@zerocopy_on
@only("tap")
@pytest.mark.parametrize("count", [2, 3, pytest.param(4, marks=pytest.mark.slow), 6])
def test_event_index_holds_across_the_wrap(vhost, count):
    """A batch that takes the used index past 65535 interrupts exactly if it has the named one."""
    ring = vhost.ring(size=32, first_index=INDICES - 3, event_index=True)
    ring.send(FAST)  # vhost interrupts for its first descriptor in any case.
    ring.outstanding()
    ring.interrupt_after(count)
    assert vhost.shared(ring, [SLOW] * 5) == list(range(5))
    assert (ring.outstanding(), ring.interrupted) == ([], count <= 5)
