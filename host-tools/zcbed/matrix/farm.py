"""Have pytest-xdist run batches on local and remote workers."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from zcbed.errors import ZcbedError
from zcbed.kernel.model import Kernel, Progress
from zcbed.kernel.record import save_kernel
from zcbed.matrix.batch import Batch, CellReport
from zcbed.matrix.shipping import ship
from zcbed.plugin.session import hurry_workers, ignore_users_plugins, local_worker

Places = Mapping[str, str]
"""Where a worker has each kernel."""


def remote_spec(typed: str) -> str:
    """`[USER@]HOST`, or what xdist's --tx takes."""
    spec = typed if "=" in typed else f"ssh={typed}"
    return spec if "//python=" in spec else f"{spec}//python=python3"


class Farm:
    def __init__(self, jobs: int, remotes: Sequence[str], progress: Progress) -> None:
        self._jobs, self._remotes, self._progress = jobs, list(remotes), progress
        self._scratch = tempfile.TemporaryDirectory(prefix="zcbed-")
        self._workers: list[tuple[str, Places]] = []
        self.troubles: list[str] = []
        """Workers that were lost, or could not be used."""

    def muster(self, kernels: Mapping[str, Kernel]) -> int:
        """See that each worker that answers has these kernels, and return how many do."""
        self._workers = [(local_worker(), dict(self._describe_locally(kernels)))] * self._jobs
        for typed in list(self._remotes):
            try:
                places = ship(remote_spec(typed), kernels, self._progress)
                self._workers.append((remote_spec(typed), places))
            except ZcbedError as error:
                self._remotes.remove(typed)
                self._note(f"the worker {typed} cannot be used: {error}")
        return len(self._workers)

    def run(self, batches: Sequence[Batch], deliver: Callable[[int, CellReport], None]) -> None:
        """Call `deliver` with a batch's index for each cell. Ends early if a worker is lost."""
        workers = dict(enumerate(self._workers[: len(batches)]))
        alone = "env:PYTEST_DISABLE_PLUGIN_AUTOLOAD=1//env:PYTEST_ADDOPTS=//env:PYTEST_PLUGINS="
        words = [
            *("-p", "xdist.plugin", "-p", "zcbed.matrix.worker", "-p", "no:cacheprovider"),
            *("-p", "no:terminalprogress", "-p", "no:tmpdir", "--noconftest", "--assert=plain"),
            *(f"--config-file={os.devnull}", "--rootdir=/"),
            *("--dist=load", "--maxschedchunk=1", "--max-worker-restart=0"),
            *(f"--tx={spec}//id={index}//{alone}" for index, (spec, _) in workers.items()),
        ]
        ignore_users_plugins()
        places = {str(index): places for index, (_, places) in workers.items()}
        controller = _Controller(batches, places, deliver, self._note)
        pytest.main(words, plugins=[controller])
        if controller.stopped_by:
            raise controller.stopped_by

    def close(self) -> None:
        self._scratch.cleanup()

    def _describe_locally(self, kernels: Mapping[str, Kernel]) -> Iterator[tuple[str, str]]:
        for key, kernel in kernels.items():
            entry = Path(self._scratch.name, key)
            entry.mkdir(exist_ok=True)
            save_kernel(entry, kernel)
            yield key, str(entry)

    def _note(self, trouble: str) -> None:
        self.troubles.append(trouble)
        self._progress(trouble)


class _Controller:
    """A pytest plugin."""

    def __init__(
        self,
        batches: Sequence[Batch],
        places: Mapping[str, Places],
        deliver: Callable[[int, CellReport], None],
        note: Progress,
    ) -> None:
        self._batches = [(batch.kernel, pickle.dumps(batch)) for batch in batches]
        self._places, self._deliver, self._note = places, deliver, note
        self.stopped_by: BaseException | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        """xdist needs the terminal's options, but the matrix tells its own story."""
        self._config = config
        config.pluginmanager.unregister(name="terminalreporter")
        config.pluginmanager.unregister(name="terminaldistreporter")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput |= {"batches": self._batches, "kernels": self._places[node.gateway.id]}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if fields := getattr(report, "zcbed_cell", None):
            self._deliver(int(report.nodeid), CellReport(*fields))
        elif report.failed:
            cause = report.longreprtext if report.when == "call" else "its worker was lost"
            self._note(f"a batch was cut short: {cause}\n{report.capstderr[-2000:]}".strip())

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if excinfo.type is KeyboardInterrupt:
            self._stop(excinfo.value)

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> bool:
        if isinstance(excinfo.value, ZcbedError):
            self._stop(excinfo.value)
        else:
            self._note(f"the workers failed: {excinfo.exconly()}")
        return True

    def _stop(self, cause: BaseException) -> None:
        self.stopped_by = cause
        hurry_workers(self._config)
