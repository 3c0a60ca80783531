"""MSG_ZEROCOPY on vsock. The loopback transport keeps the pages until the receiver reads."""

import select
import socket

import pytest

from zcbed.testing import MSG_ZEROCOPY, PLAIN, Completion, Struct, abi, ids
from zcbed.testing.interfaces import OPERATIONS, VsockFlow, pages_charged_for

PACKET_SIZE = VsockFlow.PACKET_SIZE
CREDIT = 8192


@pytest.fixture
def vsock(trial):
    return VsockFlow(trial)


@pytest.fixture(params=[socket.SOCK_STREAM, socket.SOCK_SEQPACKET], ids=["stream", "seqpacket"])
def kind(request):
    return request.param


def test_vsock_shares_pages_until_the_receiver_reads(trial, kind):
    """A send of one packet or several has one id, which completes as zerocopy after the read."""
    vsock = VsockFlow(trial, kind)
    for id_, size in enumerate((1, PACKET_SIZE, 2 * PACKET_SIZE + 1)):
        buffer = vsock.buffer(size, offset=100)
        vsock.send(buffer)
        assert vsock.completed_so_far() == []
        assert buffer.rewrite() == vsock.received()
        assert vsock.completions() == [Completion(id_, id_, copied=False)]


def test_vsock_completion_waits_for_the_last_byte(vsock):
    """Nothing completes while one byte of a send is unread."""
    for id_, size in enumerate((1000, 2 * PACKET_SIZE + 1)):
        vsock.send(size)
        head = vsock.received(size - 1)
        assert vsock.completed_so_far() == []
        assert head + vsock.received() == vsock.sent[id_]
        assert ids(vsock.completions()) == [id_]


def test_vsock_completion_covers_every_packet_of_a_short_send(vsock):
    """A send that faults after its first packet has an id, which waits for that packet."""
    assert vsock.send(vsock.buffer(PACKET_SIZE).overrun(1000), partial=True) == PACKET_SIZE
    assert vsock.completed_so_far() == []
    assert [vsock.received()] == vsock.sent
    assert vsock.completions() == [Completion(0, 0, copied=False)]


def test_vsock_ids_count_flagged_sends(trial, kind):
    """Only flagged sends with data use ids, small ones stay intact, and unread ids merge."""
    vsock = VsockFlow(trial, kind)
    for size, flags in [(10, PLAIN), (10, MSG_ZEROCOPY), (0, MSG_ZEROCOPY), (10, PLAIN)] * 3:
        vsock.send(size, flags)
    assert vsock.completed_so_far() == []
    assert vsock.received() == b"".join(vsock.sent)
    assert vsock.completions() == [Completion(0, 2, copied=False)]


def test_vsock_sends_as_many_iovecs_as_a_packet_has_fragments(vsock):
    """That many arrive in order from the sender's pages. One more is refused, and uses no id."""
    parts = vsock.memory.scattered(vsock.guest.max_skb_frags + 1, 300)
    assert vsock.try_send(parts) == "ENOMEM"
    vsock.send(parts[1:])
    assert vsock.completed_so_far() == []
    assert b"".join(part.rewrite() for part in parts[1:]) == vsock.received()
    assert vsock.completions() == [Completion(0, 0, copied=False)]


def test_vsock_compacts_small_packets_before_it_completes_them(trial):
    """A receiver that merges its small packets has copied each one that it reports."""
    vsock = VsockFlow(trial, credit=CREDIT)
    vsock.send_each([10] * 40)
    vsock.completed_so_far()  # Overwrites what is reported.
    assert vsock.received() == b"".join(vsock.sent)


