"""The results of a base, of which as many as is safe come from an earlier run."""

import sys
from collections.abc import Container, Iterable
from dataclasses import replace

import pydantic

from zcbed.engine.plan import stands_alone
from zcbed.errors import MissingFeature
from zcbed.kernel.changed_code import changed_code
from zcbed.kernel.model import Kernel, Progress
from zcbed.kernel.vmlinux import Vmlinux
from zcbed.machine.block_plugin import block_library
from zcbed.report.directory import make_directory, write_run
from zcbed.report.journal import Entry, Executed
from zcbed.report.model import KernelInfo, Result, Run
from zcbed.report.text import abridged, printable
from zcbed.schema import Record
from zcbed.verdict.code_map import CodeMap
from zcbed.verdict.order import Order, cannot_tell, order_for
from zcbed.verdict.store import BaseStore, is_emulated
from zcbed.verdict.suite import Subject, Suite


class Memory(Record):
    run: Run
    with_races: bool
    """Whether the selection had the races that `check` adds to the suite."""
    raced: dict[str, tuple[str, ...]] = pydantic.Field(default_factory=dict)
    """For each test that holds a CPU, the functions in which it did."""


class Base:
    """A remembered result decides nothing: unless both kernels pass, the base runs the test."""

    def __init__(self, suite: Suite, subject: Subject, progress: Progress) -> None:
        self.subject = subject
        self._reused = 0
        self._suite, self._progress = suite, progress
        self._fresh: Run | None = None
        self._fresh_results: dict[str, Result] = {}
        self._store: BaseStore | None = None
        self._memory: Memory | None = None
        self._map: CodeMap | str = "the base has no map"
        self._expected: dict[str, Result] = {}
        races = suite.plan.options.races
        self._raced = races.functions if races else ()

    @classmethod
    def tested(cls, suite: Suite, subject: Subject, run: Run, progress: Progress) -> "Base":
        base = cls(suite, subject, progress)
        base._fresh, base._fresh_results, base._expected = run, _by_id(run), _by_id(run)
        return base

    def recall_or_test(self, store: BaseStore, *, needs_map: bool) -> None:
        """The map takes emulation. With KVM that is a run of its own, which must be asked for."""
        suite, kernel = self._suite, self.subject.built
        self._store, memory = store, store.load("results", Memory.model_validate_json)
        emulated = is_emulated(suite.plan, kernel)
        if memory and (memory.with_races or not suite.plan.options.races):
            self._memory = memory
            self._map = store.load("map", CodeMap.unpack) or self._map
        if isinstance(self._map, str) and (emulated or needs_map):
            self._make_map(store, keep_results=emulated)
        if self._memory and not self._fresh:
            self._progress(f"remembering the base from {self._date}")
            self._expected = _by_id(self._memory.run)
            return
        if not self._fresh:
            self._progress("testing the base")
            self._fresh = suite.run(self.subject, self._progress)
        self._expected = self._fresh_results = _by_id(self._fresh)
        self._memory = None
        self._remember(self._fresh)
        if not _is_whole(self._fresh):
            errors = [test.id for test in self._fresh.tests if test.outcome == "error"]
            cause = f"an error in {abridged(errors)}" if errors else "tests that did not run"
            self._progress(printable(f"the base is not remembered, because of {cause}"))

    def order_for(self, patched: Kernel) -> Order:
        if isinstance(self._map, str):
            return cannot_tell(self._map)
        try:
            return order_for(changed_code(self.subject.built, patched), self._map, self._expected)
        except MissingFeature as lack:
            return cannot_tell(str(lack))

    def expectation(self, test: str) -> Result | None:
        """Good for a suspicion, but not for a verdict."""
        return self._expected.get(test)

    def expectations_for(self, after: Run) -> Run:
        """For a run that has its verdict already."""
        return self._run_of(filter(None, map(self.expectation, _by_id(after))))

    def results_beside(self, after: Run, left_out: Container[str]) -> Run:
        results = self._usable(after) | self._fresh_results
        # A base that has only just stopped early would do so again.
        just_tested = self._store and not self._memory
        if not just_tested and (missing := _by_id(after).keys() - results.keys()):
            if not all(map(stands_alone, missing)):
                missing |= {test.id for test in after.tests if not stands_alone(test.id)}
            self._progress(f"testing the base in the {len(missing)} tests that it must answer anew")
            # A directory holds one run, and that of a patch in a series is its own.
            subject = self.subject.beside("more") if self._fresh else self.subject
            more = self._suite.only(missing).run(subject, self._progress)
            self._remember(more)
            self._fresh = self._fresh or more
            self._fresh_results |= _by_id(more)
            results |= _by_id(more)
        wanted = _by_id(after)
        if len(after.tests) < after.selected:  # What it never got to could not be compared.
            wanted |= {test: result for test, result in results.items() if test not in left_out}
        return self._run_of(results[test] for test in wanted if test in results)

    def _usable(self, after: Run) -> dict[str, Result]:
        """Beside a failure a pass will do, since that makes a suspect, which is repeated."""
        memory, outcomes = self._memory, {test.id: test.outcome for test in after.tests}
        if not memory or not _is_alike(memory.run, after):
            return {}
        return {
            result.id: result
            for result in memory.run.tests
            if result.outcome == "pass"
            and outcomes.get(result.id, "pass") in ("pass", "fail")
            and memory.raced.get(result.id, self._raced) == self._raced
        }

    def _run_of(self, results: Iterable[Result]) -> Run:
        """With remembered results, it is also what the base's directory gets."""
        tests, frame = list(results), self._fresh or (self._memory and self._memory.run)
        assert frame
        kernel = KernelInfo.of(self.subject.request, self.subject.built)
        run = frame.model_copy(update={"kernel": kernel, "tests": tests, "selected": len(tests)})
        self._reused = sum(test.id not in self._fresh_results for test in tests)
        if self._memory:
            # A part of the tests cannot say what the whole would, as that a known fault is gone.
            run.notes = list(dict.fromkeys([*self._memory.run.notes, *run.notes]))
            notes = list(filter(None, (*run.notes, self.describe_memory())))
            make_directory(self.subject.directory)
            write_run(self.subject.directory, run.model_copy(update={"notes": notes}))
        return run

    def describe_memory(self) -> str:
        if not self._reused:
            return ""
        return f"Base: {self._reused} of its results remembered from {self._date}."

    @property
    def _date(self) -> str:
        assert self._memory
        return f"{self._memory.run.finished:%F %R} UTC"

    def _make_map(self, store: BaseStore, *, keep_results: bool) -> None:
        from zcbed.plugin.mapper import Mapper  # It brings pytest and numpy.

        try:
            text = Vmlinux(self.subject.built.vmlinux).text
            block_library(self.subject.built)
        except MissingFeature as lack:
            self._map = str(lack)
            return
        self._progress("testing the base, and mapping the code that each test reaches")
        executed: dict[str, Executed] = {}

        def keep(entry: Entry) -> None:
            if entry.executed:
                entry.executed.inherited = sys.intern(entry.executed.inherited)  # Many share it.
                executed[entry.result.id] = entry.executed

        suite = replace(self._suite, plan=replace(self._suite.plan, plugins=(Mapper(text),)))
        subject = self.subject if keep_results else self.subject.beside("map")
        run = suite.run(subject, self._progress, keep)
        self._fresh = run if keep_results else None
        if not _is_whole(run):
            self._map = "the base did not finish its tests without an error"
        elif not (code_map := CodeMap.of(text, executed)).reaching([text]):
            self._map = "no test ran any code at the addresses of vmlinux"
        else:
            self._map = code_map
            store.save("map", code_map.pack())

    def _remember(self, run: Run) -> None:
        earlier = self._memory
        if not (self._store and _is_whole(run)):
            return
        unfiled: dict[str, object] = {"console": None, "pcap": None, "timeline": []}
        tests = {test.id: test.model_copy(update=unfiled) for test in run.tests}
        raced = {test.id: self._raced for test in run.tests if test.reach}
        with_races = self._suite.plan.options.races is not None
        if earlier:
            if not _is_alike(earlier.run, run):
                self._store.forget()
                return
            run, with_races = earlier.run, earlier.with_races
            tests, raced = _by_id(run) | tests, earlier.raced | raced
        run = run.model_copy(update={"tests": list(tests.values()), "files": []})
        memory = Memory(run=run, with_races=with_races, raced=raced)
        self._store.save("results", memory.model_dump_json(exclude_defaults=True).encode())


def _is_whole(run: Run) -> bool:
    return len(run.tests) >= run.selected and not run.counts()["error"]


def _is_alike(earlier: Run, run: Run) -> bool:
    """What only a guest shows, as whether the host gave it taps. A run may have had no guest."""
    networks = {each.machine.network for each in (earlier, run)}
    return len({name.partition(" ")[0] for name in networks if name}) < 2


def _by_id(run: Run) -> dict[str, Result]:
    return {result.id: result for result in run.tests}
