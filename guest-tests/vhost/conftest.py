import functools

import pytest

from zcbed.plugin.testbed import boot_arguments_of
from zcbed.vhost.bench import ZEROCOPY_ON, Bench, check_mode
from zcbed.vhost.nested import nested_guest


@pytest.fixture(params=["tap", "macvtap"])
def backend_kind(request):
    return request.param


@pytest.fixture
def zerocopy(request):
    """Whether the guest was booted with experimental_zcopytx=1."""
    return ZEROCOPY_ON in boot_arguments_of(request.node)


@pytest.fixture
def vhost(trial, backend_kind, zerocopy):
    """Makes rings, backends and holds, and audits them afterwards."""
    check_mode(trial.guest, zerocopy=zerocopy)
    return trial.audited(Bench(trial, backend_kind))


@pytest.fixture
def ring(vhost):
    """A ring of 256 descriptors on a newly opened /dev/vhost-net."""
    return vhost.ring()


@pytest.fixture
def boot_nested(_zcbed_testbed, zerocopy):
    """Boots a vhost host of the test's own, with a guest inside it, for a `with` block."""
    return functools.partial(nested_guest, _zcbed_testbed.lab, zerocopy=zerocopy)
