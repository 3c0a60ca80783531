"""SCM_ZC_NOTIFICATION: sendmsg returns each completion once, and the error queue keeps the rest."""

import errno
import functools
import random
import select
import socket
import struct

import pytest

from zcbed.testing import PLAIN, Completion, ControlMessage, Lane, Tap, abi, ids, on
from zcbed.testing.proposals import TYPES, Mailbox

pytestmark = pytest.mark.series("zc-notification")

TIMESTAMPS = abi.SOF_TIMESTAMPING_SOFTWARE | abi.SOF_TIMESTAMPING_OPT_ID
TIMESTAMPS |= abi.SOF_TIMESTAMPING_OPT_TSONLY
STAMP_THIS = ControlMessage(
    socket.SOL_SOCKET, abi.SO_TIMESTAMPING, struct.pack("I", abi.SOF_TIMESTAMPING_TX_SCHED)
)
CALLERS = pytest.mark.parametrize("compat", [False, True], ids=["64bit", "32bit"])


@pytest.fixture(params=TYPES)
def variant(request):
    """The array inside the control message, and the array that it points to, in turn."""
    return request.param


@pytest.fixture
def new_mailbox(trial, flow, variant):
    return functools.partial(Mailbox, trial, flow, variant)


@pytest.fixture
def mailbox(new_mailbox):
    return new_mailbox()


@on("virtio")
@CALLERS
def test_completed_ids_come_back_and_trailing_ones_wait(flow, new_mailbox, compat):
    """sendmsg returns what has completed and nothing held, which the error queue gets later."""
    mailbox = new_mailbox(compat=compat)
    flow.send_each([1000] * 3)
    flow.settle()
    with flow.path.held():
        assert ids(mailbox.send(1000)) == [0, 1, 2]
        assert not flow.socket.poll() & select.POLLERR
        assert mailbox.send(1000) == []
    assert ids(flow.completions()) == [3, 4]
    assert flow.received() == b"".join(flow.sent)


@on("loopback", protocol="udp")
def test_only_the_copy_back_sees_its_own_send(flow, mailbox, variant):
    """The inline array is filled after the send, and the addressed one before it."""
    flow.send(1000)
    flow.settle()
    assert ids(mailbox.send(1000)) == ([0, 1] if variant == "inline" else [0])


@on(
    *("virtio", "virtio-no-sg", "virtio-no-csum", "virtio-no-offload"),
    *("ipsec-transport", "ipsec-tunnel", "veth", "loopback"),
)
def test_flag_follows_the_path(flow, mailbox):
    """An element's flag says zerocopy or copied as the path demands."""
    expected = flow.expected()
    flow.send(1000)
    flow.settle()
    assert mailbox.send(1000, PLAIN) == [Completion(0, 0, expected.copied)], expected.reason
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="udp")
def test_each_element_has_its_own_flag(flow, mailbox):
    """A copied range among zerocopy ones is the only one that says so."""
    # The timestamp keeps the last two ids from merging.
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, TIMESTAMPS)
    with flow.path.held():
        flow.send(1000)
        flow.use_lane(Lane.BYPASS)
        with Tap(flow.guest, flow.path.device):
            flow.send(1000)
            flow.path.barrier()
        flow.send(1000, control=[STAMP_THIS])
        flow.path.barrier()
    flow.settle()
    flags = {first: copied for first, _, copied in mailbox.send(1000, PLAIN)}
    assert flags == {0: False, 1: True, 2: False}


@on("virtio", "loopback")
def test_mixed_channels_give_each_id_once(trial, flow, cell):
    """Whatever mix of both variants and the error queue reads them, each id arrives once."""
    chance = random.Random(str(cell))
    mailboxes = [Mailbox(trial, flow, variant, size) for variant in TYPES for size in (1, 4)]
    seen = []
    for _ in range(3):
        with flow.path.held():
            for _ in range(8):
                flow.use_lane(chance.choice([Lane.FIRST, Lane.BYPASS]))
                flow.send(chance.randint(100, 1000))
                if chance.random() < 0.7:
                    seen += chance.choice(mailboxes).send(chance.randint(100, 1000))
                else:
                    seen += filter(None, [flow.read_one()])
        flow.settle()
        seen += chance.choice(mailboxes).send(1000)
    assert sorted(ids(seen + flow.completions())) == list(range(flow.ledger.next_id))


