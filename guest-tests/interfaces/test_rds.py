"""RDS zerocopy, whose completions are the caller's cookies on an ordinary recvmsg."""

import select
import socket

import pytest

from zcbed.guest.arguments import Out, Pointer, Struct
from zcbed.guest.sockets import MSGHDR, Message, parse_control
from zcbed.interfaces.rds import MAX_COOKIES, RdsFlow, cookie_message
from zcbed.testing import MSG_ZEROCOPY, PLAIN
from zcbed.zerocopy.abi import SO_ZEROCOPY
from zcbed.zerocopy.memlock import locked_pages, pages_charged_for

COOKIE = 0xC00C1E00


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
    assert rds.ledger.read(rds.socket.receive()) == cookies[:MAX_COOKIES]
    assert rds.cookies() == cookies[MAX_COOKIES:]


def test_rds_cookie_waits_for_a_read_that_can_take_it(trial, rds):
    """A cookie survives a recvmsg without room for it, or without the option."""

    def read(control, size):
        header = Struct(MSGHDR, 0, 0, 0, 0, Pointer(control), size, 0)
        return trial.guest.agent.submit("recvmsg", rds.socket.fd, header, socket.MSG_DONTWAIT)

    rds.send(COOKIE, trial.memory.buffer(1000))
    rds.received()
    room, unmapped = socket.CMSG_SPACE(4 + 4 * MAX_COOKIES), 4096
    reads = [read(None, room), read(Out(room), room - 1), read(unmapped, room)]
    rds.socket.queue_option(socket.SOL_SOCKET, SO_ZEROCOPY, 0)
    reads.append(read(Out(room), room))
    rds.socket.queue_option(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
    assert [call.outcome() for call in reads] == ["EAGAIN"] * 4
    assert read(control := Out(room), room).result() == 0
    assert rds.ledger.read(Message(b"", parse_control(control.data), 0)) == [COOKIE]


def test_rds_cookie_rides_on_incoming_data(trial, rds):
    """A cookie comes with the next message that the sender reads."""
    rds.send(COOKIE, trial.memory.buffer(1000))
    rds.received()
    message = rds.answer(b"answer")
    assert (message.data, rds.ledger.read(message)) == (b"answer", [COOKIE])


def test_rds_failed_send_returns_no_cookie(trial, rds):
    """Option, flag, data and a whole cookie go together, and a failure leaves nothing behind."""
    buffer, cookie = trial.memory.buffer(2 * trial.guest.page_size), cookie_message(COOKIE)
    sends = [
        rds.queue_send([buffer], [], MSG_ZEROCOPY),
        rds.queue_send([buffer], [cookie], PLAIN),
        rds.queue_send([], [cookie], MSG_ZEROCOPY),
        rds.queue_send([buffer], [cookie._replace(data=b"123")], MSG_ZEROCOPY),
        rds.queue_send([buffer.overrun(1)], [cookie], MSG_ZEROCOPY),
    ]
    rds.socket.queue_option(socket.SOL_SOCKET, SO_ZEROCOPY, 0)
    sends.append(rds.queue_send([buffer], [cookie], MSG_ZEROCOPY))
    rds.socket.queue_option(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
    assert [send.outcome() for send in sends] == ["EINVAL"] * 4 + ["EFAULT", "EINVAL"]
    assert (rds.read_batches(), rds.receiver.receive()) == ([], None)


def test_rds_charges_locked_memory_until_the_completion(trial, rds, guest):
    """A send is charged as MSG_ZEROCOPY is, gives ENOMEM at the limit, and is refunded unread."""
    buffer = trial.memory.buffer(3 * guest.page_size)
    pages = pages_charged_for(guest, len(buffer))
    guest.limit_locked_memory((pages - 1) * guest.page_size)
    assert rds.queue_send([buffer], [cookie_message(1)], MSG_ZEROCOPY).outcome() == "ENOMEM"
    guest.limit_locked_memory(pages * guest.page_size)
    rds.send(COOKIE, buffer)
    assert locked_pages(guest, guess=pages) == pages
    assert rds.received() == buffer.data
    guest.patience.until(lambda: not locked_pages(guest), "locked memory stays charged")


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
    rds.wait_for_delivery()
    rds.socket.close()
    buffer.unmap()
    assert rds.received() == buffer.data
