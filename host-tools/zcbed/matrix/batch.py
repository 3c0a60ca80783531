"""Run the cells that share a guest, and tell of each as soon as it is finished.

A worker starts this as a process, with a pickled Batch on its standard input.
"""

import dataclasses
import pickle
import sys
import tempfile
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import pytest

from zcbed.errors import KernelFailure, ZcbedError
from zcbed.kernel.record import saved_kernel
from zcbed.net.topology import Topology
from zcbed.options import SuiteOptions
from zcbed.plugin.recorder import RECORDER
from zcbed.plugin.selection import full_id
from zcbed.plugin.session import SILENT, run_tests
from zcbed.plugin.testbed import TESTBED
from zcbed.report.model import NO_TOPOLOGY, Run


@dataclass(frozen=True)
class Batch:
    kernel: str
    """The key under which each worker has the kernel."""
    options: SuiteOptions
    tests: tuple[str, ...]
    topologies: dict[str, Topology]
    known_faults: tuple[bytes, ...]
    cells: dict[str, list[str]]
    """The ids of the tests, by topology."""


@dataclass(frozen=True)
class CellReport:
    topology: str
    run: str | None
    """A Run as JSON. It has fewer tests than the cell if `problem` cut it short."""
    files: dict[str, bytes]
    problem: str = ""


class _Reporter:
    """A pytest plugin."""

    def __init__(self, batch: Batch, kernel: Path, tell: Callable[[CellReport], None]) -> None:
        self._batch, self._kernel, self._tell = batch, kernel, tell
        self._unfinished = {topology: set(ids) for topology, ids in batch.cells.items()}
        self._session: pytest.Session | None = None
        self._started = False

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session
        testbed = session.config.stash[TESTBED]
        testbed.kernel, testbed.topologies = saved_kernel(self._kernel), self._batch.topologies

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        wanted = set[str]().union(*self._unfinished.values())
        items[:] = [item for item in items if full_id(item) in wanted]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        yield
        if result := getattr(report, "zcbed_result", None):
            self._started = True
            topology = result["topology"] or NO_TOPOLOGY
            self._unfinished[topology].discard(result["id"])
            if not self._unfinished[topology] and not self._verdicts_can_change():
                self._report(topology, "")

    def finish(self, problem: str) -> None:
        for topology in list(self._unfinished):
            self._report(topology, problem)

    def _verdicts_can_change(self) -> bool:
        """kmemleak has its say only when the guest ends."""
        assert self._session
        return bool(self._session.config.stash[TESTBED].lab.before_discard)

    def _report(self, topology: str, problem: str) -> None:
        del self._unfinished[topology]
        if not (self._session and self._started):
            self._tell(CellReport(topology, None, {}, problem))
            return
        stash = self._session.config.stash
        whole: Run = stash[RECORDER].run_so_far(self._session)
        tests = [test for test in whole.tests if (test.topology or NO_TOPOLOGY) == topology]
        names = {name for test in tests for name in (test.console, test.pcap) if name}
        names |= {log.name for log in stash[TESTBED].lab.console_logs[-1:]}
        update = {"tests": tests, "files": sorted(names), "notes": stash[TESTBED].lab.notes}
        out = stash[TESTBED].options.out
        files = {name: (out / name).read_bytes() for name in names if out and (out / name).exists()}
        problem = problem or str(self._session.shouldstop or "")
        self._tell(CellReport(topology, whole.model_copy(update=update).as_json(), files, problem))


def _run(batch: Batch, kernel: Path, reports: BinaryIO) -> None:
    def tell(report: CellReport) -> None:
        pickle.dump(dataclasses.astuple(report), reports)
        reports.flush()

    reporter, problem = _Reporter(batch, kernel, tell), ""
    with tempfile.TemporaryDirectory(prefix="zcbed-") as scratch:
        faults = [Path(scratch, f"faults-{n}.toml") for n in range(len(batch.known_faults))]
        for file, content in zip(faults, batch.known_faults, strict=True):
            file.write_bytes(content)
        options = dataclasses.replace(
            batch.options, out=Path(scratch, "out"), known_faults=tuple(faults)
        )
        try:
            run_tests(options, None, batch.tests, SILENT, [reporter])
        except (ZcbedError, KernelFailure) as error:
            problem = str(error)
        reporter.finish(problem)


if __name__ == "__main__":
    with open(int(sys.argv[2]), "wb") as pipe:
        _run(pickle.load(sys.stdin.buffer), Path(sys.argv[1]), pipe)
