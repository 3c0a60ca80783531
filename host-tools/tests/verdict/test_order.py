"""The map, and the order that is made from it."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_runs import result

from zcbed.kernel.changed_code import ChangedCode
from zcbed.machine.block_plugin import GRANULE
from zcbed.plugin.mapper import packed
from zcbed.report.journal import Executed
from zcbed.verdict.code_map import CodeMap
from zcbed.verdict.order import order_for

COUNT = 40
TEXT = range(0xFFFF_FFFF_8100_0000, 0xFFFF_FFFF_8100_0000 + COUNT * GRANULE)
granules = st.frozensets(st.integers(0, COUNT - 1), max_size=6)


def map_of(tests):
    def marks(indices):
        return packed(np.isin(np.arange(COUNT), list(indices)))

    executed = {
        test: Executed(guest="", own=marks(own), inherited=marks(inherited))
        for test, (own, inherited) in tests.items()
    }
    return CodeMap.unpack(CodeMap.of(TEXT, executed).pack())


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    st.lists(st.tuples(granules, granules), min_size=1, max_size=20),
    st.integers(0, len(TEXT) - 1),
    st.integers(1, 60),
)
def test_only_tests_that_cannot_reach_a_change_are_left_out(runs, start, size):
    tests = {f"guest-tests/{number // 3}[{number}]": run for number, run in enumerate(runs)}
    span = TEXT[start : start + size]
    changed = {(address - TEXT.start) // GRANULE for address in span}
    results = {test: result(test, "pass") for test in (*tests, "unmapped")}
    order = order_for(ChangedCode({"f": [span]}), map_of(tests), results)

    reaching = {test for test, (own, inherited) in tests.items() if (own | inherited) & changed}
    assert order.reached == bool(reaching)
    if reaching:
        assert (order.needed, order.left_out) == ({*reaching, "unmapped"}, tests.keys() - reaching)
        ran_by_any = {granule for own, _ in runs for granule in own}
        assert {g for test in order.first[0] for g in tests[test][0]} >= changed & ran_by_any


def test_a_rare_branch_goes_before_a_thousand_cells_of_the_common_one():
    tests = {f"guest-tests/common[{number}]": ({0}, ()) for number in range(1000)}
    tests["guest-tests/rare"] = ({0, 1}, ())
    results = {test: result(test, "pass") for test in tests}
    order = order_for(ChangedCode({"f": [TEXT]}), map_of(tests), results)
    assert ("guest-tests/rare" in order.first[0], len(order.first[0])) == (True, 2)


def test_a_doubt_leaves_nothing_out_and_keeps_the_order():
    tests = {"guest-tests/near": ({0}, ()), "guest-tests/far": ({9}, ())}
    results = {test: result(test, "pass") for test in tests}
    order = order_for(ChangedCode({"f": [TEXT[:8]]}, ["it changes a.h"]), map_of(tests), results)
    assert (order.first[0], order.left_out, order.reached) == ({"guest-tests/near"}, set(), True)


def test_a_users_tests_stay_together_and_in_their_order():
    tests = {"mine.py::first": ({9}, ()), "mine.py::second": ({0}, ())}
    results = {test: result(test, "pass") for test in tests}
    order = order_for(ChangedCode({"f": [TEXT[:8]]}), map_of(tests), results)
    assert (any(order.first), order.needed) == (False, set(tests))
