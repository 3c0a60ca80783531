import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_runs import BOOT_PANIC, result, run_of, stored

from zcbed.cli.main import main
from zcbed.report.comparison import compare_runs
from zcbed.report.comparison_text import describe_comparison

OUTCOMES = [None, "pass", "fail", "known:A", "known:B", "fail:A", "skip", "error"]


def with_outcomes(*outcomes):
    tests = [result(f"t.py::test[{n}]", outcome) for n, outcome in enumerate(outcomes) if outcome]
    return run_of(*tests, result("t.py::test_other", "pass"))


@pytest.mark.parametrize(
    ("before", "after", "kind", "status"),
    [
        ("pass", "pass", "stayed", 0),
        ("pass", "fail", "regressed", 1),
        ("pass", "known:A", "regressed", 1),
        ("known:A", "fail", "regressed", 1),
        ("fail:A", "fail", "regressed", 1),
        ("fail", "pass", "fixed", 0),
        ("known:A", "pass", "fixed", 0),
        ("fail", "fail", "stayed", 0),
        ("known:A", "known:A", "stayed", 0),
        ("known:A", "fail:A", "stayed", 0),
        ("known:A", "known:B", "changed", 0),
        ("fail", "known:A", "changed", 0),
        ("skip", "skip", "stayed", 0),
        ("skip", "pass", "added", 0),
        (None, "pass", "added", 0),
        ("pass", "skip", "undecided", 2),
        ("fail", "skip", "undecided", 2),
        ("pass", "error", "undecided", 2),
        ("error", "error", "undecided", 2),
        ("pass", None, "undecided", 2),
        ("skip", "fail", "undecided", 2),
        (None, "fail", "undecided", 2),
    ],
)
def test_each_transition(before, after, kind, status):
    comparison = compare_runs(with_outcomes(before), with_outcomes(after))
    assert {c.id: c.kind for c in comparison.changes}["t.py::test[0]"] == kind
    assert comparison.exit_status() == status


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(*[st.sampled_from(OUTCOMES)] * 2), max_size=6))
def test_a_lost_pass_is_never_fine(pairs):
    before, after = (with_outcomes(*(pair[side] for pair in pairs)) for side in (0, 1))
    comparison = compare_runs(before, after)
    assert len(comparison.changes) == 1 + sum(any(pair) for pair in pairs)
    if any(old == "pass" and new != "pass" for old, new in pairs):
        assert comparison.exit_status()
        assert "outcome:  pass -> " in "\n".join(describe_comparison(comparison))
    assert not compare_runs(after, after).of_kind("regressed")


def test_a_failure_that_becomes_a_splat_regressed():
    crash = run_of(result("t", "fail", splat="BUG: KASAN"))
    assert compare_runs(run_of(result("t", "fail")), crash).exit_status() == 1


@pytest.mark.parametrize(
    "run",
    [
        run_of(result("t", "fail", message=BOOT_PANIC)),
        run_of(result("t", "fail"), selected=2),
        run_of(result("t", "skip")),
    ],
    ids=["no boot", "stopped early", "all skipped"],
)
def test_two_equally_useless_runs_give_no_verdict(run):
    assert compare_runs(run, run).exit_status() == 2


@pytest.mark.parametrize(
    ("base_again", "patched_again", "kinds"),
    [
        (["pass", "pass"], ["fail", "pass"], ["regressed", "unconfirmed"]),
        (["fail", "pass"], ["fail", "pass"], ["unconfirmed", "unconfirmed"]),
        (["pass", "pass"], ["fail", None], ["regressed", "regressed"]),
        (["pass", "pass"], ["error", "error"], ["undecided", "undecided"]),
    ],
)
def test_repeat_keeps_the_first_result(base_again, patched_again, kinds):
    first = compare_runs(with_outcomes("pass", "pass"), with_outcomes("fail", "fail"))
    again = compare_runs(with_outcomes(*base_again), with_outcomes(*patched_again))
    changes = first.confirmed_by(again).changes[:2]
    assert [(c.kind, c.after.outcome) for c in changes] == [(kind, "fail") for kind in kinds]


def test_compare_names_the_known_fault_both_ways(tmp_path, capsys):
    sound = stored(tmp_path / "a", with_outcomes("pass"))
    faulty = stored(tmp_path / "b", with_outcomes("known:IP_RECVERR purge"))
    assert main(["compare", sound, faulty]) == 1
    assert "pass -> known (IP_RECVERR purge)" in capsys.readouterr().out
    assert main(["compare", faulty, sound]) == 0
    assert "known (IP_RECVERR purge) -> pass" in capsys.readouterr().out


def test_text_is_fit_for_a_mail():
    failure = result("t.py::test[x]", "fail", message="\x1b[31m" + "word " * 50, promise="A " * 60)
    after = run_of(failure, notes=["during boot the kernel reported: WARNING"])
    lines = describe_comparison(compare_runs(run_of(result(failure.id, "pass")), after))
    assert max(map(len, lines)) <= 75
    assert all(line.isascii() and line.isprintable() for line in lines)
    assert "Note:     only after: during boot the kernel reported: WARNING" in lines


def test_compare_refuses_what_is_no_run(tmp_path, capsys):
    run = stored(tmp_path / "a", with_outcomes("pass"))
    assert main(["compare", run, str(tmp_path)]) == 2
    assert "cannot read" in capsys.readouterr().err
