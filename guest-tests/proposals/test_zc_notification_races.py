"""SCM_ZC_NOTIFICATION on two CPUs: whoever takes a completion, it is reported exactly once."""

import socket

import pytest

from zcbed.testing import MSG_ZEROCOPY, PLAIN, Out, ids, on
from zcbed.testing.proposals import Mailbox
from zcbed.testing.races import Operation, Step

pytestmark = [on("loopback", protocol="udp", family="ipv4"), pytest.mark.series("zc-notification")]

FUNCTIONS = ("cmsg_results", "zc_notification_usr")
VARIANTS = pytest.mark.parametrize(
    "variant", ["inline", pytest.param("address", marks=pytest.mark.slow)]
)


def complete_one(flow):
    """Leave a completion unread, and return its id."""
    flow.send(100)
    flow.settle()
    return flow.ledger.owed()[-1]


@VARIANTS
def test_two_sends_collect_at_once(cpu_hold, trial, flow, variant):
    """Of two threads that offer an array each, exactly one gets the completion."""
    mailboxes, payload = [Mailbox(trial, flow, variant) for _ in "ab"], flow.buffer(100)
    for turn in cpu_hold.within(*FUNCTIONS):
        with turn:
            owed = complete_one(flow)
            sends = [Step("sendmsg", *each.arguments(payload, PLAIN)) for each in mailboxes]
            turn.run(*(Operation("collect", send) for send in sends))
            assert [send.status() for send in sends] == [100, 100]
            assert ids(mailboxes[0].take() + mailboxes[1].take()) == [owed]


@VARIANTS
def test_collecting_meets_a_completion(cpu_hold, trial, flow, variant):
    """An id that extends the queued range while that is being taken is not lost with it."""
    mailbox, payload = Mailbox(trial, flow, variant), flow.buffer(100)
    for turn in cpu_hold.within(*FUNCTIONS):
        with turn:
            owed = complete_one(flow)
            collect = Step("sendmsg", *mailbox.arguments(payload, PLAIN))
            send = Step("sendto", flow.socket.fd, payload.address, 100, MSG_ZEROCOPY, None, 0)
            turn.run(Operation("collect", collect), Operation("complete", send))
            assert (collect.status(), send.status()) == (100, 100)
            flow.ledger.issue()
            assert ids(mailbox.take() + flow.completions()) == [owed, owed + 1]


@pytest.mark.slow
@VARIANTS
def test_collecting_meets_a_read_of_the_error_queue(cpu_hold, trial, flow, variant):
    """A completion goes to the array or to recvmsg(), and never to both."""
    mailbox, payload = Mailbox(trial, flow, variant), flow.buffer(100)
    for turn in cpu_hold.within(*FUNCTIONS):
        with turn:
            owed = complete_one(flow)
            collect = Step("sendmsg", *mailbox.arguments(payload, PLAIN))
            read = Step("recvfrom", flow.socket.fd, Out(1), 1, socket.MSG_ERRQUEUE, None, None)
            turn.run(Operation("collect", collect), Operation("read", read))
            outcome = collect.status(), read.outcome(), ids(mailbox.take())
            if read.outcome() == "ok":
                flow.ledger.complete_range(owed, owed, True)
            assert outcome in ((100, "ok", []), (100, "EAGAIN", [owed]))
