"""The fixtures. docs/writing-tests.md describes what they offer."""

import functools
from collections.abc import Callable

import pytest

from zcbed.guest.checks import Checks
from zcbed.guest.guest import Guest
from zcbed.kernel.model import Kernel
from zcbed.net.path import NetworkPath
from zcbed.net.topology import Topology
from zcbed.plugin.testbed import TESTBED, Cell, Testbed, boot_arguments_of, cell_of
from zcbed.zerocopy.flow import Flow
from zcbed.zerocopy.trial import Trial


@pytest.fixture(scope="session")
def _zcbed_testbed(pytestconfig: pytest.Config) -> Testbed:
    return pytestconfig.stash[TESTBED]


@pytest.fixture
def _zcbed_cell(request: pytest.FixtureRequest, _zcbed_testbed: Testbed) -> Cell:
    assert isinstance(request.param, Cell)
    return request.param


@pytest.fixture(scope="session")
def kernel(_zcbed_testbed: Testbed) -> Kernel:
    """The kernel under test."""
    return _zcbed_testbed.kernel


@pytest.fixture
def topology(_zcbed_cell: Cell) -> Topology:
    """Each selected topology in turn."""
    return _zcbed_cell.topology


@pytest.fixture
def cell(_zcbed_cell: Cell) -> Cell:
    """Each combination of topology, protocol and family in turn."""
    return _zcbed_cell


@pytest.fixture
def trial(request: pytest.FixtureRequest, _zcbed_testbed: Testbed) -> Trial:
    """Owns what the test makes in the guest, and audits it afterwards."""
    lab, arguments = _zcbed_testbed.lab, boot_arguments_of(request.node)
    chosen = cell_of(request.node)
    path = lab.path(chosen.topology, arguments) if chosen else None
    _zcbed_testbed.trial = Trial(lab.guest(arguments), path, _zcbed_testbed.check)
    return _zcbed_testbed.trial


@pytest.fixture
def guest(trial: Trial) -> Guest:
    """A running guest, shared with other tests for as long as it stays healthy."""
    return trial.guest


@pytest.fixture
def path(trial: Trial, topology: Topology) -> NetworkPath:
    """The topology, set up in the guest."""
    return trial.path


@pytest.fixture
def own_path(_zcbed_testbed: Testbed) -> None:
    """Named before `path` or `flow`, it has their path built anew."""
    _zcbed_testbed.lab.discard_path()


@pytest.fixture
def new_flow(trial: Trial, cell: Cell) -> Callable[..., Flow]:
    """Makes flows of the cell's protocol and family; takes the options of `Trial.flow`."""
    assert cell.protocol and cell.family
    return functools.partial(trial.flow, cell.protocol, cell.family)


@pytest.fixture
def flow(new_flow: Callable[..., Flow]) -> Flow:
    """A connected socket with SO_ZEROCOPY, and its peer."""
    return new_flow()


class Recording:
    """Apart from the others, since a user may have pytest-check's fixture of this name."""

    @pytest.fixture
    def check(self, _zcbed_testbed: Testbed) -> Checks:
        """Records failures, so that the test goes on to its later checks."""
        return _zcbed_testbed.check
