"""RDS zerocopy, whose completions are the caller's cookies on an ordinary recvmsg."""

import select
import socket

import pytest

from zcbed.testing import PLAIN, Out, Pointer, Struct, abi, parse_control
from zcbed.testing.interfaces import RdsFlow, pages_charged_for

COOKIE = 0xC00C1E00
MAX_COOKIES = 8


@pytest.fixture
def rds(trial):
    return RdsFlow(trial)


def test_rds_cookie_waits_for_the_acknowledgement(trial):
    """Over TCP the pages are shared, and the cookie comes back only after the segments left."""
    rds, buffer = RdsFlow(trial, "ipv6", remote=True), trial.memory.buffer(5000, offset=100)
    with rds.held() as hold:
        rds.send(COOKIE, buffer)
        trial.guest.patience.until(hold.packets, "RDS did not transmit")
        assert rds.read_batches() == []
        new = buffer.rewrite()
    assert rds.received() == new
    assert rds.cookies() == [COOKIE]


def test_rds_write_after_the_cookie_never_arrives(trial):
    """Once its cookie is back, a buffer belongs to the application again."""
    rds, buffer = RdsFlow(trial, remote=True), trial.memory.buffer(1000)
    rds.send(COOKIE, buffer)
    assert rds.cookies() == [COOKIE]
    assert rds.received() == buffer.data


def test_rds_cookie_waits_for_a_local_receiver(trial, rds):
    """A local receiver reads the sender's pages, and its read wakes the sender with POLLIN."""
    parts = [trial.memory.buffer(size, offset=4000) for size in (1, 200, 10_000)]
    rds.send(COOKIE, *parts)
    watched = Struct("ihh", int(rds.socket.fd), select.POLLIN, 0)
    poll = trial.guest.agent.start("ppoll", watched, 1, None, None, 0)
    assert poll.blocks()
    assert b"".join(part.rewrite() for part in parts) == rds.received()
    assert poll.finish() == 1
    assert rds.read_batches() == [[COOKIE]]


def test_rds_batches_unread_cookies(trial, rds):
    """Unread cookies fill a batch of eight, and those beyond it all come back too, in order."""
    cookies = [COOKIE + number for number in range(2 * MAX_COOKIES + 3)]
    for cookie in cookies:
        rds.send(cookie, trial.memory.buffer(10))
    for _ in cookies:
        rds.received()
    assert rds.ledger.read(rds.socket.receive().control) == cookies[:MAX_COOKIES]
    assert rds.cookies() == cookies[MAX_COOKIES:]


def test_rds_cookie_waits_for_a_read_that_can_take_it(trial, rds):
    """A cookie survives a recvmsg without room for it, or without the option."""

    def read(control, size):
        header = Struct(abi.MSGHDR, 0, 0, 0, 0, Pointer(control), size, 0)
        return trial.guest.agent.submit("recvmsg", rds.socket.fd, header, socket.MSG_DONTWAIT)

    rds.send(COOKIE, trial.memory.buffer(1000))
    rds.received()
    room, unmapped = socket.CMSG_SPACE(4 + 4 * MAX_COOKIES), 4096
    reads = [read(None, room), read(Out(room), room - 1), read(unmapped, room)]
    rds.socket.queue_option(socket.SOL_SOCKET, abi.SO_ZEROCOPY, 0)
    reads.append(read(Out(room), room))
    rds.socket.queue_option(socket.SOL_SOCKET, abi.SO_ZEROCOPY, 1)
    assert [call.outcome() for call in reads] == ["EAGAIN"] * 4
    assert read(control := Out(room), room).result() == 0
    assert rds.ledger.read(parse_control(control.data)) == [COOKIE]


def test_rds_cookie_rides_on_incoming_data(trial, rds):
    """A cookie comes with the next message that the sender reads."""
    rds.send(COOKIE, trial.memory.buffer(1000))
    rds.received()
    rds.receiver.send(b"answer", 0, rds.address)
    message = rds.socket.next_message()
    assert (message.data, rds.ledger.read(message.control)) == (b"answer", [COOKIE])


def test_rds_failed_send_returns_no_cookie(trial, rds):
    """Option, flag, data and a whole cookie go together, and a failure leaves nothing behind."""
    buffer = trial.memory.buffer(2 * trial.guest.page_size)
    sends = [
        rds.queue_send([buffer], None),
        rds.queue_send([buffer], COOKIE, PLAIN),
        rds.queue_send([], COOKIE),
        rds.queue_send([buffer], b"123"),
        rds.queue_send([buffer.overrun(1)], COOKIE),
    ]
    rds.socket.queue_option(socket.SOL_SOCKET, abi.SO_ZEROCOPY, 0)
    sends.append(rds.queue_send([buffer], COOKIE))
    rds.socket.queue_option(socket.SOL_SOCKET, abi.SO_ZEROCOPY, 1)
    assert [send.outcome() for send in sends] == ["EINVAL"] * 4 + ["EFAULT", "EINVAL"]
    assert (rds.read_batches(), rds.receiver.receive()) == ([], None)


def test_rds_charges_locked_memory_until_the_completion(trial, rds, guest):
    """A send is charged as MSG_ZEROCOPY is, gives ENOMEM at the limit, and is refunded unread."""
    buffer = trial.memory.buffer(3 * guest.page_size)
    pages = pages_charged_for(guest, len(buffer))
    guest.limit_locked_memory((pages - 1) * guest.page_size)
    assert rds.queue_send([buffer], 1).outcome() == "ENOMEM"
    guest.limit_locked_memory(pages * guest.page_size)
    rds.send(COOKIE, buffer)
    trial.expect_locked(pages)
    assert rds.received() == buffer.data
    trial.expect_locked(0)


def test_rds_cookie_returns_when_the_receiver_closes(trial, rds):
    """A receiver that closes without reading gives the pages back."""
    rds.send(COOKIE, trial.memory.buffer(1000))
    rds.receiver.close()
    assert rds.cookies() == [COOKIE]


def test_rds_data_outlives_its_sender(trial, rds):
    """After close and munmap, with a cookie unread, a delivered message is still intact."""
    rds.send(COOKIE, trial.memory.buffer(1000))
    rds.received()
    buffer = trial.memory.buffer(1000)
    rds.send(COOKIE + 1, buffer)
    rds.guest.patience.until(lambda: rds.receiver.poll(select.POLLIN), "RDS did not deliver")
    rds.socket.close()
    buffer.unmap()
    assert rds.received() == buffer.data