@pytest.mark.parametrize("from_accepted", [False, True], ids=["connected", "accepted"])
def test_vsock_needs_the_option(trial, from_accepted):
    """The flag is ignored while SO_ZEROCOPY is off, and the option takes only 0 and 1."""
    vsock = VsockFlow(trial, opt_in=False, from_accepted=from_accepted)
    for value in (-1, 2):
        assert vsock.socket.try_option(socket.SOL_SOCKET, abi.SO_ZEROCOPY, value) == "EINVAL"
    for enabled in (False, True, False):
        vsock.opt_in(enabled)
        assert vsock.socket.option(socket.SOL_SOCKET, abi.SO_ZEROCOPY) == enabled
        buffer = vsock.buffer(1000)
        vsock.send(buffer)
        assert (buffer.rewrite() == vsock.received()) == enabled
        assert ids(vsock.completed_so_far()) == ([0] if enabled else [])


def test_vsock_completion_wakes_poll(vsock):
    """The receiver's read wakes the sender with POLLERR, which lasts until the queue is read."""
    watched = Struct("ihh", int(vsock.socket.fd), 0, 0)
    vsock.send(1000)
    poll = vsock.guest.agent.start("ppoll", watched, 1, None, None, 0)
    assert poll.blocks()
    vsock.received()
    assert (poll.finish(), watched.values[2]) == (1, select.POLLERR)
    assert ids(vsock.completions()) == [0]
    assert vsock.socket.poll() == 0


@pytest.mark.parametrize("excess", [0, 1])
def test_vsock_copies_a_send_beyond_its_credit(trial, excess):
    """A send that the peer has credit for is zerocopy; one byte more is cut short and copied."""
    vsock = VsockFlow(trial, credit=CREDIT)
    buffer = vsock.buffer(CREDIT + excess)
    assert vsock.send(buffer, partial=True) == CREDIT
    assert vsock.try_send(1) == "EAGAIN"
    new = buffer.rewrite()
    assert vsock.received() == (vsock.sent[0] if excess else new)
    assert vsock.completions() == [Completion(0, 0, copied=bool(excess))]


def test_vsock_send_that_waits_for_credit_has_one_id(trial):
    """A blocking send uses one id, however often it has to wait for credit."""
    vsock = VsockFlow(trial, credit=CREDIT)
    buffer = vsock.buffer(2 * CREDIT)
    arguments = (vsock.socket.fd, buffer.address, len(buffer), MSG_ZEROCOPY, None, 0)
    send = trial.guest.agent.start("sendto", *arguments)
    assert vsock.received(len(buffer)) == buffer.data
    send.finish()
    vsock.record(send, [buffer], MSG_ZEROCOPY)
    assert ids(vsock.completed_so_far()) == [0]


def test_vsock_failed_send_uses_neither_id_nor_credit(trial, kind):
    """After a fault and a refusal by the locked-memory limit, all the credit and id 0 are left."""
    vsock, guest = VsockFlow(trial, kind, credit=CREDIT), trial.guest
    unmapped = vsock.buffer(1000)
    unmapped.unmap()
    assert vsock.try_send(unmapped) in ("ENOMEM", "EFAULT")
    guest.limit_locked_memory((pages_charged_for(guest, CREDIT) - 1) * guest.page_size)
    assert vsock.try_send(CREDIT) == "ENOMEM"
    trial.expect_locked(0)
    assert vsock.completed_so_far() == []
    vsock.send(CREDIT)
    trial.expect_locked(pages_charged_for(guest, CREDIT))
    assert [vsock.received()] == vsock.sent
    assert vsock.completions() == [Completion(0, 0, copied=False)]


def test_vsock_refused_send_uses_no_id(trial):
    """A message beyond the peer's buffer, out of band or after shutdown uses no id."""
    vsock = VsockFlow(trial, socket.SOCK_SEQPACKET, credit=CREDIT)
    assert vsock.try_send(CREDIT + 1) == "EMSGSIZE"
    assert vsock.try_send(100, MSG_ZEROCOPY | socket.MSG_OOB) == "EOPNOTSUPP"
    vsock.send(100)
    trial.guest.agent.call("shutdown", vsock.socket.fd, socket.SHUT_WR)
    assert vsock.try_send(100) == "EPIPE"
    assert [vsock.received()] == vsock.sent
    assert vsock.completions() == [Completion(0, 0, copied=False)]


