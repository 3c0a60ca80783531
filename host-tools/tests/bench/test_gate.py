"""The gate and the tables, on a stored measurement."""

import csv
import io
import json
from pathlib import Path

import pytest
from commands import refusal
from hypothesis import given, settings
from hypothesis import strategies as st

from zcbed.bench.catalog import BENCHMARKS
from zcbed.bench.gate import gate
from zcbed.bench.model import load_measurement
from zcbed.bench.tables import as_csv, break_even, describe_measurement

STORED = Path(__file__).with_name("bench-v1.json")


def changed(index, phase, factor):
    measurement = load_measurement(STORED)
    row = measurement.rows[index]
    setattr(row, phase, getattr(row, phase) * factor)
    return measurement


@pytest.mark.parametrize("file", [STORED.with_name(f"bench-v{n}.json") for n in (1, 2, 3)])
def test_each_version_is_read_whole(file):
    stored = json.loads(file.read_text())
    read = json.loads(load_measurement(file).model_dump_json(exclude_unset=True))
    assert read == stored | {"started": read["started"]}


def test_rows_of_version_1_are_those_of_the_error_queue():
    cases = {row.case for row in load_measurement(STORED).rows}
    assert cases and cases <= {
        c for c in BENCHMARKS["notification"].cases if c.channel == "errqueue"
    }


def test_ring_is_shown_beside_the_posts_figures():
    measurement = load_measurement(STORED.with_name("bench-v2.json"))
    plain, ring, *_ = measurement.rows
    *_, line = describe_measurement(measurement).splitlines()
    assert line.split()[:3] == ["1024", f"{plain.system:.0f}", f"{plain.system / ring.system:.2f}"]
    assert line.endswith("2.2 ring, 6.7 ring+poll, 1.6 smc")


@pytest.mark.parametrize("phase", ["send", "peer", "read", "system"])
@pytest.mark.parametrize(("factor", "status"), [(0.5, 0), (1.029, 0), (1.031, 1)])
def test_each_phase_of_a_gated_row_is_gated(phase, factor, status):
    verdict = gate(load_measurement(STORED), changed(0, phase, factor), 3)
    assert verdict.verdict.exit_status == status
    named = f"slower: closed, tcp, ipv4, zerocopy, 16384 B: {phase} "
    assert [line.startswith(named) for line in verdict.describe()] == [bool(status)]


def test_a_row_through_the_nic_is_not_gated():
    assert gate(load_measurement(STORED), changed(-1, "send", 2), 3).verdict.exit_status == 0


def test_a_gated_row_that_is_gone_is_no_pass():
    current = load_measurement(STORED)
    del current.rows[0]
    assert gate(load_measurement(STORED), current, 3).verdict.exit_status == 2


def test_an_absent_counter_is_an_empty_field():
    rows = list(csv.DictReader(io.StringIO(as_csv(load_measurement(STORED)))))
    assert {(row["meter"], row["cycles"], row["gigabits"]) for row in rows} == {
        ("instructions", "", "")
    }


@settings(derandomize=True, database=None)
@given(st.integers(1, 10**6), st.integers(1, 100))
def test_break_even_of_a_linear_saving(size, slope):
    sizes = (4096, 16384, 65536, 262144)
    found = break_even([(n, slope * (n - size)) for n in sizes])
    inside = str(size) if size < sizes[-1] else "not up to 262144"
    assert found == ("below 4096" if size < sizes[0] else inside)


@pytest.mark.parametrize("threshold", ["0", "-3", "nan", "inf", "three", ""])
def test_bad_threshold(threshold):
    assert "positive number" in refusal("bench", "revert", f"--threshold={threshold}")


def test_unknown_benchmark():
    assert "did you mean 'send-size'" in refusal("bench", "sendsize")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"notification"', '"revert"', "benchmark is 'revert', not 'notification'"),
        ('"instructions"', '"time"', "meter is 'time', not 'instructions'"),
        ('"x86_64"', '"aarch64"', "architecture is 'aarch64', not 'x86_64'"),
        ("emulator version ", "emulator version 1", "QEMU version is"),
        ('"version": 1', '"version": 4', "upgrade zcbed"),
        ('"gated": true', '"gated": false', "no gated rows"),
        ('"rows"', '"lines"', "is damaged"),
    ],
)
def test_unfit_baseline(old, new, message):
    Path("bench.json").write_text(STORED.read_text().replace(old, new))
    assert message in refusal("bench", "notification", "--baseline", ".")


@pytest.mark.parametrize(
    ("qemu", "percent", "status"),
    [("7.2.22", 2, 0), ("7.2.22", 4, 2), ("7.2.22", 6, 1), ("10.0.2", 4, 1)],
)
def test_an_older_baseline_serves_but_for_what_cmpxchg16b_explains(qemu, percent, status):
    baseline, current = load_measurement(STORED), load_measurement(STORED)
    baseline.machine.qemu, current.version = f"QEMU emulator version {qemu}", 3
    row = next(row for row in current.rows if row.gated)
    row.system *= 1 + percent / 100
    assert gate(baseline, current, 3).verdict.exit_status == status
