"""Each allocation of a send, failed in turn. Debian's kernels have no fault injection."""

import errno
import itertools
import socket

import pytest

from zcbed.testing import MSG_ZEROCOPY, GuestError, Injection, ids, on
from zcbed.testing.interfaces import RdsFlow, Ring, TxRing, VsockFlow

PACKET_SIZE = VsockFlow.PACKET_SIZE


@pytest.fixture
def injection(trial):
    return trial.keep(Injection(trial.guest))


def kmemleak_runs(guest):
    """It refuses an unknown command with EINVAL, and with EPERM if it is built in but off."""
    with pytest.raises(GuestError) as refusal:
        guest.write("/sys/kernel/debug/kmemleak", "?")
    return refusal.value.errno == errno.EINVAL


@on("virtio", family="ipv4")
def test_uring_survives_a_failed_allocation(new_flow, uring, injection, operation):
    """Whichever allocation fails, a send has one result, and a notification exactly by F_MORE."""
    for nth in itertools.count(1):
        flow = new_flow()
        # More iovecs than a request has room for in itself.
        payload = flow.memory.scattered(10, 100) if operation == "sendmsg" else 1000
        request = uring.prepare(flow, payload, operation)
        entered, failed = injection.fail_nth(
            nth, "io_uring_enter", *uring.queues.publish(), 0, 0, 0
        )
        assert entered.result() == 1
        assert uring.results(request)[0] in (1000, "ENOMEM", "ENOBUFS", "EFAULT")
        assert b"".join(flow.sent).startswith(flow.received_so_far())
        flow.disconnect()  # TCP would send a dropped packet again only after its timeout.
        uring.finish(request)
        if not failed:
            assert (nth > 1, request.result) == (True, 1000)
            break


@on("virtio", protocol="udp", family="ipv4")
def test_uring_survives_empty_caches(trial, flow, uring, injection):
    """With no memory at all each send that is taken fails cleanly, and the rest can follow."""
    for ring in (uring, Ring(trial)):  # The second is new, and has next to nothing cached.
        ring.finish(ring.prepare_other())
        # Requests come in even batches. With one gone, a send gets its own and no notification's.
        ring.prepare_other()
        sends = [ring.prepare(flow, 100, operation) for operation in ("send", "sendmsg") * 4]
        fd, count = ring.queues.publish()
        left = count - injection.fail_all("io_uring_enter", fd, count, 0, 0, 0).result()
        assert flow.guest.agent.call("io_uring_enter", fd, left, 0, 0, 0) == left
        results, starved = [send.result for send in ring.finish(*sends)], len(sends) - left
        assert set(results[:starved]) <= {"ENOMEM", "ENOBUFS"}
        assert results[starved:] == [100] * left
    assert flow.received() + flow.received_so_far() == b"".join(flow.sent)


@pytest.mark.parametrize("size", [PACKET_SIZE, PACKET_SIZE + 1], ids=["one-packet", "two-packets"])
def test_vsock_survives_a_failed_allocation(trial, injection, check, size):
    """Whichever allocation fails, a send uses an id exactly if it took bytes."""
    outcomes = set()
    for nth in itertools.count(1):
        vsock = VsockFlow(trial)
        buffer = vsock.buffer(size)
        arguments = (buffer.address, len(buffer), MSG_ZEROCOPY | socket.MSG_DONTWAIT, None, 0)
        call, failed = injection.fail_nth(nth, "sendto", vsock.socket.fd, *arguments)
        outcomes.add(call.outcome())
        if call.outcome() != "ok":
            call = vsock.guest.agent.submit("sendto", vsock.socket.fd, *arguments)
        taken = vsock.record(call, [buffer], MSG_ZEROCOPY)
        with check:
            assert vsock.completed_so_far() == []
            assert vsock.received() == buffer.data[:taken]
            assert ids(vsock.completions()) == [0]
        with check:
            vsock.audit(check)
        if not failed:
            break
    assert outcomes == {"ENOMEM", "ok"}


def test_rds_survives_a_failed_allocation(trial, guest, injection):
    """Whichever allocation fails, a cookie comes back exactly if its send succeeded."""
    rds, buffer, outcomes = RdsFlow(trial), trial.memory.buffer(5000), []
    injection.spare_pages()  # The send asks for none itself.
    for nth in itertools.count(1):
        header = rds.header([buffer], nth)
        call, failed = injection.fail_nth(nth, "sendmsg", rds.socket.fd, header, MSG_ZEROCOPY)
        if failed:
            outcomes.append(call.outcome())
        if call.outcome() == "ok":
            rds.ledger.pending[nth] = [buffer]
            assert rds.received() == buffer.data
            assert rds.cookies() == [nth]
            buffer.restore()
        else:
            assert (rds.read_batches(), rds.receiver.receive()) == ([], None)
        if not failed:
            break
    assert call.result() == len(buffer)
    # First come the copies of the arguments, and then the message and its cookie's entry. kmemleak
    # follows each with an allocation of its own, for which it has a reserve.
    copies = ["EFAULT"] if guest.has("FAULT_INJECTION_USERCOPY") else []
    allocations = ["ENOMEM", "ok", "ENOMEM", "ok"] if kmemleak_runs(guest) else ["ENOMEM"]
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == copies + allocations
    assert outcomes.count("ENOMEM") >= 2


@on("virtio")
def test_tx_ring_survives_a_failed_allocation(trial, path, injection):
    """Whichever allocation fails, a slot is either sent and given back, or still requested."""
    tx_ring, frames = TxRing(trial), []
    for nth in itertools.count(1):
        slot = len(frames) % TxRing.SLOTS
        frames.append(tx_ring.request(slot))
        call, failed = injection.fail_nth(nth, "sendto", *tx_ring.flush_arguments())
        if call.outcome() != "ok":
            assert tx_ring.statuses()[slot] == "requested"
            tx_ring.queue_flush().result()
        tx_ring.wait_until_available(slot)
        if not failed:
            break
    assert nth > 2
    assert tx_ring.on_wire(len(frames)) == frames
