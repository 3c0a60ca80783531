"""A wait is short only where a failure is on record."""

from zcbed.guest.patience import Patience

LOST = "no notification for ids {}"


def after_a_miss(*, failed):
    patience = Patience()
    patience.expired(LOST.format("0"))
    patience.end_test(failed=failed)
    return patience


def test_only_the_symptom_that_failed_a_test_is_hurried():
    patience = after_a_miss(failed=True)
    assert patience.allowance(LOST.format("3-7, 9")) < 1
    assert patience.allowance("a closed socket is never freed") == patience.seconds == 10


def test_a_known_fault_hurries_no_later_test():
    assert after_a_miss(failed=False).allowance(LOST.format("0")) == 10


def test_the_full_time_comes_back():
    patience = after_a_miss(failed=True)
    for _ in range(100):
        patience.end_test(failed=False)
    assert patience.allowance(LOST.format("0")) == 10


def test_only_the_audit_is_hurried_by_a_miss_of_its_own_test():
    patience = Patience()
    patience.expired(LOST.format("0"))
    assert patience.allowance("other") == 10
    patience.auditing = True
    assert patience.allowance("other") == 1


def test_a_guest_that_stands_still_keeps_its_turns():
    looks = iter([False] * 9 + [True])
    assert Patience(1e-9).reached(lambda: next(looks))
