"""The workflow on the newest and the oldest source, and with clang, with real builds and guests."""

from pathlib import Path

import planted
import pytest
from commands import zcbed
from fake_kernels import git

from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve

pytestmark = pytest.mark.slow

LATEST = "debian-source:latest"
TESTS = ("--topology", "loopback", "paths/test_copied_flag.py")
CLANG = ("LLVM=-19",)


@pytest.mark.parametrize(
    ("series", "make_options", "compiler"),
    [("latest", (), "GCC"), ("latest", CLANG, "CLANG"), ("5.10", (), "GCC")],
    ids=["latest-gcc", "latest-clang", "5.10-gcc"],
)
def test_check_blames_a_fault_and_clears_a_comment(series, make_options, compiler):
    spec = f"debian-source:{series}"
    kernel = resolve(KernelRequest(spec, make_options=make_options), print)
    assert kernel.config[f"CC_IS_{compiler}"] == "y"

    def check(edit):
        Path("edit.patch").write_text(edit.diff(series))
        options = (f"--make-option={option}" for option in make_options)
        done = zcbed("check", "--kernel", spec, *options, "--patch", "edit.patch", *TESTS)
        return done.returncode, done.stdout

    status, text = check(planted.HIDDEN_COPY)
    assert status == 1 and "Regressed, confirmed by a repeat" in text
    status, text = check(planted.COMMENT)
    assert status == 0 and "Verdict:  no regression\n" in text


def test_coverage_names_an_unreachable_line():
    edit, statement = planted.UNREACHABLE_LINE, "return ERR_PTR(-E2BIG);"
    Path("limit.patch").write_text(edit.diff("latest"))
    done = zcbed("run", "--kernel", LATEST, "--patch", "limit.patch", "--coverage", *TESTS)
    assert done.returncode == 0
    assert "Coverage of the patch: 1 of 2 lines reached" in done.stdout
    assert f"missed {edit.place_of(statement, 'latest')}: {statement}" in done.stdout


def test_bisect_finds_the_fault_among_eight_commits():
    tree = planted.users_tree("latest")
    done = zcbed("bisect", "--kernel", tree, "--good", "HEAD~8", *TESTS)
    culprit = git(tree, "rev-parse", "--short=12", "HEAD~2").strip()
    assert done.returncode == 0
    assert f'The first bad commit is {culprit} ("{planted.HIDDEN_COPY.subject}")' in done.stdout
