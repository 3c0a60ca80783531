"""The pytest plugin of an xdist worker, whose items are batches."""

import os
import pickle
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

import pytest

from zcbed.verdict.suite import python_command


class BatchItem(pytest.Item):
    def __init__(self, *, pickled: bytes, kernel: str, **others: Any) -> None:
        super().__init__(**others)
        self._pickled, self._kernel = pickled, kernel

    def runtest(self) -> None:
        """Send each cell home at once, so that losing this worker loses no finished cell."""
        for fields in self._cell_reports():
            report = pytest.TestReport(self.nodeid, self.location, {}, "passed", None, "call")
            report.__dict__["zcbed_cell"] = fields
            self.ihook.pytest_runtest_logreport(report=report)

    def _cell_reports(self) -> Iterator[tuple[Any, ...]]:
        """The suite is a pytest session of its own, and so needs a process of its own."""
        reading, writing = os.pipe()
        with tempfile.TemporaryFile() as batch, open(reading, "rb") as reports:
            batch.write(self._pickled)
            batch.seek(0)
            command = python_command("zcbed.matrix.batch", self._kernel, str(writing))
            with subprocess.Popen(command, stdin=batch, pass_fds=[writing]) as process:
                os.close(writing)
                try:
                    while reports.peek(1):
                        yield pickle.load(reports)
                except BaseException:
                    process.kill()
                    raise
        if process.returncode:
            pytest.fail(f"the batch ended with status {process.returncode}", pytrace=False)


def pytest_collection(session: pytest.Session) -> bool | None:
    order = getattr(session.config, "workerinput", None)
    if order is None:
        return None
    session.items = [
        BatchItem.from_parent(
            session,
            name=str(index),
            nodeid=str(index),
            pickled=pickled,
            kernel=order["kernels"][key],
        )
        for index, (key, pickled) in enumerate(order["batches"])
    ]
    session.testscollected = len(session.items)
    session.ihook.pytest_collection_finish(session=session)
    return True
