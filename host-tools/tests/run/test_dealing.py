"""However the workers' requests interleave, each test is dealt once."""

import collections
import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from zcbed.engine.dispatch import Job
from zcbed.engine.plan import Plan
from zcbed.options import SuiteOptions
from zcbed.report.model import Result


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.integers(1, 200), st.integers(1, 5), st.randoms(use_true_random=False))
def test_each_test_is_dealt_once_and_mostly_after_its_neighbour(count, workers, rng):
    job, tests = Job(Plan(SuiteOptions()), None), [str(number) for number in range(count)]
    job.stretches = [collections.deque(tests), *(collections.deque() for _ in range(workers))]
    dealt = {worker: [] for worker in range(1, workers + 1)}
    asking = list(dealt)
    while asking:
        worker = rng.choice(asking)
        if (test := job.next_test(job.stretches[worker])) is None:
            asking.remove(worker)
        else:
            dealt[worker].append(int(test))
    assert sorted(test for own in dealt.values() for test in own) == list(range(count))
    jumps = sum(b != a + 1 for own in dealt.values() for a, b in itertools.pairwise(own))
    assert jumps <= workers * count.bit_length()


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.lists(st.integers(0, 3), min_size=1), st.integers(1, 4), st.randoms(use_true_random=False)
)
def test_groups_that_go_first_are_dealt_first(ranks, workers, rng):
    groups = [frozenset(str(n) for n, rank in enumerate(ranks) if rank <= top) for top in range(3)]
    job = Job(Plan(SuiteOptions(), first=tuple(groups)), None)
    job.line_up([Result(id=str(number), outcome="pass") for number in range(len(ranks))])
    asking = [collections.deque() for _ in range(workers)]
    job.stretches += asking
    left = dict(enumerate(ranks))
    while asking:
        own = asking[index := rng.randrange(len(asking))]
        if (test := job.next_test(own)) is None:
            del asking[index]
        else:
            rank = left.pop(int(test))
            # Each other worker may still have the last test of its stretch.
            assert sum(other < rank for other in left.values()) < workers
    assert not left
