"""Real faults of released kernels, which a run reports without failing. See docs/results.md."""

import functools
import re
import signal
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, StrictBool

from zcbed.errors import ZcbedError, unknown_name
from zcbed.kernel.model import Version
from zcbed.machine.splats import without_guesses
from zcbed.report.finding import Finding
from zcbed.report.model import Result
from zcbed.resources import data_path
from zcbed.schema import FirstVersion, KernelRange, OneOrMany, Table, Text, in_range, load_toml

_SEARCH_SECONDS = 1


def _checked_symptom(symptom: str) -> str:
    try:
        if re.search(symptom, "") or (re.search(symptom, "q") and re.search(symptom, "Z")):
            raise ValueError("it matches any failure, and must match only its own")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return symptom


class Fault(Table):
    name: Text
    kernels: Annotated[tuple[KernelRange, ...], OneOrMany, Field(min_length=1)]
    tests: Annotated[tuple[Text, ...], OneOrMany, Field(min_length=1)]
    symptom: Annotated[Text, AfterValidator(_checked_symptom)]
    reason: Text
    checker: Text | None = None
    memory_safety: StrictBool = False

    def concerns(self, version: Version, test_id: str) -> bool:
        named = any(_names(pattern, test_id) for pattern in self.tests)
        return named and in_range(version, *self.kernels)


class FaultFile(Table):
    version: FirstVersion = 1
    fault: tuple[Fault, ...] = ()


@functools.cache
def _expression(pattern: str) -> re.Pattern[str]:
    """Only `*` is special, since ids have brackets. The file and the cell may be left out."""
    body = ".*".join(map(re.escape, pattern.split("*")))
    return re.compile(rf"(^|::|/){body}(\[.*\])?$")


def _names(pattern: str, test_id: str) -> bool:
    return bool(_expression(pattern).search(test_id))


def _search(symptom: str, evidence: str) -> bool:
    def give_up(*_: object) -> None:
        raise TimeoutError

    earlier = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _SEARCH_SECONDS)
    try:
        return bool(re.search(symptom, evidence))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)


class KnownFaults:
    def __init__(self, user_files: Iterable[Path]) -> None:
        files = [*sorted(data_path("guest-tests").rglob("known-faults.toml")), *user_files]
        self._faults = [
            (file, fault) for file in files for fault in load_toml(file, FaultFile).fault
        ]

    def __repr__(self) -> str:
        return repr([fault for _, fault in self._faults])

    def excuse(self, version: Version, test_id: str, finding: Finding) -> str | None:
        """Return the name of the fault whose symptom this finding is."""
        # A crash or warning is excused only by a symptom that is about it.
        evidence = without_guesses(finding.report) if finding.report else finding.message
        for file, fault in self._faults:
            try:
                if fault.concerns(version, test_id) and _search(fault.symptom, evidence):
                    return fault.name
            except TimeoutError:
                raise ZcbedError(
                    f"{file}: fault '{fault.name}': the symptom takes more than "
                    f"{_SEARCH_SECONDS} s to search for; does it repeat a repetition?"
                ) from None
        return None

    def of_memory_safety(self) -> set[str]:
        return {fault.name for _, fault in self._faults if fault.memory_safety}

    def vanished(self, version: Version, results: Sequence[Result]) -> list[str]:
        """A note for each fault whose tests ran, and all passed."""
        return [
            f"the known fault '{fault.name}' no longer shows"
            for _, fault in self._faults
            if not fault.checker
            and {r.outcome for r in results if fault.concerns(version, r.id)} - {"skip"} == {"pass"}
        ]

    def check_names(self, collected: Sequence[str], *, cells: bool) -> None:
        """Refuse a pattern that fits no test. With `cells`, `collected` has all of each test's."""
        by_function: dict[str, list[str]] = {name: [] for name in _tests_beside(collected)}
        for test_id in collected:
            by_function.setdefault(test_id.partition("[")[0], []).append(test_id)
        for file, fault in self._faults:
            for pattern in fault.tests:
                function = pattern.partition("[")[0]
                found = [ids for name, ids in by_function.items() if _names(function, name)]
                where = f"{file}: fault '{fault.name}'"
                if not found:
                    choices = {name.rpartition("::")[2] for name in by_function}
                    problem = str(unknown_name("test", function.rpartition("::")[2], choices))
                    raise ZcbedError(f"{where}: {problem.partition('; choose')[0]}")
                if cells and all(found) and not any(_names(pattern, i) for f in found for i in f):
                    raise ZcbedError(f"{where}: no cell of the test matches '{pattern}'")


def _tests_beside(collected: Sequence[str]) -> list[str]:
    """Those of the shipped suite and of the user's files, whether they are selected or not."""
    root = data_path("")
    files = {name: Path(name) for name in {test_id.partition("::")[0] for test_id in collected}}
    files |= {str(f.relative_to(root)): f for f in data_path("guest-tests").rglob("test_*.py")}
    return [
        f"{name}::{function.decode()}"
        for name, file in files.items()
        if file.is_file()
        for function in re.findall(rb"(?m)^def (test_\w+)", file.read_bytes())
    ]
