"""On a tiny tree, with the real git, make and gcc."""

import os
import re

import pytest
from fake_kernels import commit, diff, git, snapshot, write
from scripted_runs import SymbolSuite

from zcbed.cli import check
from zcbed.cli.main import main
from zcbed.report.runset import load_run


@pytest.fixture
def zcbed(monkeypatch, capfd):
    monkeypatch.setattr(check, "Suite", SymbolSuite)

    def call(*words):
        status = main(list(map(str, words)))
        return status, *capfd.readouterr()

    return call


def patch_adding(tmp_path, symbol):
    return write(tmp_path, {"p.diff": diff(new=f"int {symbol};")}) / "p.diff"


def history(tree, *contents):
    return [
        commit(tree, f"Change {n}", {"net/other.c": f"int change{n}; {content}\n"})
        for n, content in enumerate(contents, start=1)
    ]


@pytest.mark.parametrize(
    ("symbol", "status", "verdict"),
    [
        ("harmless", 0, "no regression\n"),
        ("breaks_test_b", 1, "REGRESSION in 1 of 2 tests"),
        ("once", 0, "no regression confirmed, but 1 of the tests failed once"),
        ("after_a", 1, "REGRESSION in 1 of 2 tests"),
        ("panics", 1, "REGRESSION in 2 of 2 tests"),
    ],
)
def test_check(zcbed, tree, tmp_path, symbol, status, verdict):
    out, patch = tmp_path / "out", patch_adding(tmp_path, symbol)
    found, text, _ = zcbed("check", "--kernel", tree, "--patch", patch, "--out", out)
    assert (found, text) == (status, (out / "verdict.txt").read_text())
    assert f"Verdict:  {verdict}" in text
    assert load_run(out / "patched").verdict().exit_status == (symbol != "harmless")


def test_quick_stops_at_a_regression_and_a_second_check_remembers_the_base(zcbed, tree, tmp_path):
    words = ("check", "--kernel", tree, "--patch", patch_adding(tmp_path, "breaks_test_a"))
    status, text, said = zcbed(*words)
    assert (status, "remembered" in text) == (1, False)
    assert "a regression is confirmed, and the tests go on:\n\n  test_a\n" in said
    status, text, _ = zcbed(*words, "--quick", "--out", "out")
    assert (status, "remembered" in text) == (1, True)
    assert "Quick: any test may reach the patch" in text
    assert [test.id for test in load_run(tmp_path / "out/patched").tests] == ["test_a"]
    assert load_run(tmp_path / "out/base-first-repeat").counts() == {"pass": 1}
    assert re.search(r"bases/.* results of 6.12.3-test for all tests", zcbed("cache")[1])
    assert "removed bases/" in zcbed("cache", "prune", "--all")[1]


def test_check_reads_a_patch_from_a_pipe(zcbed, tree):
    source, sink = os.pipe()
    os.write(sink, diff(new="int breaks_test_a;").encode())
    os.close(sink)
    assert zcbed("check", "--kernel", tree, "--patch", f"/dev/fd/{source}")[0] == 1
    os.close(source)


def test_each_blames_the_patch_that_breaks_even_if_a_later_one_mends(zcbed, tree, tmp_path):
    history(tree, "", "int breaks_test_a;", "syntax error", "")
    write(tmp_path, {"mbox": git(tree, "format-patch", "-4", "--stdout")})
    series = ("--kernel", f"{tree}@HEAD~4", "--patch", tmp_path / "mbox")
    status, text, _ = zcbed("check", *series, "--each")
    verdicts = [line[10:] for line in text.splitlines() if line.startswith("Verdict:")]
    assert status == 1
    assert verdicts[:4] == [
        "no regression",
        "REGRESSION in 1 of 2 tests",
        "NO VERDICT: it does not build",
        "no regression",
    ]
    assert "fail -> pass" in text.partition("Patch:    [4/4]")[2]
    assert zcbed("check", *series)[0] == 0


def test_check_refuses_bad_input_before_it_builds(tree, tmp_path, capfd):
    good, stale = patch_adding(tmp_path, "harmless"), tmp_path / "stale.diff"
    stale.write_text(diff(old="int absent;"))
    one_file = "paths/test_ids.py"
    for words, message in (
        ([], "check needs a --patch"),
        (["--patch", good, one_file, "-k", "no_such_test"], "no test matches"),
        (["--patch", stale, one_file], "does not apply: net/core.c, hunk #1"),
    ):
        assert main(["check", "--kernel", str(tree), *map(str, words)]) == 2
        (line,) = capfd.readouterr().err.splitlines()
        assert message in line
    assert not (tmp_path / "cache/zcbed/workspaces").exists()


def test_bisect_skips_what_does_not_build_or_boot_and_only_reads_the_tree(zcbed, tree):
    broken = "int breaks_test_a;"
    commits = history(tree, "", "", "int panics;", "syntax error", "", broken, broken, broken)
    write(tree, {"net/core.c": "uncommitted"})
    before = snapshot(tree)
    status, text, said = zcbed("bisect", "--kernel", tree, "--good", "HEAD~8")
    assert text.startswith(f'The first bad commit is {commits[5][:12]} ("Change 6")\n')
    assert f"{commits[3][:12]} is skipped: the kernel does not build" in said
    assert (status, snapshot(tree)) == (0, before)


def test_bisect_says_when_skipped_commits_hide_the_answer(zcbed, tree):
    commits = history(tree, "int panics;", "int breaks_test_a;")
    status, text, _ = zcbed("bisect", "--kernel", tree, "--good", "HEAD~2")
    assert status == 2
    assert all(commit[:12] in text.partition("Before:")[0] for commit in commits)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--good", "HEAD~1"], "nothing to bisect"),
        (["--good", "HEAD", "--bad", "HEAD~1"], "are they swapped?"),
        (["--good", "v9"], "has no commit 'v9'"),
        (["--good", "HEAD~1", "--kernel", "debian:6.12"], "is not a git repository"),
    ],
)
def test_bisect_blames_nobody_without_a_regression(zcbed, tree, words, message):
    history(tree, "")
    status, text, said = zcbed("bisect", "--kernel", tree, *words)
    assert (status, text) == (2, "")
    assert message in said
