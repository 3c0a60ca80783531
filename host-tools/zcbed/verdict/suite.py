"""A selection of tests, and running it on one kernel after another."""

import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.model import KernelRequest, Progress
from zcbed.options import SuiteOptions
from zcbed.report.comparison import Comparison, compare_runs
from zcbed.report.directory import make_directory, remove_earlier_run
from zcbed.report.model import RESULTS_FILE, Run
from zcbed.report.runset import load_run
from zcbed.tools import dying_with_parent

_PROGRESS_LINE = re.compile(r"[.FEsx]+ *\[ *\d+%\]")


@dataclass(frozen=True)
class Subject:
    """A kernel to test, and the directory for its results."""

    request: KernelRequest
    directory: Path

    @property
    def again(self) -> "Subject":
        return replace(self, directory=self.directory.with_name(f"{self.directory.name}-repeat"))


@dataclass(frozen=True)
class Suite:
    options: SuiteOptions
    keyword: str | None = None
    tests: tuple[str, ...] = ()
    stop_at_failure: bool = False

    def only(self, ids: Iterable[str]) -> "Suite":
        return replace(self, keyword=None, tests=tuple(ids))

    def check_selection(self) -> None:
        """Refuse a typo now, rather than after a build."""
        status, output = self._execute(replace(self.options, out=None), lambda _: None, "--list")
        if status:
            raise _refusal(output)

    def run(self, subject: Subject, progress: Progress) -> Run:
        directory = subject.directory
        make_directory(directory)
        remove_earlier_run(directory)
        (directory / RESULTS_FILE).unlink(missing_ok=True)  # Even a damaged one.
        options = replace(self.options, kernel=subject.request, out=directory)
        _, output = self._execute(options, progress)
        if not (directory / RESULTS_FILE).exists():
            raise _refusal(output)
        return load_run(directory)

    def confirm(
        self, first: Comparison, before: Subject, after: Subject, progress: Progress
    ) -> Comparison:
        """Repeat what regressed, on both kernels: either one may have had a stroke of luck."""

        def repeat(suite: Suite) -> Comparison:
            runs = [suite.run(subject.again, progress) for subject in (before, after)]
            for run, earlier in zip(runs, (first.before, first.after), strict=True):
                if run.kernel.fingerprint != earlier.kernel.fingerprint:
                    raise ZcbedError(f"{run.kernel.spec} or a patch changed while it was tested")
            return first.confirmed_by(compare_runs(*runs))

        suspects = [change.id for change in first.of_kind("regressed")]
        if not suspects:
            return first
        progress(f"repeating what regressed ({len(suspects)}) on both kernels")
        second = repeat(self.only(suspects))
        if second.of_kind("regressed") or len(suspects) == len(first.changes):
            return second
        progress("repeating all tests, since the failure may need those before it")
        return repeat(self)

    def _execute(self, options: SuiteOptions, progress: Progress, *extra: str) -> tuple[int, str]:
        """pytest can run only once in a process."""
        words = [*options.arguments(), *extra, *[f"-k={self.keyword}"] * bool(self.keyword)]
        words += ["-x"] * self.stop_at_failure
        lines = []
        with subprocess.Popen(
            python_command("zcbed", "run", *words, *self.tests),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process:
            try:
                for line in process.stdout or ():
                    lines.append(line)
                    if _PROGRESS_LINE.match(line):
                        progress(line.rstrip())
            except BaseException:
                process.kill()
                raise
        return process.returncode, "".join(lines)


def python_command(module: str, *arguments: str) -> list[str]:
    """A command that runs one of our modules, and ends with its parent however that ends."""
    return [*dying_with_parent(), sys.executable, "-P", "-m", module, *arguments]


def _refusal(output: str) -> ZcbedError:
    return ZcbedError(f"\n{output}".rpartition("\nzcbed: ")[2].strip()[-2000:] or "the run died")
