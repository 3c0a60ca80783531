"""Each allocation of a send, failed in turn. Debian's kernels have no fault injection."""

import itertools
import socket

import pytest

from zcbed.guest.injection import Injection
from zcbed.interfaces.rds import RdsFlow, cookie_message
from zcbed.interfaces.tx_ring import SLOTS, TxRing
from zcbed.interfaces.vsock import PACKET_SIZE, VsockFlow
from zcbed.testing import MSG_ZEROCOPY, ids, on


@pytest.fixture
def injection(trial):
    return trial.keep(Injection(trial.guest))


@on("virtio", family="ipv4")
def test_uring_survives_a_failed_allocation(new_flow, ring, injection, operation):
    """Whichever allocation fails, a send has one result, and a notification exactly by F_MORE."""
    for nth in itertools.count(1):
        flow = new_flow()
        # More iovecs than a request has room for in itself.
        payload = flow.memory.scattered(10, 100) if operation == "sendmsg" else 1000
        request = ring.prepare(flow, payload, operation)
        entered, failed = injection.fail_nth(nth, "io_uring_enter", *ring.queues.publish(), 0, 0, 0)
        assert entered.result() == 1
        assert ring.results(request)[0] in (1000, "ENOMEM", "ENOBUFS", "EFAULT")
        assert b"".join(flow.sent).startswith(flow.received_so_far())
        flow.disconnect()  # TCP would send a dropped packet again only after its timeout.
        ring.finish(request)
        if not failed:
            assert (nth > 1, request.result) == (True, 1000)
            break


@pytest.mark.parametrize("size", [PACKET_SIZE, PACKET_SIZE + 1], ids=["one-packet", "two-packets"])
def test_vsock_survives_a_failed_allocation(trial, injection, size):
    """Whichever allocation fails, a send uses an id exactly if it took bytes."""
    vsock, outcomes = VsockFlow(trial), set()
    for nth in itertools.count(1):
        buffer = vsock.buffer(size)
        arguments = (buffer.address, len(buffer), MSG_ZEROCOPY | socket.MSG_DONTWAIT, None, 0)
        call, failed = injection.fail_nth(nth, "sendto", vsock.socket.fd, *arguments)
        outcomes.add(call.outcome())
        if call.outcome() == "ok":
            taken = vsock.record(call, [buffer], MSG_ZEROCOPY)
            vsock.barrier()
            assert vsock.read_completions() == []
            assert vsock.received() == buffer.data[:taken]
            assert ids(vsock.completions()) == [len(vsock.sent) - 1]
        if not failed:
            assert outcomes == {"ENOMEM", "ok"}
            break


def test_rds_survives_a_failed_allocation(trial, injection):
    """Whichever allocation fails, a cookie comes back exactly if its send succeeded."""
    rds, buffer = RdsFlow(trial), trial.memory.buffer(5000)
    for nth in itertools.count(1):
        header = rds.header([buffer], [cookie_message(nth)])
        call, failed = injection.fail_nth(nth, "sendmsg", rds.socket.fd, header, MSG_ZEROCOPY)
        if call.outcome() == "ok":
            # Only kmemleak has a reserve to make up for an allocation that fails.
            assert not failed or "DEBUG_KMEMLEAK" in (trial.guest.kernel.config or {})
            rds.ledger.pending[nth] = [buffer]
            assert rds.received() == buffer.data
            assert rds.cookies() == [nth]
            buffer.restore()
        else:
            assert call.outcome() in ("ENOMEM", "EFAULT")
            assert (rds.read_batches(), rds.receiver.receive()) == ([], None)
        if not failed:
            break
    assert (nth > 2, call.result()) == (True, len(buffer))


@on("virtio")
def test_tx_ring_survives_a_failed_allocation(trial, path, injection):
    """Whichever allocation fails, a slot is either sent and given back, or still requested."""
    tx_ring, frames = TxRing(trial), []
    for nth in itertools.count(1):
        slot = len(frames) % SLOTS
        frames.append(tx_ring.request(slot))
        call, failed = tx_ring.flush_failing(injection, nth)
        if call.outcome() != "ok":
            assert tx_ring.statuses()[slot] == "requested"
            tx_ring.queue_flush().result()
        tx_ring.wait_until_available(slot)
        if not failed:
            break
    assert nth > 2
    assert tx_ring.on_wire(len(frames)) == frames
