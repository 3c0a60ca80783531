"""A matrix on one and on two workers, and reports of many results."""

import functools
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from harness import Figure, Sample, zcbed
from suite import CORE_TOPOLOGIES

from zcbed.kernel.model import KernelRequest
from zcbed.report.directory import write_file
from zcbed.report.model import RESULTS_FILE, KernelInfo, MachineInfo, Result, Run
from zcbed.report.runset import RunSet

KERNELS = ["debian:6.1", "debian:6.12"]
MANY = 100_000


def matrix(jobs: int, *selection: str) -> Sample:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "matrix.toml")
        file.write_text(
            f"kernels = {KERNELS}\ntopologies = {list(CORE_TOPOLOGIES)}\ntests = 'paths'"
        )
        return zcbed("matrix", file, "--accel=tcg", f"--jobs={jobs}", *selection)


def two_workers() -> Sample:
    one, two = matrix(1), matrix(2)
    return Sample(two.seconds, two.peak_bytes, one.seconds)


def synthetic_result(number: int) -> Result:
    """One in twenty fails, with as much evidence as a real failure has."""
    name = f"guest-tests/paths/test_holds.py::test_write_during_a_hold[virtio-tcp-ipv4-{number}]"
    result = Result(id=name, outcome="pass", topology=CORE_TOPOLOGIES[number % 8], promise="p" * 90)
    if number % 20 == 0:
        result.outcome, result.repeat = "fail", f"zcbed run '{name}'"
        result.message = f"no notification for ids {number}"
        result.timeline = [f"send {number} bytes, MSG_ZEROCOPY, id {id_}" for id_ in range(30)]
    return result


def report(count: int) -> Sample:
    now = datetime.now(UTC)
    run = Run(
        started=now,
        finished=now,
        kernel=KernelInfo.unavailable(KernelRequest()),
        machine=MachineInfo(qemu=""),
        selected=count,
        tests=list(map(synthetic_result, range(count))),
    )
    with tempfile.TemporaryDirectory() as scratch:
        write_file(Path(scratch, RESULTS_FILE), RunSet.of(run).as_json())
        return zcbed("report", scratch, "--out", Path(scratch, "out"), status=1)


def large_report() -> Sample:
    tenth, whole = report(MANY // 10), report(MANY)
    return Sample(whole.seconds, whole.peak_bytes, tenth.seconds)


warm_cache = functools.partial(matrix, 2, "-k", "test_ids_count and loopback-tcp-ipv4")

FIGURES = [
    Figure("two-workers", "a matrix, against one worker", 1 / 1.6, two_workers, warm_cache, "one"),
    Figure(
        "large-report",
        "zcbed report of 100,000 results, against 10,000",
        10,
        large_report,
        unit="tenth",
        memory_target=1 << 30,
    ),
]
