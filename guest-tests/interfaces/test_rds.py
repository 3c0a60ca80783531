"""RDS zerocopy, whose completions are the caller's cookies on an ordinary recvmsg."""

import random
import select
import socket

import pytest

from zcbed.testing import (
    MSG_ZEROCOPY,
    PLAIN,
    Out,
    Pointer,
    Struct,
    abi,
    inet_address,
    parse_control,
)
from zcbed.testing.interfaces import RdsFlow, pages_charged_for

COOKIE = 0xC00C1E00
MAX_COOKIES = 8
SOL_RDS, CANCEL_SENT_TO = 276, 1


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


def test_rds_refuses_other_flags_and_transports(trial, rds, guest):
    """Zerocopy out of band, or on the loop transport, gives EOPNOTSUPP. A copy needs no TCP."""
    buffer = trial.memory.buffer(1000)
    assert rds.queue_send([buffer], COOKIE, MSG_ZEROCOPY | socket.MSG_OOB).outcome() == "EOPNOTSUPP"
    # A socket that names no transport gets the one that its address prefers.
    with guest.initial_namespace.socket(socket.AF_RDS, socket.SOCK_SEQPACKET) as looped:
        looped.queue_option(socket.SOL_SOCKET, abi.SO_ZEROCOPY, 1)
        looped.queue_bind(inet_address("127.0.0.1", 0))
        send = guest.agent.submit("sendmsg", looped.fd, rds.header([buffer], COOKIE), MSG_ZEROCOPY)
        assert send.outcome() == "EOPNOTSUPP"
        looped.send(b"plain", PLAIN, rds.peer_address)
        assert rds.received() == b"plain"
        assert looped.receive() is None


def test_rds_gives_huge_pages_back(trial, rds):
    """A message from the tail of one huge page and the head of the next lets go of both."""
    huge = trial.huge_pages(2)
    buffer = huge[len(huge) // 2 - 10_000 :][:20_000]
    buffer.write(trial.memory.generate(len(buffer)))
    rds.send(COOKIE, buffer)
    assert buffer.rewrite() == rds.received()
    assert rds.cookies() == [COOKIE]


@pytest.mark.usefixtures("cpus")  # Its guest counts and poisons kmalloc-64.
@pytest.mark.parametrize("fate", ["read", "merged", "closed", "failed"])
def test_rds_frees_the_entry_of_each_cookie(trial, rds, guest, fate):
    """A send's entry is freed whether its cookie is read, joins a batch, or never comes back."""
    count, pool = 4 * MAX_COOKIES, trial.memory.buffer(guest.page_size)
    before = guest.slab_objects("kmalloc-64")["kmalloc-64"]

    def kept():
        return guest.slab_objects("kmalloc-64")["kmalloc-64"] - before

    if fate == "failed":
        # While the pages are pinned, after that, and before.
        sends = [rds.queue_send([pool.overrun(1)], COOKIE) for _ in range(count)]
        sends += [rds.queue_send([pool], b"123") for _ in range(count)]
        guest.limit_locked_memory(0)
        sends += [rds.queue_send([pool], COOKIE) for _ in range(count)]
        assert {send.outcome() for send in sends} == {"EFAULT", "EINVAL", "ENOMEM"}
    else:
        for cookie in range(count):
            rds.send(cookie, pool[cookie:][:1])
            rds.received()
            if fate == "read" or (fate == "merged" and len(rds.ledger.pending) == MAX_COOKIES):
                rds.cookies()
    if fate == "closed":
        rds.socket.close()
    guest.patience.until(lambda: kept() < count // 2, lambda: f"{kept()} entries leak")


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
    """After close and munmap, with cookies unread, a delivered message is still intact."""
    # A full batch, so that the last cookie needs a new entry in the list that the close emptied.
    for cookie in range(MAX_COOKIES):
        rds.send(cookie, trial.memory.buffer(10))
        rds.received()
    buffer = trial.memory.buffer(1000)
    rds.send(COOKIE, buffer)
    rds.guest.patience.until(lambda: rds.receiver.poll(select.POLLIN), "RDS did not deliver")
    rds.socket.close()
    buffer.unmap()
    assert rds.received() == buffer.data


def test_rds_keeps_a_long_list_of_cookies(trial, rds):
    """Any value is a cookie, and however many are unread, each comes back once."""
    cookies = [0, 2**32 - 1, 2**31, *range(1, 98)]
    pool = trial.memory.buffer(len(cookies))
    for place, cookie in enumerate(cookies):
        rds.send(cookie, pool[place:][:1])
    assert b"".join(rds.received() for _ in cookies) == pool.data
    assert rds.cookies() == cookies


def try_send(rds, buffer):
    return rds.queue_send([buffer], COOKIE + 1, MSG_ZEROCOPY | socket.MSG_DONTWAIT).outcome()


def test_rds_send_to_a_congested_port_lets_go(trial, rds):
    """A send that finds its port congested has pinned its pages: no cookie, and a full refund."""
    rds.receiver.set_option(socket.SOL_SOCKET, socket.SO_RCVBUF, 0)
    rds.send(COOKIE, trial.memory.buffer(4000))
    rds.guest.patience.until(lambda: rds.receiver.poll(select.POLLIN), "RDS did not deliver")
    assert try_send(rds, trial.memory.buffer(1000)) == "ENOBUFS"
    rds.received()
    assert rds.cookies() == [COOKIE]


@pytest.mark.slow
def test_rds_send_without_room_lets_go(trial):
    """A send that finds the send buffer full has pinned its pages: no cookie, and a full refund."""
    rds = RdsFlow(trial, remote=True)
    with rds.held():
        rds.send(COOKIE, trial.memory.buffer(4000))
        rds.socket.set_option(socket.SOL_SOCKET, socket.SO_SNDBUF, 4000)
        assert try_send(rds, trial.memory.buffer(1000)) == "EAGAIN"
    rds.received()
    assert rds.cookies() == [COOKIE]


@pytest.mark.slow
def test_rds_cancelled_send_keeps_its_cookie_while_tcp_has_the_pages(trial):
    """RDS_CANCEL_SENT_TO returns each cookie once, and not while a segment shares its buffer."""
    rds = RdsFlow(trial, remote=True)
    with rds.held() as hold:
        rds.send(COOKIE, trial.memory.buffer(1000))
        trial.guest.patience.until(hold.packets, "RDS did not transmit")
        rds.socket.set_option(SOL_RDS, CANCEL_SENT_TO, rds.peer_address)
        rds.read_batches()
    with trial.check:
        rds.received()
    rds.cookies()


def test_rds_carves_messages_out_of_shared_pages(trial):
    """Wherever pskb_extract() cuts TCP's packets into messages, bytes and page counts hold."""
    rds, rng, messages = RdsFlow(trial, remote=True), random.Random(0), []
    rds.socket.set_option(socket.SOL_SOCKET, abi.SO_SNDBUFFORCE, 1 << 20)
    rds.receiver.set_option(socket.SOL_SOCKET, abi.SO_RCVBUFFORCE, 1 << 20)
    with rds.held():
        for cookie in range(24):
            sizes = rng.choices((1, 47, 48, 1400, 4096, 9000), k=rng.randrange(1, 4))
            parts = [trial.memory.buffer(size, rng.choice((0, 4090))) for size in sizes]
            rds.send(cookie, *parts)
            messages.append(b"".join(part.data for part in parts))
    # The last few stay unread, for the close to free.
    assert [rds.received() for _ in messages[:-3]] == messages[:-3]
    rds.receiver.close()
    assert sorted(rds.cookies()) == list(range(len(messages)))
