"""Registered buffers, the locked-memory limit, and teardown with sends in flight."""

import re
import socket

import pytest

from zcbed.testing import Pointer, Struct, abi, on
from zcbed.testing.interfaces import OPERATIONS, Ring, congested, corked, pages_charged_for

UDP_NO_CHECK6_TX, UDP_NO_CHECK6_RX = 101, 102
HUGE = 2 << 20
UIO_MAXIOV = 1024


def slab_bytes(guest):
    return int(re.search(r"SUnreclaim: +(\d+)", guest.read("/proc/meminfo"))[1]) << 10


@on("virtio", family="ipv4")
def test_uring_sends_any_part_of_a_registered_buffer(flow, uring):
    """The right bytes leave from either side of each page boundary of a registered buffer."""
    page = flow.guest.page_size
    buffer = flow.buffer(3 * page, offset=100)
    uring.register(buffer)
    starts = [0, 1, *(n * page - 100 + step for n in (1, 2, 3) for step in (-1, 0, 1))]
    for start in (*starts, len(buffer) - 1):
        uring.prepare(flow, buffer[start : start + 1000], "fixed")
    uring.finish()
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="udp", family="ipv4")
def test_uring_stays_inside_a_registered_buffer(flow, uring):
    """One byte outside the registered range, or an index beyond the table, gives EFAULT."""
    buffer = flow.buffer(1002)
    uring.register(buffer[1:-1])
    uring.prepare(flow, buffer[:-1], "fixed")
    uring.prepare(flow, buffer[1:], "fixed")
    for index in (1, 256):
        uring.prepare(flow, buffer[1:-1], "fixed", buf_index=index)
    assert [request.result for request in uring.finish()] == ["EFAULT"] * 4
    assert flow.received_so_far() == b""


