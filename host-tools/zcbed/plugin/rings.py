"""The fixtures of docs/vhost.md and docs/interfaces.md.

Every pytest run loads this module, so each fixture imports its driver only when it is used.
"""

import functools
from typing import Any

import pytest

from zcbed.plugin.testbed import Testbed, boot_arguments_of
from zcbed.zerocopy.trial import Trial


@pytest.fixture(params=["tap", "macvtap"])
def backend_kind(request: pytest.FixtureRequest) -> object:
    """Each kind of vhost-net backend in turn."""
    return request.param


@pytest.fixture
def zerocopy(request: pytest.FixtureRequest) -> bool:
    """Whether the guest was booted with experimental_zcopytx=1."""
    from zcbed.vhost.host import ZEROCOPY_ON

    return ZEROCOPY_ON in boot_arguments_of(request.node)


@pytest.fixture
def vhost(trial: Trial, backend_kind: Any, zerocopy: bool) -> object:
    """Makes rings, backends and holds, and audits them afterwards."""
    from zcbed.vhost.host import VhostHost

    return VhostHost(trial, backend_kind, zerocopy=zerocopy)


@pytest.fixture
def ring(vhost: Any) -> object:
    """A ring of 256 descriptors on a newly opened /dev/vhost-net."""
    return vhost.ring()


@pytest.fixture
def boot_nested(_zcbed_testbed: Testbed, zerocopy: bool) -> object:
    """Boots a vhost host of the test's own, with a guest inside it, for a `with` block."""
    from zcbed.vhost.nested import nested_guest

    return functools.partial(nested_guest, _zcbed_testbed.lab, _zcbed_testbed.check, zerocopy)


@pytest.fixture
def uring(trial: Trial) -> object:
    """An io_uring instance with its ledger."""
    from zcbed.interfaces.uring import Ring

    return Ring(trial)


@pytest.fixture(params=["send", "sendmsg", "fixed"])
def operation(request: pytest.FixtureRequest) -> object:
    """SEND_ZC, SENDMSG_ZC and SEND_ZC from a registered buffer, in turn."""
    return request.param
