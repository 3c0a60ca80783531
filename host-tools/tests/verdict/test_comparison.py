import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_runs import BOOT_PANIC, result, run_of, stored

from zcbed.cli.main import main
from zcbed.report.comparison import compare_runs
from zcbed.report.comparison_text import describe_comparison
from zcbed.report.finding import Finding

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
        ("known:A", "known:B", "regressed", 1),
        ("fail", "known:A", "regressed", 1),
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
    assert comparison.verdict().exit_status == status


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(*[st.sampled_from(OUTCOMES)] * 2), max_size=6))
def test_a_lost_pass_is_never_fine(pairs):
    before, after = (with_outcomes(*(pair[side] for pair in pairs)) for side in (0, 1))
    comparison = compare_runs(before, after)
    assert len(comparison.changes) == 1 + sum(any(pair) for pair in pairs)
    if any(old == "pass" and new != "pass" for old, new in pairs):
        assert comparison.verdict().exit_status
        assert "outcome:  pass -> " in "\n".join(describe_comparison(comparison))
    assert not compare_runs(after, after).of_kind("regressed")


def failing(*messages, **excuses):
    """A run of one test with these findings. Those named in `excuses` are known faults."""
    test = result("t.py::test", "pass")
    test.enter(Finding(kind="ledger", message=m, known_fault=excuses.get(m)) for m in messages)
    return run_of(test)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(*[st.lists(st.sampled_from("abcd"), unique=True)] * 2, st.sets(st.sampled_from("abcd")))
def test_exactly_a_finding_that_the_base_lacks_is_a_regression(before, after, excused):
    excuses = {message: f"fault-{message}" for message in excused}
    comparison = compare_runs(failing(*before, **excuses), failing(*after, **excuses))
    assert comparison.verdict().exit_status == bool(set(after) - set(before))
    assert {f.message for f in comparison.changes[0].new_findings()} == set(after) - set(before)


def test_compare_tells_reasons_apart_and_shows_them_all(tmp_path, capsys):
    lost, again, other = (
        stored(tmp_path / str(number), failing(*messages))
        for number, messages in enumerate(
            [["id 0 lost (waited 10.0 s)"], ["id 0 lost (waited 0.3 s)"], ["id 0 lost", "a leak"]]
        )
    )
    assert (main(["compare", lost, again]), main(["compare", lost, other])) == (0, 1)
    assert "before:   id 0 lost\n    happened: a leak" in capsys.readouterr().out


def test_an_old_result_that_turns_from_a_warning_into_a_panic_regressed():
    warning = "WARNING: CPU: 0 PID: 1 at net/a.c:1 f+0x1/0x2\nCall Trace:\n g+0x1/0x2\n"
    before = run_of(result("t", "fail", message="the kernel reported a bug", splat=warning))
    panic = f"{warning}Kernel panic - not syncing: sysrq"
    after = run_of(result("t", "fail", message="the guest died", splat=panic))
    (change,) = compare_runs(before, after).changes
    assert [finding.kind for finding in change.new_findings()] == ["crash"]


@pytest.mark.parametrize(
    ("base_again", "patched_again", "kind"),
    [
        ("7 bytes lost", "9 bytes lost", "regressed"),
        ("8 bytes lost", "6 bytes lost", "unconfirmed"),
        ("8 bytes lost", "a leak", "regressed"),
    ],
)
def test_numbers_that_vary_on_the_base_confirm_nothing(base_again, patched_again, kind):
    first = compare_runs(failing("7 bytes lost"), failing("9 bytes lost"))
    again = compare_runs(failing(base_again), failing(patched_again))
    assert first.confirmed_by(again).changes[0].kind == kind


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
    assert compare_runs(run, run).verdict().exit_status == 2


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
