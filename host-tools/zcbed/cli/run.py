"""Boot a kernel and test it against the zerocopy contract."""

import argparse
import os
import re
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from zcbed.cli.options import progress
from zcbed.errors import ZcbedError
from zcbed.net.topology import load_topologies
from zcbed.options import (
    SuiteOptions,
    declare_kernel_options,
    declare_machine_options,
    declare_suite_options,
)
from zcbed.plugin.selection import full_id
from zcbed.plugin.testbed import TESTBED
from zcbed.report.text import printable
from zcbed.resources import cached, data_path

INTERMIXED = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    declare_kernel_options(parser.add_argument)
    declare_machine_options(parser.add_argument)
    declare_suite_options(parser.add_argument, "--strict")
    parser.add_argument("-k", dest="keyword", metavar="EXPR", help="select tests, as pytest does")
    parser.add_argument("-x", dest="stop", action="store_true", help="stop at the first failure")
    parser.add_argument("-v", dest="verbose", action="store_true", help="name each test")
    parser.add_argument("--list", action="store_true", help="list the tests and boot nothing")
    parser.add_argument(
        "tests", nargs="*", metavar="TEST_PATH", help="files, directories or ids (default: all)"
    )


def execute(args: argparse.Namespace) -> int:
    options = SuiteOptions.parsed(args)
    load_topologies(options.topologies)
    terse = ("--tb=no", "-rN", "--no-header", "-v" if args.verbose else "-qq")
    words = [
        *("-p", "zcbed.plugin", "-W", "ignore::pytest.PytestAssertRewriteWarning"),
        *("-p", "no:cacheprovider", "-c", os.devnull),
        *(f"--rootdir={data_path('')}", f"--confcutdir={data_path('')}"),
        *_joined(options.arguments()),
        *(("-p", "no:terminal", "--collect-only") if args.list else terse),
        *[f"-k={args.keyword}"] * bool(args.keyword),
        *["-x"] * args.stop,
        *map(_locate, args.tests or [str(data_path("guest-tests"))]),
    ]
    # The verdict must not depend on the user's pytest set-up.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    # Hypothesis would leave a directory wherever zcbed is run.
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(_scratch("hypothesis"))
    front = _Front()
    status = min(int(pytest.main(words, plugins=[front])), 2)
    if front.problem:
        progress(printable(front.problem))
        return status or 2
    return status


class _Front:
    """Says in one message what pytest would say with a traceback, or hide for `--tb=no`."""

    def __init__(self) -> None:
        self.problem: str | None = None
        self._bytecode = _scratch("bytecode")

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        """Rewriting asserts is half of a collection, and pytest may not cache it beside a test."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "pycache_prefix", str(self._bytecode))
            patch.setattr(sys, "dont_write_bytecode", False)
            return (yield)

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
        except KeyboardInterrupt:  # pytest stops a session with one, too.
            if not session.shouldstop:
                self.problem = self.problem or "interrupted"
            return True
        if session.config.option.collectonly and not session.config.stash[TESTBED].refusal:
            print("\n".join(map(full_id, session.items)), flush=True)
        return ran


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
