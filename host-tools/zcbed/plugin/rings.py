"""The fixtures of docs/vhost.md and docs/interfaces.md."""

import functools

import pytest

from zcbed.interfaces.uring import Ring
from zcbed.interfaces.uring_sends import OPERATIONS
from zcbed.plugin.testbed import Testbed, boot_arguments_of
from zcbed.vhost.host import ZEROCOPY_ON, VhostHost
from zcbed.vhost.nested import nested_guest
from zcbed.vhost.network import BackendKind
from zcbed.zerocopy.trial import Trial


@pytest.fixture(params=["tap", "macvtap"])
def backend_kind(request: pytest.FixtureRequest) -> object:
    """Each kind of vhost-net backend in turn."""
    return request.param


@pytest.fixture
def zerocopy(request: pytest.FixtureRequest) -> bool:
    """Whether the guest was booted with experimental_zcopytx=1."""
    return ZEROCOPY_ON in boot_arguments_of(request.node)


@pytest.fixture
def vhost(trial: Trial, backend_kind: BackendKind, zerocopy: bool) -> VhostHost:
    """Makes rings, backends and holds, and audits them afterwards."""
    return VhostHost(trial, backend_kind, zerocopy=zerocopy)


@pytest.fixture
def ring(vhost: VhostHost) -> object:
    """A ring of 256 descriptors on a newly opened /dev/vhost-net."""
    return vhost.ring()


@pytest.fixture
def boot_nested(_zcbed_testbed: Testbed, zerocopy: bool) -> object:
    """Boots a vhost host of the test's own, with a guest inside it, for a `with` block."""
    return functools.partial(nested_guest, _zcbed_testbed.lab, _zcbed_testbed.check, zerocopy)


@pytest.fixture
def uring(trial: Trial) -> Ring:
    """An io_uring instance with its ledger."""
    return Ring(trial)


@pytest.fixture(params=OPERATIONS)
def operation(request: pytest.FixtureRequest) -> object:
    """SEND_ZC, SENDMSG_ZC and SEND_ZC from a registered buffer, in turn."""
    return request.param
