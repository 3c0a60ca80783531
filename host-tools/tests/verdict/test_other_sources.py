"""`check` on the newest and the oldest source, and with clang, with real builds and guests."""

from pathlib import Path

import planted
import pytest
from commands import zcbed

from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve

pytestmark = pytest.mark.slow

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
