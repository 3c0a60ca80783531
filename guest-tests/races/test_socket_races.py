"""What two CPUs can do at once to one socket, its error queue, and one user's locked memory.

Each turn has a new socket, which is audited as it closes: every id is reported once and as copied,
no buffer is read after that, every sleeper is woken, and nothing stays charged.
"""

import socket

import pytest

from zcbed.testing import MSG_ZEROCOPY, abi, ids, on
from zcbed.testing.races import Operation, RacedSocket, Step

slow = pytest.mark.slow
both = on("mirror.toml", family="ipv4")
udp = on("mirror.toml", protocol="udp", family="ipv4")
tcp = on("mirror.toml", protocol="tcp", family="ipv4")
backlogs = pytest.mark.parametrize("backlog", [0, 1], ids=["empty", "unread"])
sleepers = pytest.mark.parametrize("sleep", ["poll", pytest.param("epoll", marks=slow)])

# More than a segment, so that TCP sends one part and keeps the other for a later append.
SPLIT_SIZE = 2000


def leave_unread(sock, count):
    for _ in range(count):
        sock.send_now()


@slow
@on("mirror.toml")
@pytest.mark.parametrize(
    "pair",
    ["send-send", "send-failed_send", "failed_send-failed_send", "send-corked_send"],
)
def test_racing_sends_get_an_id_each(cpu_hold, stage, pair):
    """Sends on one socket from two CPUs use consecutive ids, and a failed one uses none."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            sock.hold_packets()
            turn.run(*(getattr(sock, name)() for name in pair.split("-")))


@slow
@udp
def test_send_meets_opting_out(cpu_hold, new_flow):
    """A send during which SO_ZEROCOPY is cleared is either plain, or has its notification."""
    for turn in cpu_hold.within("udp_sendmsg", swap=False):
        with turn:
            flow = new_flow()
            fd, buffer = flow.socket.fd, flow.buffer(100)
            send = Step("sendto", fd, buffer.address, 100, MSG_ZEROCOPY)
            opt_out = Step("setsockopt", fd, socket.SOL_SOCKET, abi.SO_ZEROCOPY, bytes(4), 4)
            turn.run(Operation("send", send), Operation("opt_out", opt_out))
            assert (send.status(), opt_out.outcome()) == (100, "ok")
            if flow.socket.memory().optmem:
                flow.ledger.issue([buffer])
                assert ids(flow.completions()) == [0]
            assert flow.received(100) == buffer.data


@slow
@both
def test_racing_appends_get_an_id_each(cpu_hold, stage):
    """Two CPUs that append to the same corked packet extend its range by one id each."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            sock.send_now(flags=socket.MSG_MORE)
            turn.run(sock.send(socket.MSG_MORE), sock.send(socket.MSG_MORE))


@both
@pytest.mark.parametrize(
    "send",
    ["send", *(pytest.param(name, marks=slow) for name in ("failed_send", "corked_send"))],
)
def test_send_meets_the_completion_of_an_earlier_one(cpu_hold, stage, send):
    """A completion on another CPU loses nothing that a send is charging or counting."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            completion = sock.complete()
            sock.hold_packets()
            turn.run(getattr(sock, send)(), completion)


@slow
@on("mirror.toml")
@backlogs
def test_send_meets_the_delivery_of_its_own_packet(cpu_hold, stage, backlog):
    """A packet may be copied and freed on another CPU before its send has returned."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            leave_unread(sock, backlog)
            delivery = sock.hold_packets()
            turn.run(sock.send(), delivery)


@slow
@both
@pytest.mark.parametrize("send", ["send", "failed_send"])
def test_send_meets_a_reader(cpu_hold, stage, send):
    """Reading a notification returns option memory while a send takes some."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            sock.send_now()
            sock.hold_packets()
            turn.run(getattr(sock, send)(), sock.read())


@slow
@both
@backlogs
@pytest.mark.parametrize("other", ["send", "read", "poll"])
def test_send_that_completes_at_once_meets(cpu_hold, stage, backlog, other):
    """A send that is delivered and completed within the call is safe from a second CPU."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            leave_unread(sock, backlog)
            second = sock.poll(backlog + 1) if other == "poll" else getattr(sock, other)()
            turn.run(sock.send(), second)


@slow
@both
@backlogs
@pytest.mark.parametrize("pair", ["free_clone-complete", "complete-deliver"])
def test_two_completions_at_once(cpu_hold, stage, backlog, pair):
    """Two CPUs that queue or merge a notification lose neither."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            leave_unread(sock, backlog)
            turn.run(*(getattr(sock, name)() for name in pair.split("-")))


@both
@pytest.mark.parametrize("backlog", [pytest.param(0, marks=slow), 1], ids=["empty", "unread"])
@pytest.mark.parametrize(
    "completion",
    ["free_clone", *(pytest.param(name, marks=slow) for name in ("complete", "deliver"))],
)
def test_completion_meets_a_reader(cpu_hold, stage, backlog, completion):
    """No id is merged into a notification that is being read, or reported before its copy."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            leave_unread(sock, backlog)
            turn.run(getattr(sock, completion)(), sock.read())


