"""The choice of points, against a small machine whose every interleaving can be tried."""

from hypothesis import given
from hypothesis import strategies as st

from zcbed.machine.hold_plugin import WRITTEN, Interleaving, Trace
from zcbed.race.search import Tally, search

CELLS = (16, 24, 32, 40)
# Each step loads a cell, stores what its thread has seen so far, or skips the next if a cell is 0.
programs = st.lists(
    st.tuples(st.sampled_from(["load", "store", "branch"]), st.sampled_from(CELLS)),
    min_size=1,
    max_size=8,
)


def thread(name, program, memory, trace, seen):
    skipping = False
    for address, (action, cell) in enumerate(program, 1):
        if skipping:
            skipping = False
            continue
        if action == "store":
            memory[cell] = (name, address, *seen)
        else:
            seen.append(memory.get(cell))
            skipping = action == "branch" and cell not in memory
        trace.instructions.append(address)
        trace.cells.append(cell | WRITTEN if action == "store" else cell)
        yield


def play(first, second, held_after):
    """Return the interleaving, and all that could be observed of it."""
    memory, seen, traces = {}, ([], []), (Trace([], [], b""), Trace([], [], b""))
    held = thread("first", first, memory, traces[0], seen[0])
    for _ in zip(range(held_after or len(first)), held, strict=False):
        pass
    list(thread("second", second, memory, traces[1], seen[1]))
    list(held)
    return Interleaving(*traces, held_after, [], False), repr((sorted(memory.items()), seen))


def drive(points, answer):
    try:
        point = next(points)
        while True:
            point = points.send(answer(point))
    except StopIteration:
        pass


@given(programs, programs)
def test_the_points_show_all_that_a_hold_at_any_access_shows(first, second):
    survey, _ = play(first, second, 0)
    shown = set()

    def answer(point):
        run, outcome = play(first, second, survey.first.position(point) + 1)
        shown.add(outcome)
        return run

    drive(search(survey, Tally(), focused=False), answer)
    every = range(1, len(survey.first.cells) + 1)
    assert shown == {play(first, second, count)[1] for count in every}


def test_operations_that_share_nothing_need_one_point():
    first, second = [("store", 24)] * 5, [("store", 16)]
    tally = Tally()
    points = search(play(first, second, 0)[0], tally, focused=False)
    drive(points, lambda point: play(first, second, point.instruction)[0])
    assert (len(tally.held), tally.accesses) == (1, 5)


def test_a_point_that_never_comes_again_is_listed_and_passed():
    first, second = [("load", 24), ("store", 16)], [("load", 16)]
    tally = Tally()
    points = search(play(first, second, 0)[0], tally, focused=False)
    drive(points, lambda point: play(first, second, 2 if point.instruction == 2 else 0)[0])
    assert (tally.missed, tally.held) == ([(1, 1)], [(2, 1)])
