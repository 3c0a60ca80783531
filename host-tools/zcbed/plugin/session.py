"""Running pytest on the suite, apart from the user's pytest set-up. Once in a process."""

import os
import re
import shlex
import sys
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from zcbed.errors import KernelFailure, ZcbedError
from zcbed.options import SuiteOptions
from zcbed.plugin.testbed import TESTBED
from zcbed.report.text import printable
from zcbed.resources import cached, data_path
from zcbed.tools import dying_with_parent

JOBS_LIMIT = 256
SILENT = ("-p", "no:terminal")


def run_tests(
    options: SuiteOptions,
    keyword: str | None,
    tests: Sequence[str],
    flags: Sequence[str],
    plugins: Sequence[object] = (),
) -> int:
    """Return the exit status, or raise what kept the tests from running."""
    return _session(options, keyword, tests, flags, plugins)[0]


def collect_tests(
    options: SuiteOptions, keyword: str | None, tests: Sequence[str]
) -> list[pytest.Item]:
    return _session(options, keyword, tests, (*SILENT, "--collect-only"), ())[1]


def parallel(jobs: int) -> list[str]:
    """The flags for so many guests at once. Each worker gets a stretch of the sorted tests."""
    workers = ["--dist=worksteal", "--max-worker-restart=0", f"--tx={jobs}*{local_worker()}"]
    return ["-p", "xdist.plugin", *workers] if jobs > 1 else []


def local_worker() -> str:
    """As xdist's --tx takes it."""
    return f"popen//python={shlex.join([*dying_with_parent(), sys.executable, '-P'])}"


def hurry_workers(config: pytest.Config) -> None:
    """After an interruption, xdist would give its workers ten seconds to finish."""
    session: Any = config.pluginmanager.get_plugin("dsession")
    if session and session.nodemanager:
        session.nodemanager.EXIT_TIMEOUT = 0.5


def ignore_users_plugins() -> None:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)


def _session(
    options: SuiteOptions,
    keyword: str | None,
    tests: Sequence[str],
    flags: Sequence[str],
    plugins: Sequence[object],
) -> tuple[int, list[pytest.Item]]:
    words = [
        *("-p", "zcbed.plugin", "-W", "ignore::pytest.PytestAssertRewriteWarning"),
        *("-p", __name__, "-p", "no:cacheprovider", "-c", os.devnull),
        *(f"--rootdir={data_path('')}", f"--confcutdir={data_path('')}"),
        *_joined(options.arguments()),
        *flags,
        *[f"-k={keyword}"] * bool(keyword),
        *map(_locate, tests or [str(data_path("guest-tests"))]),
    ]
    ignore_users_plugins()
    # Hypothesis would leave a directory wherever zcbed is run.
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(_scratch("hypothesis"))
    front = _Front()
    status = min(int(pytest.main(words, plugins=[front, *plugins])), 2)
    if front.problem:
        raise (KernelFailure if status == 1 else ZcbedError)(printable(front.problem))
    return status, front.items


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, object, object]:
    """Rewriting asserts is half of a collection, and pytest may not cache it beside a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "pycache_prefix", str(_scratch("bytecode")))
        patch.setattr(sys, "dont_write_bytecode", False)
        return (yield)


class _Front:
    """Keeps as one message what pytest would say with a traceback, or hide for `--tb=no`."""

    def __init__(self) -> None:
        self.problem: str | None = None
        self.items: list[pytest.Item] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and not self.problem:
            lines = report.longreprtext.splitlines()
            cause = [line[1:].strip() for line in lines if line.startswith("E ")] or lines[-3:]
            places = re.findall(r"(?m)^(\S.*\.py:\d+): in <module>", report.longreprtext)
            where = places[0] if places else report.nodeid or "a test file"
            self.problem = "\n".join([f"cannot load {where}:", *cause])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            ran = yield
        except KeyboardInterrupt as stop:  # pytest stops a session with one, too.
            hurry_workers(session.config)
            if not session.shouldstop and type(stop) is KeyboardInterrupt:
                self.problem = self.problem or "interrupted"
            return True
        self.items = session.items
        return ran

    @pytest.hookimpl(tryfirst=True)
    def pytest_unconfigure(self, config: pytest.Config) -> None:
        testbed = config.stash[TESTBED]
        if testbed.refusal:
            self.problem, testbed.refusal = self.problem or str(testbed.refusal), None


def _scratch(name: str) -> Path:
    return cached("python", name, lambda _: None)


def _joined(words: list[str]) -> list[str]:
    """Write `--option=value`, or pytest would look for its root directory around the value."""
    joined: list[str] = []
    for word in words:
        if word.startswith("--"):
            joined.append(word)
        else:
            joined[-1] += f"={word}"
    return joined


def _locate(test: str) -> str:
    """Find a file of the user's, or else of the shipped suite, so that every id can be run."""
    name, separator, rest = test.partition("::")
    for base in (Path(), data_path(""), data_path("guest-tests")):
        if os.path.exists(base / name):
            return f"{(base / name).absolute()}{separator}{rest}"
    raise ZcbedError(f"there is no test file or directory '{name}'")
