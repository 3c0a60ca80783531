"""The state of one pytest run: its options, its kernel and its lab."""

import contextlib
import functools
import re
import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest

from zcbed.errors import ZcbedError
from zcbed.guest.checks import Checks
from zcbed.kernel.model import Kernel
from zcbed.kernel.resolve import resolve
from zcbed.net.lab import Lab, checked_machine
from zcbed.net.topology import Family, Protocol, Topology, load_topologies, shipped_names
from zcbed.options import SuiteOptions
from zcbed.report.known_faults import KnownFaults
from zcbed.zerocopy.trial import Trial

if TYPE_CHECKING:
    from zcbed.race.hold import CpuHold  # noqa: F401

CELL_FIXTURE, TESTBED_FIXTURE = "_zcbed_cell", "_zcbed_testbed"


@dataclass(frozen=True)
class Cell:
    topology: Topology
    protocol: Protocol | None = None
    family: Family | None = None

    def __str__(self) -> str:
        return "-".join(filter(None, (self.topology.name, self.protocol, self.family)))


def uses_testbed(item: pytest.Item) -> bool:
    return TESTBED_FIXTURE in getattr(item, "fixturenames", ())


def cell_of(item: pytest.Item) -> Cell | None:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    cell = parameters.get(CELL_FIXTURE)
    return cell if isinstance(cell, Cell) else None


def boot_arguments_of(item: pytest.Item) -> tuple[str, ...]:
    return tuple(argument for marker in item.iter_markers("boot") for argument in marker.args)


class Testbed:
    __test__ = False

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.active = config.option.kernel is not None or bool(config.option.topology)
        """Whether this run is zcbed's to judge. Collecting one of its tests makes it so."""
        self.refusal: ZcbedError | None = None
        """Why no test can run."""
        self.needed_topologies: list[Topology] = []
        self.trial: Trial | None = None
        self.check = Checks()
        self.started_lab: Lab | None = None
        self.worker: str | None = getattr(config, "workerinput", {}).get("workerid")
        """This process's name, if several share the run."""

    @functools.cached_property
    def options(self) -> SuiteOptions:
        return SuiteOptions.parsed(self.config.option)

    @functools.cached_property
    def topologies(self) -> dict[str, Topology]:
        options = self.options
        return load_topologies(options.real_topologies if options.topologies else shipped_names())

    @functools.cached_property
    def known_faults(self) -> KnownFaults:
        return KnownFaults(self.options.known_faults)

    @functools.cached_property
    def kernel(self) -> Kernel:
        return resolve(self.options.kernel, lambda text: print(f"zcbed: {text}", file=sys.stderr))

    @property
    def lab(self) -> Lab:
        if self.started_lab is None:
            options = self.options
            self.started_lab = Lab(
                self.kernel,
                checked_machine(options),
                self.needed_topologies,
                options.out,
                "-".join(filter(None, ("console", self.worker))),
            )
        return self.started_lab

    @contextlib.contextmanager
    def refusing_bad_input(self) -> Iterator[None]:
        """Keep the first complaint for the end of the run, where it is the only output."""
        try:
            yield
        except (ZcbedError, OSError) as error:
            self.active = True
            self.refusal = self.refusal or ZcbedError(str(error))

    def require_tests(self, session: pytest.Session) -> None:
        if not session.items:
            keyword = self.config.option.keyword
            limits = [f"-k '{keyword}'"] if keyword else []
            limits += (f"--topology {name}" for name in self.options.topologies)
            raise ZcbedError(f"no test matches {' '.join(limits) or 'the selection'}")

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        """An id or a -k that pytest cannot resolve is bad input like any other."""
        try:
            return (yield)
        except pytest.UsageError as error:
            if not self.active:
                raise
            problem = re.sub("^not found: ", "no test matches ", str(error.args[0]))
            self.refusal = self.refusal or ZcbedError(problem.partition("\n")[0])
            return True

    def close(self) -> None:
        if self.started_lab:
            self.started_lab.discard_guest()


CPU_HOLD = pytest.StashKey["CpuHold"]()
TESTBED = pytest.StashKey[Testbed]()
