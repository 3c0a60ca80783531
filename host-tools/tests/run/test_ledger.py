"""The ledger accepts every order and merging that the contract allows, and nothing else."""

import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zcbed.errors import KernelFailure
from zcbed.guest.sockets import ControlMessage, Message
from zcbed.zerocopy.ledger import EXTENDED_ERROR, Completion, Ledger, describe_ids, ids

IPV4, IPV6 = (socket.IPPROTO_IP, 11), (socket.IPPROTO_IPV6, 25)
ORIGIN_TIMESTAMPING, ORIGIN_ZEROCOPY = 4, 5
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def notification(first, last, code=0, *, errno=0, origin=ORIGIN_ZEROCOPY, channel=IPV4):
    error = EXTENDED_ERROR.pack(errno, origin, 0, code, first, last)
    return Message(b"", [ControlMessage(*channel, error)], socket.MSG_ERRQUEUE)


def ledger_after(sends, family=socket.AF_INET):
    ledger = Ledger(family)
    assert [ledger.issue() for _ in range(sends)] == list(range(sends))
    return ledger


@st.composite
def histories(draw):
    """Completions that cover the ids from 0 once each, merged and ordered in any way."""
    ends = sorted(draw(st.sets(st.integers(0, 60), min_size=1)))
    starts = [0, *(end + 1 for end in ends)]
    ranges = zip(starts, ends, strict=False)
    return draw(st.permutations([Completion(*pair, draw(st.booleans())) for pair in ranges]))


class Span:
    """A buffer, as far as the ledger knows one."""

    def __init__(self, start, size):
        self.bytes, self.poisoned = set(range(start, start + size)), False

    def overlaps(self, other):
        return bool(self.bytes & other.bytes)

    def check_untouched(self):
        assert not self.poisoned

    def poison(self):
        self.poisoned = True


@seeded
@given(histories(), st.sampled_from([(socket.AF_INET, IPV4), (socket.AF_INET6, IPV6)]))
def test_exactly_the_unreported_ids_are_owed(history, kind):
    family, channel = kind
    ledger = ledger_after(len(ids(history)), family)
    for index, completion in enumerate(history):
        assert set(ledger.pending) == set(ids(history[index:]))
        assert ledger.read(notification(*completion, channel=channel)) == completion
    assert not ledger.pending


@seeded
@given(histories(), st.data())
def test_range_that_touches_a_reported_id_is_doubled(history, data):
    sends = len(ids(history))
    ledger, reported = ledger_after(sends), history[: data.draw(st.integers(1, len(history)))]
    for completion in reported:
        ledger.read(notification(*completion))
    again = data.draw(st.sampled_from(ids(reported)))
    first, last = data.draw(st.integers(0, again)), data.draw(st.integers(again, sends - 1))
    with pytest.raises(KernelFailure, match="completed twice"):
        ledger.read(notification(first, last))


@seeded
@given(st.integers(0, 50), st.data())
def test_id_that_no_send_used_is_refused(sends, data):
    last = data.draw(st.sampled_from([sends, 2**32 - 1]) | st.integers(sends, 2**32 - 1))
    with pytest.raises(KernelFailure, match=f"only {sends} ids were used"):
        ledger_after(sends).read(notification(data.draw(st.integers(0, last)), last))


@seeded
@given(histories(), st.data())
def test_buffer_is_poisoned_only_when_no_pending_send_shares_it(history, data):
    ledger = Ledger(socket.AF_INET)
    spans = [Span(data.draw(st.integers(0, 200)), 10) for _ in ids(history)]
    for span in spans:
        ledger.issue([span])
    for index, completion in enumerate(history):
        ledger.read(notification(*completion))
        owed = [spans[id_] for id_ in ids(history[index + 1 :])]
        for span in (spans[id_] for id_ in ids([completion])):
            assert span.poisoned != any(span.overlaps(other) for other in owed)


@pytest.mark.parametrize(
    "message",
    [
        notification(0, 0, errno=1),
        notification(0, 0, origin=0),
        notification(0, 0, code=2),
        notification(0, 0, channel=IPV6),
        notification(1, 0),
        notification(0, 0)._replace(data=b"x"),
        notification(0, 0)._replace(flags=socket.MSG_ERRQUEUE | socket.MSG_CTRUNC),
        notification(0, 0)._replace(control=[]),
        notification(0, 0)._replace(control=notification(0, 0).control * 2),
        notification(0, 0)._replace(control=[ControlMessage(*IPV4, bytes(8))]),
    ],
)
def test_malformed_notification_completes_nothing(message):
    ledger = ledger_after(2)
    with pytest.raises(KernelFailure, match=r"malformed|no single extended error"):
        ledger.read(message)
    assert list(ledger.pending) == [0, 1]


def test_timestamp_is_kept_apart():
    ledger = ledger_after(1)
    assert ledger.read(notification(0, 0, errno=42, origin=ORIGIN_TIMESTAMPING)) is None
    assert (list(ledger.pending), len(ledger.other_errors)) == ([0], 1)


def test_ids_are_described_as_ranges():
    assert describe_ids([7, 0, 1, 2, 9, 10]) == "0-2, 7, 9-10"
    assert describe_ids(range(0, 100, 2)).endswith("12, 14, ...")


def test_ids_are_counted_on_past_the_wrap():
    ledger = Ledger(socket.AF_INET)
    ledger.first_id = ledger.next_id = 2**32 - 2
    for _ in range(4):
        ledger.issue()
    assert ledger.read(notification(2**32 - 1, 0)) == Completion(2**32 - 1, 2**32, copied=False)
    for first, last, breach in ((0, 0, "twice"), (1, 2, "ids were used"), (1, 0, "malformed")):
        with pytest.raises(KernelFailure, match=breach):
            ledger.read(notification(first, last))
    assert list(ledger.pending) == [2**32 - 2, 2**32 + 1]
