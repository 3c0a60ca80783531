"""`zcbed bench` in real guests."""

import contextlib
import json
import os
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import planted
import pytest
from commands import ONE_TEST, zcbed

from zcbed.bench.catalog import BENCHMARKS
from zcbed.bench.closed import ClosedPath
from zcbed.bench.files import write_measurement
from zcbed.bench.gate import gate
from zcbed.bench.loop import measure
from zcbed.bench.model import Case, load_measurement
from zcbed.bench.session import Session
from zcbed.errors import KernelFailure, ZcbedError
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve
from zcbed.options import SuiteOptions
from zcbed.zerocopy.trial import Trial

SOURCE = f"debian-source:{planted.SERIES}"


def counting(spec="debian:6.12", *patches):
    request = KernelRequest(spec, patches)
    return Session(resolve(request, print), SuiteOptions(request), "instructions")


@pytest.fixture(scope="module")
def session():
    with counting() as shared:
        yield shared


@pytest.fixture
def busy_cores():
    hogs = [subprocess.Popen(["sha256sum", "/dev/zero"]) for _ in os.sched_getaffinity(0)]
    yield
    for hog in hogs:
        hog.kill()
        hog.wait()


@pytest.mark.parametrize(
    "name",
    ["send-size", "notification", "revert", pytest.param("data-movement", marks=pytest.mark.slow)],
)
def test_each_row_takes_the_path_that_it_names(session, name):
    measurement = session.run(BENCHMARKS[name], functions=name == "send-size")
    released = [case for case in BENCHMARKS[name].cases if case.channel == "errqueue"]
    assert [row.case for row in measurement.rows] == released
    assert ("--patch zc-notification" in "".join(measurement.notes)) == (name == "notification")
    for row in measurement.rows:
        case, closed = row.case, row.case.path not in ("virtio", "loopback-threads")
        shares = case.method == "zerocopy" and case.path in ("closed", "jumbo", "virtio")
        assert row.zerocopy_share == shares, case.name
        assert row.gated == (closed and case.threads == 1)
        assert (row.cycles, row.cache_misses, row.gigabits) == (None, None, None)
        if closed and case.method == "zerocopy":
            assert list(row.ranges) == [case.interval]
    if measurement.functions:
        copying, sharing = (next(iter(top)) for top in measurement.functions.values())
        assert "rep_movs" in copying and "gup" in sharing

    write_measurement(Path(), measurement, None)
    assert load_measurement(Path()) == measurement
    plots = list(Path().glob("*.svg"))
    assert {ElementTree.parse(plot).getroot().tag[-3:] for plot in plots} == {"svg"}
    assert Path("report.html").read_text().count("<img ") == len(plots)


def one_row(session, before, counters=(-1, 0, 0), method="zerocopy", protocol="tcp"):
    guest, case = session.lab.guest(), Case(method=method, protocol=protocol, size=4096)
    with ClosedPath.built(guest, "closed") as path, Trial(guest) as trial, path.carrying(4096):
        end = path.connect(trial, case, blocking=False)
        before(end, path)
        return measure(case, [end], counters, contextlib.nullcontext(), counting_instructions=True)


def test_the_ledger_judges_the_loop(session):
    with pytest.raises(KernelFailure, match="no notification for ids 0-"):
        one_row(session, lambda end, _: end.sender.opt_in(False))


def test_a_path_that_drops_gives_no_figure(session):
    def drop(_, path):
        path.namespace.run("tc", "qdisc", "add", "dev", "sink", "root", "pfifo", "limit", "0")

    with pytest.raises(ZcbedError, match="carried 0 of"):
        one_row(session, drop, protocol="udp")


def test_a_counter_is_read_or_absent(session):
    """Emulation has no hardware counters, so the task clock stands in for the first."""
    row = one_row(session, lambda *_: None, counters=(1, 1, 9999))
    assert row.cycles == pytest.approx(row.system, rel=0.25)
    assert row.cache_misses is None


def test_a_baseline_that_was_cheaper_fails_the_command(session):
    baseline = session.run(BENCHMARKS["notification"])
    baseline.rows[2].read /= 1.05
    write_measurement(Path(), baseline, None)
    done = zcbed("bench", "notification", "--baseline", ".", "--out", "out")
    assert done.returncode == 1
    slower = [line for line in done.stdout.splitlines() if line.startswith("slower: ")]
    assert [line.split(": ")[1] for line in slower] == [baseline.rows[2].case.name]
    assert slower[0].replace(">", "&gt;") in Path("out/report.html").read_text()


@pytest.mark.slow
def test_the_time_meter_gates_nothing():
    assert zcbed("bench", "notification", "--meter", "time", "--out", ".").returncode == 0
    rows = json.loads(Path("bench.json").read_text())["rows"]
    assert all(row["gigabits"] > 0 and not row["gated"] for row in rows)


@pytest.mark.slow
def test_five_boots_agree_and_a_comment_passes_each_time(request):
    Path("comment.patch").write_text(planted.COMMENT.diff())
    for patches in ((), ("comment.patch",)):
        resolve(KernelRequest(SOURCE, patches), print)  # Busy cores would double a build's time.
    request.getfixturevalue("busy_cores")

    def boot(*patches):
        with counting(SOURCE, *patches) as session:
            names = ("send-size", "notification", "revert")
            return [session.run(BENCHMARKS[name], gated_only=True) for name in names]

    base, boots = boot(), [boot("comment.patch") for _ in range(5)]
    for first, *others in zip(base, *boots, strict=True):
        assert [gate(first, other, 3).verdict.exit_status for other in others] == [0] * 5
        worst = max(
            (gate(a, b, 1).shifts[0] for a in others for b in others), key=lambda s: s.percent
        )
        print(worst)
        assert worst.percent < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "phase"), [(planted.SLOW_SEND, "send"), (planted.SLOW_COMPLETION, "peer")]
)
def test_five_percent_more_trips_the_gate(edit, phase):
    Path("slow.patch").write_text(edit.diff())
    options = ("--kernel", SOURCE, "--patch", "slow.patch", "--bench", "--out", "out")
    done = zcbed("check", *options, ONE_TEST)
    assert done.returncode == 1
    assert "Verdict:  no regression; SLOWER by more than 3%" in done.stdout
    assert "slower: closed, " in done.stdout
    assert ", copy, " not in done.stdout
    # The text has only the worst rows, and a few instructions decide which those are.
    pair = (load_measurement(Path("out", side, "send-size")) for side in ("base", "patched"))
    slower = {shift.row: shift.phase for shift in gate(*pair, 3).slower}
    assert slower["closed, tcp, ipv4, zerocopy, 4096 B"] == phase
    assert not any(", copy, " in row for row in slower)