@on("virtio", "loopback", family="ipv4")
def test_uring_sends_from_registered_huge_pages(trial, flow, uring):
    """Sends from inside a registered huge page, and across into the next, arrive intact."""
    region = trial.huge_pages(2)
    uring.register(region[flow.guest.page_size :])
    for start in (HUGE // 2 + 123, HUGE - 400, HUGE + 5000):
        buffer = region[start : start + 1000]
        buffer.rewrite()
        assert uring.finish(uring.send(flow, buffer, "fixed"))[0].result == 1000
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="udp", family="ipv4")
def test_uring_charges_only_the_sent_part_of_a_huge_page(trial, flow, uring, check):
    """A send from deep inside a registered huge page costs the send buffer one small page."""
    region = trial.huge_pages(1)
    index = uring.register(region)
    with flow.path.held():
        uring.send(flow, region[HUGE // 2 :][:1000], "fixed")
        # The rest is the skb itself.
        pages = flow.socket.memory().wmem_alloc // flow.guest.page_size
    excess = (pages - 1) * flow.guest.page_size
    check.equal(excess, 0, "the pages before the sent one are charged too")
    uring.finish()
    uring.queues.set_buffer(index, 0, 0)


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_continues_when_a_packet_runs_out_of_fragments(flow, uring):
    """A send with more pieces than its packet has room for goes on in the next, uncopied."""
    limit, page = flow.guest.max_skb_frags, flow.guest.page_size
    uring.finish(uring.send(flow, flow.memory.scattered(2 * limit + 1, 20), "sendmsg"))
    registered = flow.buffer(4 * page, offset=100)
    uring.register(registered)
    with corked(flow):
        for at in range(limit - 2):
            uring.prepare(flow, registered[at : at + 1], "fixed")
        uring.send(flow, registered[limit:], "fixed")
    assert not uring.finish()[0].copied
    assert flow.received() == b"".join(flow.sent)


@on("virtio", family="ipv4")
def test_uring_charges_the_send_buffer_for_shared_pages(flow, uring):
    """A held send counts against SO_SNDBUF with its pages, and with little more."""
    page, before = flow.guest.page_size, 0
    with flow.path.held():
        for operation in OPERATIONS:
            buffer = flow.shaped_buffer("many", count=12, offset=100)
            uring.send(flow, buffer, operation, socket.MSG_EOR)
            memory = flow.socket.memory()
            charged = memory.wmem_queued if flow.protocol == "tcp" else memory.wmem_alloc
            pages = -(-(100 + len(buffer)) // page)
            assert pages * page < charged - before < (pages + 1) * page, operation
            before = charged


@on("virtio", family="ipv4")
def test_uring_keeps_a_replaced_buffer_until_its_send_is_over(flow, uring):
    """A registered buffer that is removed and unmapped in flight is released only afterwards."""
    buffer, release = flow.buffer(1000), uring.ledger.issue("buffer release")
    index = uring.register(buffer, tag=release)
    with flow.path.held():
        uring.send(flow, buffer, "fixed")
        uring.queues.set_buffer(index, 0, 0)
        buffer.unmap()
        assert (uring.notified_so_far(), release.result) == ([], None)
    assert flow.received() == buffer.data
    assert uring.results(release) == [0]


@on("virtio", family="ipv4")
def test_uring_holds_its_own_reference_to_the_pages(flow, uring):
    """Memory that is unmapped in flight still leaves as it was."""
    with flow.path.held():
        for operation in ("send", "sendmsg"):
            buffer = flow.shaped_buffer("many")
            uring.send(flow, buffer, operation)
            buffer.unmap()
            flow.buffer(4 * len(buffer))
    assert flow.received() == b"".join(flow.sent)


@on("ipsec-transport", protocol="udp", family="ipv6")
def test_uring_pages_survive_encryption_in_place_of_a_copy(flow, uring):
    """ESP, which swaps an unchecksummed datagram's pages for its own, keeps their counts right."""
    flow.socket.queue_option(socket.IPPROTO_UDP, UDP_NO_CHECK6_TX, 1)
    flow.receiver.queue_option(socket.IPPROTO_UDP, UDP_NO_CHECK6_RX, 1)
    uring.finish(*uring.send_in_each_way(flow, 1000))
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_charges_locked_memory_until_the_notification(flow, uring):
    """SEND_ZC costs its whole pages and two more, which add up and return with the packets."""
    page, charged = flow.guest.page_size, 0
    with flow.path.held():
        for size in (1, page - 1, page, 3 * page + 1):
            uring.send(flow, size)
            charged += pages_charged_for(flow.guest, size)
            assert uring.locked_pages(guess=charged) == charged
    uring.finish()
    assert uring.locked_pages() == 0


@on("virtio", family="ipv4")
def test_uring_send_fits_the_locked_memory_limit_exactly(flow, uring):
    """One page short of its charge a send gives ENOMEM, and with that page it succeeds."""
    for pages, result in ((1, "ENOMEM"), (2, 1000), (2, 1000)):
        uring.allow_locked_pages(pages)
        assert uring.finish(uring.send(flow, 1000))[0].result == result
    assert flow.received_so_far() == b"".join(flow.sent)


@on("virtio", protocol="udp", family="ipv4")
def test_uring_charges_a_registered_buffer_only_once(flow, uring):
    """Sends from a registered buffer cost no locked memory beyond its registration."""
    buffer = flow.buffer(1000)
    uring.register(buffer)
    with flow.path.held():
        assert (
            uring.results(*(uring.prepare(flow, buffer, "fixed") for _ in range(3))) == [1000] * 3
        )
        assert uring.locked_pages(guess=1) == 1


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_limits_an_unprivileged_user(trial, flow, check):
    """Over the limit SEND_ZC and SENDMSG_ZC give ENOMEM."""
    worker = trial.worker()
    trial.guest.limit_locked_memory(16 * trial.guest.page_size, worker)
    worker.become(trial.guest.new_uid())
    uring, size = Ring(trial, worker), 64 * trial.guest.page_size
    assert uring.results(uring.send(flow, size)) == ["ENOMEM"]
    [result] = uring.results(uring.send(flow, size, "sendmsg"))
    check.equal("all sent" if result == size else result, "ENOMEM", "SENDMSG_ZC ignores the limit")
    assert uring.results(uring.send(flow, 1000)) == [1000]
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="udp", family="ipv4")
def test_uring_exempts_a_ring_made_with_cap_ipc_lock(trial, flow, guest):
    """A ring that was made with CAP_IPC_LOCK sends under a limit of nothing."""
    worker = trial.worker()
    guest.set_lock_capability(True, worker)
    guest.limit_locked_memory(0, worker)
    uring = Ring(trial, worker)
    assert uring.results(*uring.send_in_each_way(flow, 1000)) == [1000] * 3
    assert flow.received() == b"".join(flow.sent)


@on("virtio", family="ipv4")
def test_uring_notifies_after_the_socket_is_closed(flow, uring):
    """Closing the socket neither loses nor hastens a notification."""
    with flow.path.held():
        uring.results(*(uring.prepare(flow, 1000, operation) for operation in OPERATIONS))
        flow.close()
        assert uring.notified_so_far() == []
    assert all(request.notified for request in uring.finish())
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_notifies_unsent_data_at_a_reset(flow, uring):
    """A reset from the peer gives back the buffers that were never sent."""
    with corked(flow):
        uring.results(
            *(uring.prepare(flow, 100, operation, socket.MSG_MORE) for operation in OPERATIONS)
        )
        flow.receiver.reset_on_close()
        flow.receiver.close()
        assert all(request.notified for request in uring.finish())


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_outlives_its_close_while_sends_are_in_flight(flow, uring):
    """A closed ring keeps its pages until the packets are gone, and then returns their charge."""
    with flow.path.held():
        requests = [uring.prepare(flow, 1000, operation) for operation in OPERATIONS]
        uring.results(*requests)
        uring.close()
        for request in requests:
            request.buffers[0].unmap()
        flow.path.barrier()
        assert not uring.queues.gone()
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="udp", family="ipv4")
def test_uring_close_cancels_waiting_sends(flow, uring):
    """A ring whose sends still wait for room is freed at its close, and they never leave."""
    with congested(flow, full=True):
        uring.send_in_each_way(flow, 1000)
        uring.close()
        flow.guest.patience.until(lambda: uring.queues.gone(0.05), "a closed ring is never freed")
    assert flow.received() + flow.received_so_far() == b"".join(flow.sent)


@on("virtio", protocol="udp", family="ipv4")
def test_uring_sends_outlive_their_task(trial, flow, guest):
    """When a task dies with sends in flight they arrive, and its user gets the charge back."""
    worker = trial.worker()
    worker.become(guest.new_uid())
    uring = Ring(trial, worker)
    with flow.path.held():
        uring.results(*(uring.prepare(flow, 1000, operation) for operation in OPERATIONS))
        worker.kill().finish()
        assert uring.locked_pages(guess=3) >= 3
    assert flow.received() == b"".join(flow.sent)
    guest.patience.until(lambda: not uring.locked_pages(), "a dead task's pages stay charged")


@on("virtio", family="ipv4")
@pytest.mark.parametrize("waiting", ["linked", "polling"])
def test_uring_more_requests_than_its_caches_hold(flow, uring, operation, waiting):
    """With hundreds of requests alive at once, each is notified once, and only after its packet."""
    count, pool = 160, flow.buffer(160 * 16)  # A ring's caches keep 128 objects.
    if operation == "fixed":
        uring.register(pool)
    with flow.path.held():
        for index in range(count):
            link = Ring.IO_LINK if waiting == "linked" and index < count - 1 else 0
            ioprio = Ring.POLL_FIRST if waiting == "polling" else 0
            uring.prepare(flow, pool[16 * index :][:16], operation, flags=link, ioprio=ioprio)
        uring.submit()
        assert uring.results(*uring.ledger.requests.values()) == [16] * count
        assert uring.notified_so_far() == []
    uring.finish()
    assert sorted(flow.received()) == sorted(pool.data)


@on("virtio", protocol="tcp", family="ipv4")
def test_uring_frees_its_copy_of_the_iovecs(flow, uring, guest):
    """Whether a send succeeds, fails or goes through io-wq, the kernel frees its iovec array."""
    count, nothing, array = 32, flow.buffer(0), bytes(16 * UIO_MAXIOV)
    header = uring.queues.place(Struct(abi.MSGHDR, 0, 0, Pointer(array), UIO_MAXIOV, 0, 0, 0))

    def growth(fields, result):
        before = slab_bytes(guest)
        sends = [
            uring.prepare(flow, nothing, "sendmsg", addr=header, **fields) for _ in range(count)
        ]
        assert {send.result for send in uring.finish(*sends)} == {result}
        return slab_bytes(guest) - before

    for ending in (({}, 0), ({"fd": -1}, "EBADF"), ({"flags": Ring.ASYNC}, 0)):
        # A cache stops growing, and a leak does not.
        assert any(growth(*ending) < count * len(array) // 2 for _ in range(8)), ending
