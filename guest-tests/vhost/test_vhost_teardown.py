"""Taking the backend, the ring or the owner away while frames are out."""

import struct

import pytest

from zcbed.testing.vhost import (
    GOODCOPY_LEN,
    Frame,
    Ioctl,
    links,
    on_and_off,
    only,
    routes,
    zerocopy_on,
)

PROBE = Frame(300, routes.SINK)
RX_QUEUE = 0


@on_and_off
@pytest.mark.parametrize("count", [1, 3])
def test_removing_the_backend_waits_for_shared_frames(vhost, ring, zerocopy, count):
    """VHOST_NET_SET_BACKEND returns only once every frame has left, with all of them returned."""
    with vhost.hold():
        sent = ring.send(*[Frame()] * count)
        removal = ring.set_backend(None)
        assert vhost.waits(removal) == zerocopy
        assert ring.outstanding() == (sent if zerocopy else [])
    removal.finish()
    assert (ring.outstanding(), ring.returned) == ([], sent)


@on_and_off
def test_frames_wait_for_a_backend(vhost, ring, check, zerocopy):
    """Frames that are posted without a backend are sent once there is one again."""
    ring.send(PROBE)
    ring.set_backend(None).finish()
    with vhost.hold() as hold:
        sent = ring.send(Frame(), Frame())
        check.equal((ring.outstanding(), hold.packets()), (sent, 0))
        ring.set_backend(vhost.backend).finish()
        vhost.await_held(hold, 2)
        assert ring.outstanding() == (sent if zerocopy else [])


@zerocopy_on
def test_swapping_the_backend_waits_for_the_old_one(vhost, ring):
    """A swap waits for the old backend's frames alone, and the new backend shares meanwhile."""
    backend = vhost.new_backend()
    with vhost.hold():
        with vhost.hold(routes.SINK):
            old = ring.send(PROBE, PROBE)
            swap = ring.set_backend(backend)
            assert vhost.waits(swap)
            new = ring.send(Frame())
            assert vhost.waits(swap)
        swap.finish()
        assert (ring.outstanding(), ring.returned) == (new, old)
        ring.rewrite()
    assert vhost.copied_bytes() == [GOODCOPY_LEN]


@zerocopy_on
@only("tap")
@pytest.mark.parametrize("order", ["from-copying", "to-copying"])
def test_swap_between_a_sharing_and_a_copying_backend(vhost, order):
    """Each descriptor is returned once across a swap that changes whether frames are shared."""
    backends = [vhost.packet_backend(), vhost.new_backend(header_size=0)]
    old, new = backends if order == "from-copying" else reversed(backends)
    ring = vhost.ring(old)
    ring.send(Frame())
    ring.drain()
    ring.set_backend(new).finish()
    assert ring.outstanding() == []
    assert vhost.shared(ring, [Frame()]) == ([0] if order == "from-copying" else [])


@zerocopy_on
@only("tap")
def test_refused_requests_leave_shared_frames_alone(vhost, ring):
    """A bad backend or a second owner is refused at once, and what is out stays out."""
    device = ring.device
    with vhost.hold(routes.SINK):
        sent = ring.send(PROBE)
        for request, argument, error in (
            (Ioctl.SET_BACKEND, device.kick, "ENOTSOCK"),
            (Ioctl.SET_OWNER, None, "EBUSY"),
        ):
            call = device.start(request, argument)
            assert not vhost.waits(call)
            assert call.outcome() == error
        sent += ring.send(PROBE)
        assert ring.outstanding() == sent


@zerocopy_on
@only("tap")
@pytest.mark.parametrize("new", ["sharing", "copying"])
def test_swap_that_fails_halfway_is_undone(vhost, ring, guest, new):
    """If the ring cannot be written for a new backend, the old one goes on with its frames out."""
    backend = vhost.new_backend() if new == "sharing" else vhost.packet_backend()
    with vhost.hold(routes.SINK):
        sent = ring.send(PROBE)
        with ring.read_only():
            swap = ring.set_backend(backend)
            assert not vhost.waits(swap)
            assert swap.outcome() == "EFAULT"
        if new == "sharing":
            backend.close()
            guest.patience.until(lambda: not links.exists(backend.device), "the tap stays open")
        sent += ring.send(PROBE)
        assert ring.outstanding() == sent
        removal = ring.set_backend(None)
        assert vhost.waits(removal)
    removal.finish()
    assert (ring.outstanding(), ring.returned) == ([], sent)


