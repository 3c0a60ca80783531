"""The only place that starts pytest: once in a process, and apart from the user's pytest set-up.

A worker gets its plan and offers the tests that it has collected. It then gets the kernel, and
asks for one test after another. Orders are pickled, and answers are JSON.
"""

import base64
import contextlib
import dataclasses
import gc
import json
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pytest

from zcbed.engine.plan import Plan
from zcbed.errors import ZcbedError
from zcbed.kernel.record import saved_kernel
from zcbed.machine.virtme import qemu_version
from zcbed.plugin.judge import new_result
from zcbed.plugin.selection import full_id
from zcbed.plugin.testbed import TESTBED
from zcbed.resources import cached, data_path

ALONE = (
    *("-p", "zcbed.plugin", "-p", "no:terminal", "-p", "no:cacheprovider", "-c", os.devnull),
    # A message is part of a fingerprint, and pytest would cut it short unless $CI is set.
    *("-o", "truncation_limit_lines=0", "-o", "truncation_limit_chars=0"),
)


def serve(send: Callable[[bytes], object], receive: Callable[[], bytes]) -> None:
    gc.disable()  # Until the tests start, nothing is garbage.
    plan, name, send_files = pickle.loads(receive())
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for variable in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(variable, None)
    with contextlib.ExitStack() as stack:
        out = Path(stack.enter_context(tempfile.TemporaryDirectory())) if send_files else None
        worker, root = _Worker(plan, name, out, send, receive), data_path("")
        words = [f"--rootdir={root}", f"--confcutdir={root}", f"-k={plan.keyword or ''}"]
        try:
            # Hypothesis would leave a directory wherever zcbed is run.
            os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(_scratch("hypothesis"))
            words += map(_locate, plan.tests or [str(root / "guest-tests")])
            pytest.main([*ALONE, *words], [worker, *plan.plugins])
        except ZcbedError as error:
            worker.tell(refused=str(error))


class _Worker:
    """A pytest plugin."""

    def __init__(
        self,
        plan: Plan,
        name: str | None,
        scratch: Path | None,
        send: Callable[[bytes], object],
        receive: Callable[[], bytes],
    ) -> None:
        self._plan, self._name, self._scratch = plan, name, scratch
        self._send, self._receive = send, receive
        self._sent: dict[str, int] = {}
        self._failed = False

    def tell(self, **message: object) -> None:
        self._send(json.dumps(message).encode())

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        session.config.pluginmanager.unregister(name="zcbed.recorder")
        testbed = self._testbed = session.config.stash[TESTBED]
        plan = self._plan
        testbed.options = dataclasses.replace(plan.options, out=self._scratch or plan.options.out)
        testbed.active, testbed.worker = True, self._name
        assert plan.faults and plan.topologies is not None
        testbed.known_faults = plan.faults
        if plan.options.topologies:
            testbed.topologies = dict(plan.topologies)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        """Rewriting asserts is half of a collection, and pytest may not cache it beside a test."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "pycache_prefix", str(_scratch("bytecode")))
            patch.setattr(sys, "dont_write_bytecode", False)
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        try:
            report = yield
        except SystemExit:
            raise ZcbedError(f"cannot load {collector.name}: it calls sys.exit()") from None
        if report.failed:
            lines = report.longreprtext.splitlines()
            cause = [line[1:].strip() for line in lines if line.startswith("E ")] or lines[-3:]
            places = re.findall(r"(?m)^(\S.*\.py:\d+): in <module>", report.longreprtext)
            where = places[0] if places else report.nodeid or "a test file"
            raise ZcbedError("\n".join([f"cannot load {where}:", *cause]))
        return report

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._plan.only is not None:
            items[:] = [item for item in items if full_id(item) in self._plan.only]

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        testbed = self._testbed
        if testbed.refusal:
            raise testbed.refusal
        testbed.require_tests(session)
        items = {full_id(item): item for item in session.items}
        tests = [new_result(item).model_dump(exclude_defaults=True) for item in items.values()]
        if (kernel := self._ask(collected=tests)) is None:
            return True
        testbed.kernel = saved_kernel(Path(kernel)) if isinstance(kernel, str) else kernel
        qemu = qemu_version(testbed.kernel)
        testbed.lab.check_bootable()
        gc.freeze()  # The modules and the tests last as long as the process.
        gc.enable()
        item = items.get(self._ask(ready=qemu))
        while item and not session.shouldstop and not self._failed:
            # A test's teardown needs to know what the next one can use again.
            following = items.get(self._ask(next=True))
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
            item = following
        self.tell(done=True)
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failed |= report.failed and self._plan.stop_at_failure
        if entry := getattr(report, "zcbed_entry", None):
            names = entry.get("files", ()) if self._scratch else ()
            self.tell(entry=entry, appended={name: self._unsent_part(name) for name in names})

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> bool:
        expected = isinstance(excinfo.value, ZcbedError | OSError)
        with contextlib.suppress(OSError):  # Nobody may be listening any more.
            self.tell(refused=str(excinfo.value) if expected else excinfo.exconly())
        return True

    def _ask(self, **message: object) -> Any:
        self.tell(**message)
        return pickle.loads(self._receive())

    def _unsent_part(self, name: str) -> str:
        assert self._scratch
        with (self._scratch / name).open("rb") as file:
            file.seek(self._sent.get(name, 0))
            part = file.read()
            self._sent[name] = file.tell()
        return base64.b64encode(part).decode()


def _scratch(name: str) -> Path:
    return cached("python", name, lambda _: None)


def _locate(test: str) -> str:
    """Find a file of the user's, or else of the shipped suite, so that every id can be run."""
    name, separator, rest = test.partition("::")
    for base in (Path(), data_path(""), data_path("guest-tests")):
        if os.path.exists(base / name):
            return f"{(base / name).absolute()}{separator}{rest}"
    raise ZcbedError(f"there is no test file or directory '{name}'")


if __name__ == "__main__":
    with Connection(os.dup(0)) as connection, contextlib.suppress(EOFError, OSError):
        serve(connection.send_bytes, connection.recv_bytes)
