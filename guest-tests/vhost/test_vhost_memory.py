"""What vhost-net allocates, and what it does without. Debian's kernels have no fault injection."""

import contextlib
import itertools
import os

import pytest

from zcbed.testing import Injection
from zcbed.testing.vhost import (
    TCP_HEADERS,
    UNLIMITED,
    Frame,
    Ioctl,
    on_and_off,
    only,
    routes,
    tcp_offload,
    zerocopy_on,
)

PROBE = Frame(300, routes.SINK)


@pytest.fixture
def injection(trial):
    return trial.keep(Injection(trial.guest))


@pytest.fixture
def no_quarantine(guest):
    if "KASAN" in (guest.kernel.config or {}):
        pytest.skip("KASAN keeps freed memory in quarantine")


def soil_free_memory(agent):
    """The kernel copies a sysctl's value before it refuses it, and hands that block out next."""
    file = agent.open("/proc/sys/kernel/pid_max", os.O_WRONLY)
    for kib in (16, 32, 64):
        junk = b"Z" * (kib * 1024 - 1)
        assert agent.submit("write", file, junk, len(junk)).outcome() == "EINVAL"
    agent.post("close", file)


@on_and_off
@only("tap")
def test_device_starts_clean_in_used_memory(vhost, guest, zerocopy):
    """Neither a device nor its owner's ubuf_info depends on what its memory held before."""
    for _ in range(2):
        soil_free_memory(guest.agent)
        device = vhost.open()
        soil_free_memory(guest.agent)
        ring = vhost.ring(device=device)
        assert vhost.shared(ring, [PROBE] * 3) == ([0, 1, 2] if zerocopy else [])


@on_and_off
@pytest.mark.parametrize("size", [60, 9000])
def test_frame_without_an_skb_is_retried(vhost, ring, injection, zerocopy, size):
    """After ENOMEM or ENOBUFS vhost sends the frame again, unasked, and counts no error."""
    # A batch is returned whether or not its frames get an skb.
    vhost.backend.set_send_buffer(UNLIMITED if zerocopy else UNLIMITED - 1)
    with vhost.hold(routes.SINK) as hold, injection.one_slab_failure(ring.device.worker()):
        sent = ring.send(Frame(size, routes.SINK))
        vhost.await_held(hold, 1)
        assert ring.outstanding() == (sent if zerocopy and size > 256 else [])
    assert vhost.backs_off(ring) != zerocopy


@zerocopy_on
@only("tap")
@pytest.mark.parametrize("route", [routes.WIRE, routes.MIRROR, routes.VETH], ids=str)
def test_frame_that_cannot_be_copied_is_dropped(vhost, ring, injection, route):
    """Without memory for a late copy, the frame is dropped and returned, not passed on shared."""
    vhost.network.build(route)
    with injection.no_atomic_pages():
        ring.send(Frame(to=route, lost=True))
        assert ring.outstanding() == []
    assert not vhost.backs_off(ring)


@zerocopy_on
@only("tap")
def test_frame_that_cannot_be_copied_is_not_segmented(vhost, ring, injection):
    """Without memory for its copy, software GSO drops a frame and cuts no shared segments."""
    vhost.network.build(routes.NO_TSO)
    with vhost.hold() as hold, injection.no_atomic_pages():
        ring.send(Frame(TCP_HEADERS + 2000, routes.NO_TSO, tcp_offload(1000), "tcp4", lost=True))
        assert (ring.outstanding(), hold.packets()) == ([], 0)


@zerocopy_on
@only("tap")
def test_failed_swap_keeps_the_old_backend(vhost, ring, injection):
    """Whichever allocation of VHOST_NET_SET_BACKEND fails, the ring goes on sharing."""
    request = ring.device.arguments(Ioctl.SET_BACKEND, vhost.new_backend().fd)
    outcomes = []
    for nth in itertools.count(1):
        outcomes.append(injection.fail_nth(nth, "ioctl", *request)[0].outcome())
        assert vhost.shared(ring, [PROBE]) == [0]
        if outcomes[-1] not in ("ENOMEM", "EFAULT"):
            break
    assert outcomes[-2:] == ["ENOMEM", "ok"]


@on_and_off
@only("tap")
def test_removing_the_backend_needs_no_memory(vhost, ring, injection):
    """No failed allocation keeps a backend from being removed, which QEMU asserts."""
    request = ring.device.arguments(Ioctl.SET_BACKEND, -1)
    for nth in itertools.count(1):
        removal, failed = injection.fail_nth(nth, "ioctl", *request)
        assert removal.outcome() in (("ok", "EFAULT") if failed else ("ok",))
        if not failed:
            break
        ring.set_backend(vhost.backend).finish()


@zerocopy_on
@only("tap")
def test_failed_owner_can_try_again(vhost, guest, injection):
    """VHOST_SET_OWNER fails without memory for its ubuf_info, and then works as if it had not."""
    device = vhost.open()
    # With kmemleak the second allocation is its own, and falls back to a reserve.
    for nth in (1,) if "DEBUG_KMEMLEAK" in (guest.kernel.config or {}) else (1, 2):
        assert (
            injection.fail_nth(nth, "ioctl", device.file, Ioctl.SET_OWNER)[0].outcome() == "ENOMEM"
        )
    assert vhost.shared(vhost.ring(device=device), [PROBE]) == [0]


@zerocopy_on
@only("tap")
@pytest.mark.usefixtures("no_quarantine")
@pytest.mark.parametrize("outcome", ["ok", "EFAULT"])
def test_swap_leaves_no_memory_behind(vhost, ring, guest, outcome):
    """A backend's count of pending frames is freed with it, and also if the swap to it fails."""
    guest.require("SLUB_DEBUG")

    def objects():
        rows = map(str.split, guest.read("/proc/slabinfo").splitlines())
        return sum(int(row[1]) for row in rows if row[0].startswith("kmalloc-"))

    # Far more than the 500 that kfree_rcu() may keep for seconds, with those in a CPU's cache.
    rounds, other = 2000, vhost.new_backend()
    backends = itertools.cycle([other, vhost.backend] if outcome == "ok" else [other])
    before = objects()
    with contextlib.nullcontext() if outcome == "ok" else ring.read_only():
        swaps = [
            guest.agent.submit("ioctl", *ring.device.arguments(Ioctl.SET_BACKEND, backend.fd))
            for backend in itertools.islice(backends, rounds)
        ]
        assert {swap.outcome() for swap in swaps} == {outcome}
    guest.patience.until(
        lambda: objects() - before < rounds * 3 // 4,
        lambda: f"{rounds} swaps left {objects() - before} objects behind",
    )


@zerocopy_on
@only("tap")
@pytest.mark.usefixtures("no_quarantine")
@pytest.mark.parametrize("end", ["reset", "close"])
def test_owner_leaves_no_memory_behind(vhost, guest, end):
    """The 64 KiB of ubuf_info that each owner gets are freed with it."""

    def kib_in_slabs():
        return int(guest.read("/proc/meminfo").partition("SUnreclaim:")[2].split()[0])

    rounds, before = 24, kib_in_slabs()
    for _ in range(rounds if end == "close" else 1):
        device = vhost.open()
        for _ in range(rounds if end == "reset" else 0):
            device.control(Ioctl.SET_OWNER)
            device.control(Ioctl.RESET_OWNER)
        device.control(Ioctl.SET_OWNER)
        device.close().finish()
    guest.patience.until(
        lambda: kib_in_slabs() - before < rounds * 32,
        lambda: f"{rounds} owners left {kib_in_slabs() - before} KiB of kernel memory behind",
    )
