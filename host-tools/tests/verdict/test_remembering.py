"""What is remembered of a base, and that it never changes a verdict."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from fake_kernels import write
from scripted_runs import result, run_of

from zcbed.engine.plan import Plan
from zcbed.kernel.model import Kernel, KernelRequest
from zcbed.options import RaceOptions, SuiteOptions
from zcbed.report.comparison import compare_runs
from zcbed.report.reach import Reach
from zcbed.resources import cache_dir
from zcbed.verdict.base import Base
from zcbed.verdict.store import BaseStore, base_key
from zcbed.verdict.suite import Subject, Suite

KERNEL = Kernel(Path("image"), "6.12.3", (6, 12, 3), "x86_64", "fingerprint")
RACE = "guest-tests/race"
OUTCOMES = ("pass", "fail", "known:a", "skip")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@dataclass(frozen=True)
class TableSuite(Suite):
    """On the base, each test ends as the table says."""

    table: dict
    ran: list

    def run(self, subject, progress, watch=None):
        tests = [test for test in self.table if test in (self.plan.only or self.table)]
        self.ran.extend(tests)
        return run_from({test: self.table[test] for test in tests})


def run_from(table):
    results = [
        result(test, outcome, reach=Reach() if test == RACE else None)
        for test, outcome in table.items()
        if outcome
    ]
    return run_of(*results, selected=len(table))


def check(base, patched, raced="f"):
    """The comparison before any repeat, and the tests that the base had to run."""
    suite = TableSuite(Plan(SuiteOptions(races=RaceOptions((raced,)))), base, [])
    before = Base(suite, Subject(KernelRequest(), Path("base"), KERNEL), print)
    before.recall_or_test(BaseStore("key", "title", print), needs_map=False)
    after = run_from(patched)
    return compare_runs(before.results_beside(after, ()), after), suite.ran


def test_what_the_base_did_earlier_changes_nothing_but_through_a_repeat():
    cases = {
        f"guest-tests/{a} {b} {c}": (a, b, c) for a in OUTCOMES for b in OUTCOMES for c in OUTCOMES
    }
    earlier, now, patched = ({t: case[n] for t, case in cases.items()} for n in range(3))
    check(earlier, earlier)
    comparison, ran = check(now, patched)
    unremembered = compare_runs(run_from(now), run_from(patched))
    for change, right in zip(comparison.changes, unremembered.changes, strict=True):
        if earlier[change.id] == "pass" and patched[change.id] in ("pass", "fail"):
            assert change.id not in ran
            assert change.kind == ("stayed" if patched[change.id] == "pass" else "regressed")
        else:
            assert change == right


@pytest.mark.parametrize(("ending", "cause"), [("error", "an error in b"), (None, "did not run")])
def test_a_base_that_erred_or_stopped_is_not_remembered(ending, cause, capsys):
    sound = {"a": "pass", "b": "pass"}
    assert check({"a": "pass", "b": ending}, sound)[1] == ["a", "b"]
    assert cause in capsys.readouterr().out
    assert check(sound, sound)[1] == ["a", "b"]
    assert check(sound, sound)[1] == []


def test_only_the_races_depend_on_the_patch():
    sound = {"a": "pass", RACE: "pass"}
    assert [check(sound, sound, raced)[1] for raced in "ffgg"] == [["a", RACE], [], [RACE], []]


def test_a_damaged_or_misplaced_file_is_noticed():
    said, rng = [], random.Random(1)
    store, content = BaseStore("key", "title", said.append), rng.randbytes(300) * 3
    store.save("map", content)
    BaseStore("other", "title", print).save("map", content)
    file, other = (cache_dir("bases") / f"{key}-v1/map" for key in ("key", "other"))
    whole = file.read_bytes()
    damaged = [other.read_bytes(), whole + b"x", *(whole[:size] for size in range(len(whole)))]
    for bit in [*range(128), *rng.sample(range(8 * len(whole)), 200)]:
        damaged.append((int.from_bytes(whole, "little") ^ 1 << bit).to_bytes(len(whole), "little"))
    for bad in damaged:
        file.write_bytes(bad)
        said.clear()
        assert store.load("map", bytes) == (None if said else content)
        assert said or len(bad) == len(whole)  # zstd has a bit that means nothing.
    store.save("map", content)
    assert store.load("map", bytes) == content


def test_two_runs_may_store_at_once():
    said, contents = [], [bytes([number]) * 100_000 for number in range(20)]

    def save_and_load(content):
        store = BaseStore("key", "title", said.append)
        store.save("results", content)
        return store.load("results", bytes)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_load, contents)) <= set(contents)
    assert not said


def test_the_key_follows_what_a_result_depends_on(tmp_path):
    mine = write(tmp_path, {"helper.py": "A = 1"}) / "helper.py"
    plan = Plan(SuiteOptions()).loaded()

    def key(kernel=KERNEL, plan=plan, **options):
        return base_key(replace(plan, options=SuiteOptions(**options)), kernel, [str(mine)])

    keys = [key(), key(replace(KERNEL, fingerprint="x")), key(append=("a",)), key(strict=True)]
    keys += [key(plan=replace(plan, keyword="a")), key(topologies=("veth",))]
    assert key(out=tmp_path, races=RaceOptions(("f",))) == keys[0]
    mine.write_text("A = 2")
    assert len({*keys, key()}) == len(keys) + 1


def test_a_collection_names_the_users_conftest_and_helpers(tmp_path):
    test = "import helper\ndef test_mine(guest): pass\n"
    files = {"conftest.py": "", "helper.py": "", "test_mine.py": test}
    write(tmp_path, {**files, "notes.txt": ""})
    found = Suite(Plan(SuiteOptions(), tests=("test_mine.py",))).check_selection()
    assert found == [str(tmp_path / name) for name in files]
