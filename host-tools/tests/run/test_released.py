"""What users made with commit 8073155 keeps its meaning.

That commit wrote the JSON in data/released/, for the other files there and for `bench revert`.
Only the path of the kernel's image was changed.
"""

import shutil
from pathlib import Path

import pytest
from commands import outcomes, zcbed

from zcbed.bench.gate import check_comparable, gate
from zcbed.bench.model import load_measurement
from zcbed.report.runset import load_runs

RELEASED = Path(__file__).with_name("data") / "released"


@pytest.fixture
def released(tmp_path, debian):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    Path("users_tests.py").rename("test_mine.py")


def test_its_tests_and_known_faults_come_out_as_they_did(released):
    done = zcbed("matrix", "matrix.toml", "--baseline", "matrix.json", "--out", "out")
    assert outcomes("out") == outcomes("run.json")
    assert set(outcomes("out").values()) == {"pass", "known", "fail", "skip"}
    assert (done.returncode, "against the baseline: no change" in done.stdout) == (0, True)
    assert zcbed("compare", "run.json", "out").returncode == 0


@pytest.mark.parametrize("name", ["run.json", "matrix.json"])
def test_its_results_are_reported_whole(released, name):
    done = zcbed("report", name, "--out", "out")
    assert (done.returncode, "assert [[0, 0] zerocopy] == [[0, 0] copied]" in done.stdout) == (
        1,
        True,
    )
    assert list(load_runs(Path("out")).results()) == list(load_runs(Path(name)).results())


def test_its_benchmark_serves_as_a_baseline():
    baseline = load_measurement(RELEASED / "bench.json")
    check_comparable(baseline, benchmark="revert", QEMU=baseline.machine.qemu)
    shifts = gate(baseline, baseline, 3).shifts
    assert len(shifts) == sum(row.gated for row in baseline.rows) > 0
