"""A run as it grows, test by test, wherever the tests are carried out."""

from datetime import UTC, datetime

import pydantic

from zcbed.kernel.gcov import LineHits
from zcbed.kernel.model import Kernel
from zcbed.options import SuiteOptions
from zcbed.report import coverage
from zcbed.report.directory import remove_earlier_run, write_file, write_run
from zcbed.report.known_faults import KnownFaults
from zcbed.report.model import KernelInfo, MachineInfo, Result, Run
from zcbed.schema import Record


class Executed(Record):
    """The kernel's code that ran for a test, as `plugin.mapper` packs it."""

    guest: str
    """The test's own boot arguments."""
    own: str
    inherited: str
    """While its guest booted and its path was built."""


class Entry(Record):
    """What the process that ran a test has to tell afterwards."""

    result: Result
    revised: list[Result] = pydantic.Field(default_factory=list)
    """Earlier results, with what was found when their guest ended."""
    provisional: bool = False
    """Whether this one may yet be revised."""
    accel: str | None = None
    network: str | None = None
    notes: list[str] = pydantic.Field(default_factory=list)
    files: list[str] = pydantic.Field(default_factory=list)
    hits: LineHits = pydantic.Field(default_factory=dict)
    executed: Executed | None = None
    stop: str | None = None
    """Why no further test can run."""


class Journal:
    def __init__(self, options: SuiteOptions, kernel: Kernel, faults: KnownFaults) -> None:
        self.kernel = kernel
        self.machine = MachineInfo(qemu="", append=" ".join(options.append))
        self.selected: list[str] = []
        self.results: dict[str, Result] = {}
        self.notes: dict[str, None] = {}
        self.files: dict[str, None] = {}
        self.coverage: list[str] = []
        """Its description, once it is stored."""
        self._options, self._faults = options, faults
        self._started = datetime.now(UTC)
        self._hits: LineHits = {}

    def open(self, qemu: str) -> None:
        """Call once nothing can refuse the run any more."""
        self.machine.qemu = qemu
        if self._options.out:
            remove_earlier_run(self._options.out)

    def enter(self, entry: Entry) -> None:
        self.results |= {result.id: result for result in (entry.result, *entry.revised)}
        self.notes |= dict.fromkeys(filter(None, (*entry.notes, entry.stop)))
        self.files |= dict.fromkeys(entry.files)
        if entry.accel and self.machine.accel != "kvm":  # The guest for races is always emulated.
            self.machine.accel, self.machine.network = entry.accel, entry.network
        for file, lines in entry.hits.items():
            known = self._hits.setdefault(file, {})
            known |= {number: ran or known.get(number, False) for number, ran in lines.items()}

    def run(self) -> Run:
        """In the order of the selection, whichever guest was faster."""
        places = {test: index for index, test in enumerate(self.selected)}
        tests = sorted(self.results.values(), key=lambda result: places.get(result.id, 0))
        # A race that is narrowed to other points than a fault's says nothing about it.
        races = self._options.races
        whole = [] if races and races.narrowed else tests
        return Run(
            started=self._started,
            finished=datetime.now(UTC),
            kernel=KernelInfo.of(self._options.kernel, self.kernel),
            machine=self.machine,
            selected=len(places),
            notes=[*self.notes, *self._faults.vanished(self.kernel.version, whole)],
            files=list(self.files),
            tests=tests,
        )

    def store(self) -> Run:
        out, sources = self._options.out, self.kernel.coverage
        if self._hits and sources:
            reached = coverage.measure(sources, self._hits, self.kernel.changed_lines)
            self.coverage = [*coverage.describe_coverage(reached), ""]
            if out:
                text = reached.model_dump_json(indent=1, exclude_none=True)
                write_file(out / coverage.COVERAGE_FILE, text + "\n")
                self.files[coverage.COVERAGE_FILE] = None
        run = self.run()
        if out:
            write_run(out, run)
        return run
