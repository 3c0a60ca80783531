"""When descriptors come back, in what order, and how the driver hears of it."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from zcbed.testing.vhost import (
    GOODCOPY_LEN,
    UNLIMITED,
    Frame,
    TapMode,
    fragments,
    on_and_off,
    only,
    routes,
    zerocopy_on,
)

SLOW = Frame(300, routes.SINK)
FAST = Frame(300, routes.SECOND_SINK)
SHORT = Frame(60, routes.SECOND_SINK)
FLOODED = Frame(60, routes.NOWHERE)
"""It reaches the wire, and each tap that a test has added."""


@zerocopy_on
@pytest.mark.parametrize("count", [1, 2, 20])
def test_last_completion_wakes_the_driver(vhost, ring, count):
    """Released frames are returned in order and with an interrupt, though nobody kicks."""
    with vhost.hold(routes.SINK):
        sent = ring.send(*[SLOW] * count)
        assert ring.outstanding() == sent
        assert not ring.interrupted
    ring.drain()
    assert ring.outstanding() == []
    assert ring.returned == sent
    assert ring.interrupted


@zerocopy_on
def test_shared_frames_are_returned_in_order(vhost, ring):
    """A finished frame waits for an earlier one that is held, even after a kick."""
    with vhost.hold(routes.SINK):
        sent = ring.send(FAST, SLOW, FAST, Frame(), FAST)
        ring.kick()
        assert ring.outstanding() == sent[1:]
    ring.drain()
    assert ring.returned == sent


@zerocopy_on
def test_copy_behind_a_held_frame_is_counted_once(vhost, ring):
    """A late copy is one error, from the moment that its descriptor is returned."""
    with vhost.hold(routes.SINK):
        ring.send(SLOW, Frame())
        ring.kick()
        ring.send(SLOW)
        assert len(ring.outstanding()) == 3
    assert vhost.shared(ring, [SLOW] * 62) == [61]


@zerocopy_on
def test_copied_frames_overtake(vhost, ring):
    """A frame that is copied at once is returned at once, before earlier shared ones."""
    with vhost.hold():
        first, short, last = ring.send(Frame(), Frame(60), Frame())
        assert ring.returned == [short]
        ring.rewrite()
    ring.drain()
    assert ring.returned == [short, first, last]
    assert vhost.copied_bytes() == [GOODCOPY_LEN, 60, GOODCOPY_LEN]


@zerocopy_on
def test_partial_release_returns_only_the_released(vhost, ring):
    """After three of five frames have left, a kick returns those three and no more."""
    with vhost.hold(routes.SINK) as hold:
        released = ring.send(*[SLOW] * 3)
        hold.mark()
        kept = ring.send(*[SLOW] * 2)
        hold.release_marked()
        vhost.await_held(hold, 2)
        ring.kick()
        assert (ring.outstanding(), ring.returned) == (kept, released)


@zerocopy_on
@pytest.mark.parametrize("remaining", [15, 31])
def test_every_16th_completion_wakes_the_driver(vhost, ring, remaining):
    """A long backlog is returned as it shrinks, without a kick."""
    with vhost.hold(routes.SINK) as hold:
        released = ring.send(SLOW)
        hold.mark()
        kept = ring.send(*[SLOW] * remaining)
        hold.release_marked()
        ring.wait_for(released)
        assert ring.outstanding() == kept


@zerocopy_on
def test_slow_flow_does_not_stall_a_fast_one(vhost):
    """Once one held frame has filled the pending window, other frames are copied and go on."""
    ring = vhost.ring(size=64)
    with vhost.hold(routes.SINK):
        sent = ring.send(SLOW, *[FAST] * 150)
        assert ring.outstanding() == sent[:17]
        assert ring.send(Frame()) == vhost.arrived()
    assert vhost.shared(ring, [FAST]) == [0]


@zerocopy_on
@only("tap")
def test_pending_window_wraps_around(vhost, ring):
    """The limit and the order hold while the 1024 slots for pending frames wrap around."""
    ring.send(*[Frame(244, routes.SECOND_SINK)] * 1000)
    assert vhost.shared(ring, [SLOW] * 67) == list(range(65))
    assert [sent.serial for sent in ring.returned[1000:]] == [1066, 1067, *range(1001, 1066)]
    assert vhost.shared(ring, [SLOW] * 2) == [0, 1]


@on_and_off
@pytest.mark.parametrize("event_index", [False, True], ids=["flags", "event-index"])
def test_ring_wraps_around(vhost, zerocopy, event_index):
    """Batches are returned whole across the end of the ring and of its 16-bit indices."""
    ring = vhost.ring(size=8, first_index=2**16 - 10, event_index=event_index)
    for _ in range(6):
        assert vhost.shared(ring, [SLOW] * 3) == ([0, 1, 2] if zerocopy else [])
    assert ring.returned == vhost.ledger.sent


@on_and_off
def test_descriptor_layouts(vhost, ring, zerocopy):
    """A frame is the same however it is cut into chained or indirect descriptors."""
    layouts = [(0,), (-5,), (0, 1, 14), (127,), (128,), (129,), (0, 700, 700, 1399)]
    frames = [Frame(cuts=cuts, indirect=indirect) for cuts in layouts for indirect in (False, True)]
    vhost.shared(ring, frames)
    assert vhost.copied_bytes() == [GOODCOPY_LEN if zerocopy else 1400] * len(frames)


@on_and_off
def test_interrupts_can_be_suppressed(vhost, ring):
    """With VRING_AVAIL_F_NO_INTERRUPT, descriptors are returned silently."""
    ring.suppress_interrupts()
    vhost.shared(ring, [SLOW, Frame(60, routes.SINK)])
    assert (ring.outstanding(), ring.interrupted) == ([], False)


@on_and_off
def test_event_index_chooses_the_interrupt(vhost, zerocopy):
    """With the event index, the interrupt comes with the descriptor that the driver named."""
    ring = vhost.ring(event_index=True)
    ring.send(FAST)
    ring.interrupt_after(3)
    ring.send(FAST, SHORT)
    assert (ring.outstanding(), ring.interrupted) == ([], False)
    with vhost.hold(routes.SINK):
        ring.send(SLOW, SLOW)
        assert ring.interrupted != zerocopy
    ring.drain()
    assert (ring.outstanding(), ring.interrupted) == ([], True)


@on_and_off
@pytest.mark.parametrize(("count", "size"), [(300, 244), (10, 60000)], ids=["packets", "bytes"])
def test_worker_resumes_after_its_quota(vhost, count, size):
    """One kick is enough for more than the 256 packets or 512 KiB of a worker's turn."""
    ring = vhost.ring(size=512)
    sent = ring.send(*[Frame(size, routes.SINK)] * count)
    ring.drain()
    assert ring.returned == sent


