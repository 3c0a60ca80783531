"""The ledgers of io_uring, RDS and AF_XDP accept every legal history, and no illegal step."""

import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zcbed.errors import KernelFailure
from zcbed.guest.checks import Checks
from zcbed.guest.sockets import ControlMessage
from zcbed.interfaces.rds import MAX_COOKIES, SOL_RDS, ZCOPY_COMPLETION, CookieLedger
from zcbed.interfaces.uring_ledger import F_MORE, F_NOTIF, USAGE_COPIED, UringLedger
from zcbed.interfaces.uring_queues import Cqe
from zcbed.interfaces.xdp_ledger import CHUNK_SIZE, XdpDescriptor, XdpLedger
from zcbed.zerocopy.memory import Buffer, Mapping

SIZE = 100
SENT, FAILED, REFUSED, NOTIFIED = (SIZE, F_MORE), (-22, F_MORE), (-22, 0), (0, F_NOTIF)


def unmapped_buffer():
    return Buffer(Mapping(None, 0, bytearray(SIZE), mapped=False), 0, SIZE, None)


def issue(ledger):
    return ledger.issue("send", [unmapped_buffer()])


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(
    st.lists(st.sampled_from([[SENT, NOTIFIED], [FAILED, NOTIFIED], [REFUSED]]), max_size=8),
    st.randoms(),
)
def test_a_request_is_finished_by_its_last_cqe_in_any_interleaving(histories, random):
    ledger = UringLedger()
    owed = {issue(ledger): list(history) for history in histories}
    while unfinished := [request for request, cqes in owed.items() if cqes]:
        assert ledger.unfinished() == unfinished
        request = random.choice(unfinished)
        assert ledger.read(Cqe(request.user_data, *owed[request].pop(0))) is request
    assert ledger.unfinished() == []


@pytest.mark.parametrize(
    ("history", "complaint"),
    [
        ([NOTIFIED], "before its result"),
        ([REFUSED, NOTIFIED], "although its result lacks F_MORE"),
        ([SENT, NOTIFIED, NOTIFIED], "twice"),
        ([SENT, SENT], "a second result"),
        ([(SIZE, 0)], "succeeded without F_MORE"),
        ([(SIZE + 1, F_MORE)], "more than it was given"),
        ([SENT, (0, F_NOTIF | F_MORE)], "with flags 0xa"),
        ([SENT, (USAGE_COPIED, F_NOTIF)], "with res"),
    ],
)
def test_an_illegal_cqe_is_refused(history, complaint):
    ledger = UringLedger()
    user_data = issue(ledger).user_data
    *legal, illegal = (Cqe(user_data, *cqe) for cqe in history)
    for cqe in legal:
        ledger.read(cqe)
    with pytest.raises(KernelFailure, match=complaint):
        ledger.read(illegal)
    assert ledger.requests[user_data].written_off


def test_only_the_notification_has_the_tag():
    ledger = UringLedger()
    request = ledger.issue("send", [unmapped_buffer()], tag=99)
    for wrong, right in ((Cqe(99, *SENT), Cqe(1, *SENT)), (Cqe(1, *NOTIFIED), Cqe(99, *NOTIFIED))):
        with pytest.raises(KernelFailure, match="the wrong user_data"):
            ledger.read(wrong)
        assert ledger.read(right) is request
    assert request.finished


def completion(count, *cookies):
    data = struct.pack(f"I{MAX_COOKIES}I", count, *cookies, *[0] * (MAX_COOKIES - len(cookies)))
    return [ControlMessage(SOL_RDS, ZCOPY_COMPLETION, data)]


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (completion(1, 5), "not owed"),
        (completion(2, 6, 6), "not owed"),
        (completion(0), "malformed"),
        (completion(1, 6, 7), "malformed"),
        (completion(MAX_COOKIES + 1, 6), "malformed"),
    ],
)
def test_an_illegal_rds_completion_is_refused(message, complaint):
    ledger = CookieLedger(check := Checks())
    ledger.pending = {5: [], 6: [], 7: []}
    assert ledger.read(completion(1, 5)) == [5]
    ledger.read(message)
    [breach] = check.failures
    assert complaint in str(breach)


def test_a_stray_cookie_loses_none_of_its_batch():
    ledger = CookieLedger(check := Checks())
    ledger.pending = {5: [], 6: []}
    ledger.read(completion(4, 5, 8, 9, 6))
    assert (ledger.owed(), len(check.failures)) == ([], 2)


def post(ledger, *addresses, refused=False):
    ledger.issue(
        [XdpDescriptor(at, SIZE, 0, unmapped_buffer()) for at in addresses], refused=refused
    )


@pytest.mark.parametrize(
    ("address", "complaint", "owed"),
    [
        (0, "twice", [CHUNK_SIZE + 1]),
        (2 * CHUNK_SIZE, "never posted", [CHUNK_SIZE + 1]),
        (CHUNK_SIZE, "0x801 is completed as 0x800", []),
    ],
)
def test_an_illegal_xdp_completion_is_refused(address, complaint, owed):
    post(ledger := XdpLedger(returns_refused=False), 0, CHUNK_SIZE + 1)
    ledger.read(0)
    with pytest.raises(KernelFailure, match=complaint):
        ledger.read(address)
    assert ledger.owed() == owed


def test_a_kernel_that_returns_one_refused_descriptor_owes_them_all():
    post(ledger := XdpLedger(returns_refused=False), 0, CHUNK_SIZE, refused=True)
    ledger.check_refused()
    ledger.read(CHUNK_SIZE)
    with pytest.raises(KernelFailure, match="1 refused descriptors"):
        ledger.check_refused()
    ledger.read(0)
    ledger.check_refused()


def test_a_breach_that_never_ends_stops_its_reader():
    check = Checks()
    with pytest.raises(KernelFailure, match="the same cookie"):
        for _ in range(10_000):
            check.breach("the same cookie")