def test_vsock_send_without_option_memory_uses_neither_id_nor_credit(trial):
    """A send that gets no tracker fails, and all the credit and id 0 are left."""
    vsock, shared = VsockFlow(trial, credit=CREDIT), trial.guest.initial_namespace
    limit = shared.sysctl("net.core.optmem_max")
    trial.set_sysctl(shared, "net.core.optmem_max", 1)
    assert vsock.try_send(CREDIT) == "ENOMEM"
    shared.set_sysctl("net.core.optmem_max", limit)
    vsock.send(CREDIT)
    assert [vsock.received()] == vsock.sent
    assert vsock.completions() == [Completion(0, 0, copied=False)]


def test_vsock_close_ends_a_send_that_waits_for_credit(trial):
    """A send that has waited in vain uses no id, and the one before it completes."""
    vsock = VsockFlow(trial, credit=CREDIT)
    vsock.send(CREDIT)
    buffer = vsock.buffer(1000)
    arguments = (vsock.socket.fd, buffer.address, len(buffer), MSG_ZEROCOPY, None, 0)
    send = trial.guest.agent.start("sendto", *arguments)
    assert send.blocks()
    vsock.receiver.close()
    assert send.outcome() == "EPIPE"
    assert vsock.completions() == [Completion(0, 0, copied=False)]


def test_vsock_completes_when_the_receiver_closes(vsock):
    """A receiver that closes without reading gives the pages back."""
    vsock.send_each([1000, PACKET_SIZE + 1])
    vsock.barrier()
    vsock.receiver.close()
    assert ids(vsock.completions()) == [0, 1]


def test_vsock_data_outlives_its_sender(vsock):
    """After close and munmap, with a notification unread, what was sent still arrives."""
    vsock.send(1000)
    vsock.received()
    buffer = vsock.buffer(1000)
    vsock.send(buffer)
    vsock.close()
    buffer.unmap()
    assert vsock.received() == buffer.data


@pytest.mark.parametrize("from_accepted", [False, True], ids=["connected", "accepted"])
def test_uring_sends_on_vsock(trial, uring, from_accepted):
    """A ring's send on vsock is notified after the read, and uses no id."""
    vsock = VsockFlow(trial, from_accepted=from_accepted)
    for operation in OPERATIONS:
        buffer = vsock.buffer(PACKET_SIZE + 1000)
        request = uring.send(vsock, buffer, operation)
        assert vsock.completed_so_far() == []
        uring.submit()
        assert (request.result, request.notified) == (len(buffer), False)
        assert buffer.rewrite() == vsock.received()
        assert not uring.finish(request)[0].copied


def test_uring_reports_a_copy_on_vsock_without_the_option(trial, uring):
    """Where vsock copies for a ring because SO_ZEROCOPY is off, as 6.12 does, it says so."""
    vsock = VsockFlow(trial, opt_in=False)
    for operation in OPERATIONS:
        buffer = vsock.buffer(1000)
        request = uring.send(vsock, buffer, operation)
        new = buffer.rewrite()
        arrived = vsock.received()
        assert arrived == (vsock.sent[-1] if uring.finish(request)[0].copied else new)


def test_uring_waits_for_vsock_credit(trial, uring):
    """With MSG_WAITALL a send beyond the credit goes on as the peer reads, and is notified once."""
    vsock = VsockFlow(trial, credit=CREDIT)
    for operation in OPERATIONS:
        buffer = vsock.buffer(CREDIT + 1000, offset=100)
        request = uring.send(vsock, buffer, operation, socket.MSG_WAITALL)
        head = vsock.received(CREDIT)
        assert uring.results(request) == [len(buffer)]
        assert head + vsock.received() == buffer.data
        uring.finish(request)
        vsock.barrier()
