"""What the tests of the experimental series do on a kernel that lacks them."""

import sys
from pathlib import Path

import pytest
from commands import CHECKOUT, finish, results, start, zcbed

from zcbed.kernel.shipped import BASE


def series_of(name):
    """A test of both splice designs counts as the ring's."""
    if "splice_pair_direct" in name:
        return "splice-pair-direct"
    return "splice-pair" if "splice_pair" in name else "zc-notification"


def test_they_skip_with_a_reason_and_boot_no_further_guest(debian):
    done = zcbed("run", "--jobs", "1", "--out", "out", "proposals")
    found = results("out").values()
    assert {result.outcome for result in found} == {"skip"}
    for result in found:
        assert f"--patch {series_of(result.id)} adds it" in result.message
    assert len(list(Path("out").glob("console*"))) == 1
    assert done.returncode == 2, "a run that executed nothing is not a pass"


def series_among(ids):
    files = {Path(test_id.partition("::")[0]) for test_id in ids}
    names = (file.name for file in files if file.parent.name == "proposals")
    return {series_of(name) for name in names}


@pytest.mark.parametrize(
    ("words", "series"),
    [
        ((), set()),
        (("-k", "loopback and not vhost"), set()),
        (("-k", "zc_notification"), {"zc-notification"}),
        (("--kernel", BASE, "--patch", "splice-pair"), {"splice-pair"}),
        (
            ("--kernel", "debian-source:latest", "--patch", "splice-pair-direct"),
            {"splice-pair", "splice-pair-direct"},
        ),
        (
            ("--kernel", BASE, "--patch", CHECKOUT / "vm/patches/zc-notification"),
            {"zc-notification"},
        ),
    ],
)
def test_they_are_selected_by_their_series_or_by_name(words, series):
    done = zcbed("run", "--list", "--topology", "loopback", *words)
    assert (done.returncode, series_among(done.stdout.split())) == (0, series)


def test_a_matrix_gives_them_to_the_kernels_with_their_series():
    Path("matrix.toml").write_text(
        f"kernels = '{BASE}'\npatches = [[], ['splice-pair']]\ntopologies = 'loopback'"
    )
    program = (
        "from pathlib import Path\n"
        "from zcbed.matrix import file, plan\n"
        "for cell in plan.plan_cells(file.load_matrix(Path('matrix.toml'))):\n"
        "    print(*(test.id for test in cell.tests))"
    )
    cells = finish(start(sys.executable, "-c", program)).stdout.splitlines()
    assert [series_among(cell.split()) for cell in cells] == [set(), {"splice-pair"}]