@zerocopy_on
@only("tap")
@pytest.mark.parametrize(("count", "size"), [(256, 244), (9, 60000)], ids=["packets", "bytes"])
def test_worker_serves_the_other_queue_after_its_quota(vhost, count, size):
    """A driver that keeps sending does not starve its receive queue."""
    ring, receiver = vhost.ring(size=512), vhost.new_backend()
    ring.set_backend(None).finish()
    last = Frame(200, routes.NOWHERE)
    sent = ring.send(FLOODED, *[Frame(size, routes.SINK)] * count, last)
    # The first frame is received into the last, which shows whether that had left by then.
    ring.receive(receiver, into=sent[-1].pieces[0][-(receiver.header_size + FLOODED.size) :])
    ring.set_backend(vhost.backend).finish()
    ring.drain()
    assert vhost.wire(2)[1].endswith(sent[0].data), "the receive queue had to wait for every frame"


@on_and_off
@only("tap")
def test_busy_polling_survives_an_interruption(vhost, trial, zerocopy):
    """A worker that stops polling to receive a frame still learns of the next one to send."""
    ring = vhost.ring(busy_poll_microseconds=2000)
    ring.receive(vhost.new_backend(), into=trial.memory.buffer(100))
    vhost.guest.hurry(ring.device.worker())  # It does not poll while another thread wants its CPU.
    ring.wait_for(ring.send(FLOODED))
    assert vhost.shared(ring, [SLOW]) == ([0] if zerocopy else [])


@on_and_off
def test_busy_polling_changes_nothing(vhost, zerocopy):
    """A worker that polls the ring before it sleeps returns each frame once, and none early."""
    ring = vhost.ring(busy_poll_microseconds=50)
    for _ in range(3):
        assert vhost.shared(ring, [SLOW] * 2) == ([0, 1] if zerocopy else [])


@on_and_off
@only("tap")
@pytest.mark.parametrize("batching", ["napi", "rx-frames"])
def test_last_frame_ends_a_batch(vhost, zerocopy, batching):
    """A tap that collects frames while vhost promises more is told when there are no more."""
    backend = vhost.new_backend(mode=TapMode.NAPI if batching == "napi" else TapMode.PLAIN)
    vhost.network.namespace.run("ethtool", "-C", backend.device.name, "rx-frames", "8")
    ring = vhost.ring(backend)
    for send_buffer in (1 << 20, UNLIMITED):
        backend.set_send_buffer(send_buffer)
        assert vhost.shared(ring, [SLOW] * 11) == (list(range(11)) if zerocopy else [])


@zerocopy_on
@only("tap")
def test_full_pending_window_ends_a_batch(vhost):
    """A tap passes its batch on before that makes vhost copy, so no frame overtakes."""
    backend = vhost.new_backend()
    vhost.network.namespace.run("ethtool", "-C", backend.device.name, "rx-frames", "32")
    ring = vhost.ring(backend, size=16)
    sent = ring.send(*[FAST] * 12)
    ring.drain()
    assert ring.returned == sent


FRAMES = st.builds(
    Frame,
    size=st.sampled_from([60, 243, 244, 1400, 5000]),
    to=st.sampled_from([routes.SINK, routes.SINK, routes.SECOND_SINK, routes.WIRE]),
    cuts=st.sampled_from([(), (0,), fragments(3, 10, 20)]),
    indirect=st.booleans(),
)


@zerocopy_on
@settings(
    max_examples=10,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(frames=st.lists(FRAMES, min_size=8, max_size=16))
def test_any_mix_follows_the_rules(vhost, frames):
    """For any mix of frames beside a held device, the rules together say which ones stay out."""
    ring, pending, errors = vhost.ring(size=32), [], 0
    with vhost.hold(routes.SINK):
        for sent in ring.send(*frames):
            if sent.frame.size + 12 >= 256 and len(pending) <= 8 and not errors:
                if pending or sent.frame.to is routes.SINK:
                    pending.append(sent)
                elif sent.frame.to is routes.WIRE:
                    errors += 1
        assert ring.outstanding() == pending
    ring.drain()
