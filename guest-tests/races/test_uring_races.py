"""What two CPUs can do at once to the zerocopy sends of one io_uring.

After each turn every send has one result and one notification, and nothing stays charged.
"""

import socket

import pytest

from zcbed.testing import on
from zcbed.testing.races import RacedRing, RacedSocket, SharedRing

pytestmark = pytest.mark.slow

both = on("mirror.toml", family="ipv4")
udp = on("mirror.toml", protocol="udp", family="ipv4")
tcp = on("mirror.toml", protocol="tcp", family="ipv4")
# A notification is posted by the thread that submitted the send, wherever its packet ended.
owners = pytest.mark.parametrize("owner_cpu", [0, 1], ids=["cpu0", "cpu1"])


@udp
def test_two_threads_submit_to_one_ring(cpu_hold, stage, operation):
    """Each of two submissions at once gets its result and its notification."""
    ring = SharedRing(stage, operation)
    for turn in cpu_hold:
        with turn, RacedRing(ring) as sock:
            turn.run(sock.send(), sock.send())


@both
@owners
def test_submission_meets_a_completion(cpu_hold, stage, owner_cpu):
    """A notification may be posted while another thread submits."""
    ring = SharedRing(stage)
    for turn in cpu_hold:
        with turn, RacedRing(ring, owner_cpu=owner_cpu) as sock:
            completion = sock.free_clone()
            sock.hold_packets()
            turn.run(sock.send(), completion)


@both
def test_submission_meets_the_delivery_of_its_own_packet(cpu_hold, stage):
    """A notification follows its result, even if the packet ends before the send has returned."""
    ring = SharedRing(stage)
    for turn in cpu_hold:
        with turn, RacedRing(ring) as sock:
            turn.run(sock.hold_packets(), sock.send())


@udp
@owners
def test_two_notifications_at_once(cpu_hold, stage, owner_cpu):
    """Two CPUs that hand a notification to one thread lose neither."""
    ring = SharedRing(stage)
    for turn in cpu_hold:
        with turn, RacedRing(ring, owner_cpu=owner_cpu) as sock:
            turn.run(sock.free_clone(), sock.complete())


@udp
@owners
def test_two_holders_of_one_notification_let_go(cpu_hold, stage, owner_cpu):
    """A notification is posted once, and tells of a copy that either holder made."""
    ring = SharedRing(stage)
    for turn in cpu_hold:
        with turn, RacedRing(ring, owner_cpu=owner_cpu) as sock:
            turn.run(sock.hold_packets(), sock.free_clone(uncloned=True))


@tcp
@owners
def test_linking_meets_the_end_of_an_earlier_segment(cpu_hold, stage, owner_cpu):
    """A notification may be chained to another while a second CPU drops a reference to that."""
    ring = SharedRing(stage)
    for turn in cpu_hold:
        with turn, RacedRing(ring, owner_cpu=owner_cpu) as sock:
            freeing = sock.free_clone(size=2000, flags=socket.MSG_MORE)
            sock.hold_packets()
            turn.run(sock.send(), freeing)


@udp
@owners
def test_notification_wakes_whoever_is_going_to_wait(cpu_hold, stage, owner_cpu):
    """A thread that finds too few CQEs is woken by a completion on another CPU."""
    ring = SharedRing(stage)
    for turn in cpu_hold:
        with turn, RacedRing(ring, owner_cpu=owner_cpu) as sock:
            turn.run(sock.deliver(), sock.wait())


@udp
def test_deferred_notification_wakes_its_thread(cpu_hold, stage):
    """With DEFER_TASKRUN, the completion that makes up the awaited number wakes the thread."""
    ring = SharedRing(stage, deferred=True)
    for turn in cpu_hold.within(swap=False):
        with turn, RacedRing(ring) as sock:
            turn.run(sock.deliver(), sock.wait())


@both
@pytest.mark.parametrize("other", ["send", "free_clone", "complete"])
def test_close_of_the_socket_meets(cpu_hold, stage, other):
    """A send that has a result has its notification, also if another CPU closes its socket."""
    ring = SharedRing(stage)
    for turn in cpu_hold:
        with turn, RacedRing(ring) as sock:
            turn.run(getattr(sock, other)(), sock.close())


@udp
def test_close_of_the_ring_meets_a_completion(cpu_hold, stage):
    """A ring that is closed as its last packet ends is freed once, with all its charges."""
    for turn in cpu_hold:
        with turn, RacedRing(ring := SharedRing(stage)) as sock:
            turn.run(sock.free_clone(), ring.close())


@udp
@pytest.mark.parametrize("first", ["send", "complete"])
@pytest.mark.parametrize("second", ["send", "free_clone"])
def test_ring_and_socket_share_a_users_locked_memory(cpu_hold, stage, first, second):
    """io_uring and MSG_ZEROCOPY charge one count under no common lock, and it returns to zero."""
    ring = SharedRing(stage)
    for turn in cpu_hold:
        with turn, RacedRing(ring, owner_cpu=1) as one, RacedSocket(stage, beside=one) as other:
            operations = getattr(one, first)(), getattr(other, second)()
            one.hold_packets()
            other.hold_packets()
            turn.run(*operations)