@zerocopy_on
@only("tap")
def test_receive_backend_leaves_shared_frames_alone(vhost, ring, trial):
    """The receive queue's backend comes and goes without waiting for a sent frame, or ending it."""
    device, area = ring.device, trial.memory.buffer(bytes(192)).address
    device.control(
        Ioctl.SET_VRING_ADDR, struct.pack("II4Q", RX_QUEUE, 0, area, area + 64, area + 128, 0)
    )
    with vhost.hold(routes.SINK):
        sent = ring.send(PROBE)
        for fd in (vhost.backend.fd, -1, vhost.backend.fd):
            change = device.start(Ioctl.SET_BACKEND, fd, RX_QUEUE)
            assert not vhost.waits(change)
            change.finish()
            sent += ring.send(PROBE)
            assert ring.outstanding() == sent
        closing = ring.close()
        assert vhost.waits(closing)
    closing.finish()


@zerocopy_on
@only("tap")
def test_devices_keep_their_frames_and_errors_apart(vhost):
    """One device's held frames, errors and flush neither delay another nor make it copy."""
    slow, fast = vhost.ring(size=8), vhost.ring(size=8)
    fast.send(Frame(300, routes.SECOND_SINK))
    with vhost.hold(routes.SINK):
        held = slow.send(PROBE, PROBE)
        assert vhost.shared(fast, [Frame()] * 2) == [0, 1]
        held += slow.send(PROBE)
        assert slow.outstanding() == held
        fast.set_backend(vhost.new_backend()).finish()
        flush = slow.set_memory_table()
        assert vhost.waits(flush)
        assert vhost.shared(fast, [Frame(300, routes.SECOND_SINK)]) == [0]
        fast.close().finish()
        assert slow.outstanding() == held
    flush.finish()


@zerocopy_on
def test_flush_waits_each_time(vhost, ring):
    """A change of the memory table waits for the frames that are out, also the second time."""
    for _ in range(2):
        with vhost.hold(routes.SINK):
            ring.send(PROBE)
            flush = ring.set_memory_table()
            assert vhost.waits(flush)
        flush.finish()
        ring.drain()


@on_and_off
@pytest.mark.parametrize("end", ["close", "reset_owner"])
def test_ending_the_ring_waits_for_shared_frames(vhost, ring, zerocopy, end):
    """Once close or VHOST_RESET_OWNER has returned, the owner may reuse all of its memory."""
    with vhost.hold():
        ring.send(Frame(), Frame(9000))
        ending = getattr(ring, end)()
        assert vhost.waits(ending) == zerocopy
    ending.finish()
    ring.poison_all()
    assert vhost.copied_bytes() == [1400, 9000]


@zerocopy_on
def test_device_is_as_new_after_a_reset(vhost, ring):
    """After VHOST_RESET_OWNER during a hold, a new ring inherits no pending frame or error."""
    ring.send(PROBE, PROBE)
    with vhost.hold():
        ring.send(Frame(), Frame())
        reset = ring.reset_owner()
        assert vhost.waits(reset)
    reset.finish()
    again = vhost.ring(device=ring.device, size=16)
    assert vhost.shared(again, [PROBE] * 6) == [0, 1, 2, 3, 4]


@on_and_off
def test_killed_owner_waits_for_shared_frames(vhost, trial, zerocopy):
    """An owner that is killed during a hold ends once its frames have left, and they are intact."""
    owner = trial.worker()
    ring = vhost.ring(device=vhost.open(owner))
    with vhost.hold():
        ring.send(Frame(), Frame(9000))
        ring.rewrite()
        death = owner.kill()
        if zerocopy:
            assert vhost.waits(death)
        else:
            death.finish()
    death.finish()
    assert vhost.copied_bytes() == ([GOODCOPY_LEN] * 2 if zerocopy else [1400, 9000])


@zerocopy_on
@only("tap")
@pytest.mark.parametrize("end", ["remove", "swap", "reset", "close"])
def test_backend_file_is_released(vhost, guest, end):
    """vhost keeps its backend's file open exactly as long as it is the backend."""
    backend = vhost.new_backend()
    ring = vhost.ring(backend)
    ring.send(PROBE)
    backend.close()
    assert vhost.shared(ring, [PROBE]) == [0]
    ends = {
        "remove": lambda: ring.set_backend(None),
        "swap": lambda: ring.set_backend(vhost.backend),
        "reset": ring.reset_owner,
        "close": ring.close,
    }
    ends[end]().finish()
    guest.patience.until(lambda: not links.exists(backend.device), "the tap is never closed")


@on_and_off
def test_deleted_backend_returns_frames(vhost, zerocopy):
    """Frames for a backend whose device was deleted are dropped and returned."""
    backend = vhost.new_backend()
    ring = vhost.ring(backend)
    backend.set_send_buffer(1 << 20)
    ring.send(PROBE)
    links.delete(backend.device)
    ring.send(Frame(60, lost=True), Frame(lost=True))
    assert ring.write_off() == [], "the descriptor is lost"
