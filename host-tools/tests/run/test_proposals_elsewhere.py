"""What the tests of the experimental series do on a kernel that lacks them."""

from pathlib import Path

from commands import results, zcbed


def test_they_skip_with_a_reason_and_boot_no_further_guest(debian):
    done = zcbed("run", "--jobs", "1", "--out", "out", "proposals")
    found = results("out").values()
    assert {result.outcome for result in found} == {"skip"}
    for result in found:
        series = "splice-pair" if "splice_pair" in result.id else "zc-notification"
        assert f"--patch {series} adds it" in result.message
    assert len(list(Path("out").glob("console*"))) == 1
    assert done.returncode == 2, "a run that executed nothing is not a pass"