@on("virtio", protocol="udp")
@pytest.mark.parametrize("capacity", [1, 3])
def test_short_array_takes_the_oldest(flow, new_mailbox, capacity):
    """What does not fit into the array stays in the error queue, in order."""
    flow.queue_unmerged(6)
    order = [1, 0, 3, 2, 5, 4]
    assert ids(new_mailbox(capacity).send(1000, PLAIN)) == order[:capacity]
    assert ids(flow.completions()) == order[capacity:]


@on("virtio")
def test_unread_elements_are_not_overwritten(flow, new_mailbox):
    """The kernel appends to the array, and a full one takes nothing."""
    mailbox = new_mailbox(2)
    for _ in range(3):
        flow.send(1000)
        flow.settle()
        mailbox.offer(1000, PLAIN)
    assert [completion.last for completion in mailbox.take()] == [0, 1]
    assert ids(flow.completions()) == [2]


@on("virtio")
@CALLERS
def test_sendmmsg_may_share_one_array(flow, new_mailbox, compat):
    """No message of a sendmmsg overwrites what an earlier one returned."""
    flow.send_each([1000] * 2)
    flow.settle()
    with flow.path.held():
        assert ids(new_mailbox(compat=compat).send_batch([1000] * 4)) == [0, 1]
    assert ids(flow.completions()) == [2, 3, 4, 5]
    assert flow.received() == b"".join(flow.sent)


@on("loopback", protocol="udp")
@CALLERS
def test_every_message_of_a_sendmmsg_collects(new_mailbox, variant, compat):
    """Each message of a sendmmsg returns what has completed by then."""
    returned = new_mailbox(compat=compat).send_batch([1000] * 4)
    assert returned == [Completion(n, n, copied=True) for n in range(3 + (variant == "inline"))]


@on("virtio")
@CALLERS
def test_other_control_messages_work_and_stay(flow, new_mailbox, compat):
    """Control messages before and after it, of any length, take effect and are not written to."""
    # Nobody serves this level. Its odd size shifts the array differently for the two callers.
    ignored = ControlMessage(socket.IPPROTO_SCTP, TYPES["inline"], b"odd")
    flow.send(1000)
    flow.settle()
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, TIMESTAMPS)
    for before, after in (([STAMP_THIS, ignored], []), ([ignored], [STAMP_THIS])):
        mailbox = new_mailbox(before=before, after=after, compat=compat)
        assert len(mailbox.send(1000, PLAIN)) == 1
        flow.send(1000)
        flow.settle()
    assert ids(flow.completions()) == [2]
    assert len(flow.ledger.other_errors) == 2


@on("virtio")
def test_timestamps_stay_in_the_error_queue(flow, mailbox):
    """Completions are taken from between timestamps, which keep their keys and their order."""
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, TIMESTAMPS)
    for _ in range(3):
        flow.send(1000, control=[STAMP_THIS])
        flow.settle()
    assert ids(mailbox.send(1000, PLAIN)) == [0, 1, 2]
    assert flow.socket.poll() & select.POLLERR
    assert flow.read_completions() == []
    keys = [999, 1999, 2999] if flow.protocol == "tcp" else [0, 1, 2]
    assert [entry.data for entry in flow.ledger.other_errors] == keys


@on("virtio", family="ipv4")
def test_search_among_other_entries_is_bounded(flow, mailbox):
    """A completion behind more than 32 other entries is left to the error queue."""
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, TIMESTAMPS)
    for stamps, returned in ((32, [0]), (1, [])):
        for _ in range(stamps):
            flow.send(100, PLAIN, control=[STAMP_THIS])
        flow.settle()
        flow.send(1000)
        flow.settle()
        assert ids(mailbox.send(1000, PLAIN)) == returned
    assert ids(flow.completions()) == [1]


@on("virtio", protocol="udp")
def test_network_error_stays_in_the_error_queue(flow, mailbox):
    """An error between two completions is neither returned as one nor lost."""
    flow.socket.set_option(*flow.ledger.channel, True)
    flow.send(1000)
    flow.settle()
    assert flow.try_send(65528, PLAIN) == "EMSGSIZE"
    flow.send(1000)
    flow.settle()
    assert mailbox.send(1000, PLAIN) == [Completion(n, n, copied=False) for n in (0, 1)]
    assert flow.read_completions() == []
    assert [entry.errno for entry in flow.ledger.other_errors] == [errno.EMSGSIZE]
