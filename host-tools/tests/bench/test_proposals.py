"""The experimental series against their targets, on real builds."""

import re
from pathlib import Path

import pytest
from commands import ONE_TEST, zcbed

from zcbed.bench.model import load_measurement
from zcbed.kernel.shipped import BASE, PROPOSALS

pytestmark = pytest.mark.slow
SERIES = pytest.mark.parametrize("series", PROPOSALS)


def measured(name, series):
    assert zcbed("bench", name, "--kernel", BASE, "--patch", series, "--out", ".").returncode == 0
    return load_measurement(Path())


def test_both_variants_cost_less_than_the_error_queue():
    measurement = measured("notification", "zc-notification")
    flows = measurement.select(path="closed", channel="errqueue", interval=1)
    assert len(flows) == 4
    for queue in flows:
        _, inline, address = measurement.select(**queue.case.model_dump(exclude={"channel"}))
        assert max(inline.system, address.system) < queue.system
        assert inline.zerocopy_share == address.zerocopy_share == 1


def test_the_ring_costs_less_than_tcp():
    measurement = measured("splice-pair", "splice-pair")
    assert len(measurement.rows) == 96
    assert ["direct rows are left out" in note for note in measurement.notes] == [True]
    for path in ("lo", "veth-bridge"):
        plain, ring, *_ = measurement.select(path=path, pattern="request-response", size=1024)
        assert (plain.tcp_share, ring.tcp_share) == (1, 0)
        assert ring.system < plain.system


def test_the_single_copy_serves_requests():
    measurement = measured("splice-pair", "splice-pair-direct")
    assert {row.case.method for row in measurement.rows} == {"plain", "direct", "smc"}
    for path in ("lo", "veth-bridge"):
        plain, direct, _ = measurement.select(path=path, pattern="request-response", size=1024)
        assert (plain.tcp_share, direct.tcp_share) == (1, 0)
        assert direct.system < plain.system


@SERIES
def test_other_sockets_pay_at_most_half_a_percent(series):
    gate = ("--bench", "--threshold", "0.5")
    assert zcbed("check", "--kernel", BASE, "--patch", series, *gate, ONE_TEST).returncode == 0


@SERIES
def test_its_tests_reach_nine_lines_in_ten(series):
    selection = ("--coverage", "-k", series.removesuffix("-direct").replace("-", "_"))
    done = zcbed("run", "--kernel", BASE, "--patch", series, *selection)
    assert done.returncode == 0
    reached, lines = re.search(r"Coverage of the patch: (\d+) of (\d+)", done.stdout).groups()
    assert int(reached) >= 0.9 * int(lines) > 0