@both
@sleepers
@pytest.mark.parametrize("backlog", [pytest.param(0, marks=slow), 1], ids=["empty", "unread"])
@pytest.mark.parametrize("completion", ["free_clone", pytest.param("complete", marks=slow)])
def test_completion_wakes_whoever_is_going_to_sleep(cpu_hold, stage, sleep, backlog, completion):
    """A reader that finds the error queue empty is woken by a completion on another CPU."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            leave_unread(sock, backlog)
            turn.run(getattr(sock, completion)(), getattr(sock, sleep)(backlog + 1))


@slow
@on("mirror.toml")
@pytest.mark.parametrize("entries", [1, 2, 3])
def test_two_readers_get_each_entry_once(cpu_hold, stage, entries):
    """Two CPUs that read one error queue share its entries between them."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            for enqueue in (sock.send_now, sock.timestamp_now, sock.send_now)[:entries]:
                enqueue()
            turn.run(sock.read(), sock.read())


@slow
@both
@backlogs
@pytest.mark.parametrize("other", ["free_clone", "read", "poll", "epoll"])
def test_timestamp_shares_the_error_queue(cpu_hold, stage, backlog, other):
    """A timestamp that is queued meanwhile is not lost, merged into, or slept through."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            leave_unread(sock, backlog)
            awaited = [backlog + 1] if "poll" in other else []
            second = getattr(sock, other)(*awaited)
            turn.run(sock.timestamp(), second)


@slow
@udp
@pytest.mark.parametrize("other", ["timestamp", "read"])
def test_timestamps_are_charged_and_uncharged_at_once(cpu_hold, stage, other):
    """Receive memory returns to zero, whichever CPUs queue and read timestamps."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            sock.timestamp_now()
            turn.run(sock.timestamp(), getattr(sock, other)())


@slow
@udp
@pytest.mark.parametrize("other", ["free_clone", "read"])
def test_purge_keeps_notifications_that_come_and_go(cpu_hold, stage, other):
    """Turning IP_RECVERR off while another CPU uses the error queue loses no notification."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            sock.send_now()
            turn.run(getattr(sock, other)(), sock.purge())


@slow
@both
@backlogs
@pytest.mark.parametrize("other", ["free_clone", "complete", "deliver", "send", "read"])
def test_close_meets(cpu_hold, stage, backlog, other):
    """A socket that is closed under another CPU's hands is freed once, with all its charges."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            leave_unread(sock, backlog)
            turn.run(getattr(sock, other)(), sock.close())


@slow
@tcp
@pytest.mark.parametrize("other", ["free_clone", "complete", "deliver", "send"])
def test_disconnect_meets(cpu_hold, stage, other):
    """Every id is reported once when TCP purges its queues while another CPU works on them."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            if other == "free_clone":
                sock.hold_acks()
            turn.run(getattr(sock, other)(), sock.disconnect())


@slow
@both
@pytest.mark.parametrize("uncloned", [False, True], ids=["shared", "uncloned"])
def test_clones_of_one_packet_end_on_two_cpus(cpu_hold, stage, uncloned):
    """Whichever of a packet's holders lets go last reports it, once, and as copied."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            turn.run(sock.hold_packets(), sock.free_clone(uncloned=uncloned))


@slow
@tcp
@pytest.mark.parametrize("uncloned", [False, True], ids=["shared", "uncloned"])
def test_ack_meets_the_end_of_a_clone(cpu_hold, stage, uncloned):
    """An ACK, under the socket's lock, and a clone's end, outside it, report the send once."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            turn.run(sock.hold_acks(), sock.free_clone(uncloned=uncloned))


@slow
@tcp
@pytest.mark.parametrize("send", ["send", "scattered_send", "failed_send"])
@pytest.mark.parametrize("uncloned", [False, True], ids=["shared", "uncloned"])
def test_append_meets_the_end_of_an_earlier_segment(cpu_hold, stage, send, uncloned):
    """A send may extend a ubuf_info while another CPU drops a reference to it."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            freeing = sock.free_clone(uncloned=uncloned, size=SPLIT_SIZE, flags=socket.MSG_MORE)
            sock.hold_packets()
            turn.run(getattr(sock, send)(), freeing)


@slow
@both
@pytest.mark.parametrize("first", ["send", "append", "failed_send", "free_clone"])
@pytest.mark.parametrize("second", ["send", "complete"])
def test_two_sockets_share_a_users_locked_memory(cpu_hold, stage, first, second):
    """No socket lock orders the charges of two sockets, and the count still returns to zero."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as one, RacedSocket(stage, beside=one) as other:
            if first == "append":
                one.send_now(flags=socket.MSG_MORE)
            ours = one.send(socket.MSG_MORE) if first == "append" else getattr(one, first)()
            theirs = getattr(other, second)()
            one.hold_packets()
            other.hold_packets()
            turn.run(ours, theirs)


@slow
@udp
def test_racing_sends_cannot_both_take_the_last_of_the_limit(cpu_hold, stage):
    """With locked memory for one send, exactly one of two succeeds."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            sock.leave_room_for(1)
            sock.hold_packets()
            turn.run(sock.send(), sock.send())


# Poison makes a freed notification look like some other error, which the kernel then leaves alone.
@slow
@pytest.mark.boot("slub_debug=F,uid_cache")
@both
@pytest.mark.parametrize("first", ["free_clone", "complete", "send", "read"])
@pytest.mark.parametrize("second", ["read", "close"])
def test_freed_entry_is_not_taken_for_a_queued_one(cpu_hold, stage, first, second):
    """Nothing is merged into, or read from, a notification that is freed and still intact."""
    for turn in cpu_hold:
        with turn, RacedSocket(stage) as sock:
            sock.send_now()
            turn.run(getattr(sock, first)(), getattr(sock, second)())
