import pytest

from zcbed.guest.boot import MachineSpec
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve
from zcbed.net.lab import Lab
from zcbed.net.topology import load_topologies, shipped_names


@pytest.fixture(scope="session")
def new_lab():
    """Makes a lab for the shipped topologies, given the fields of a KernelRequest."""

    def make(*request):
        kernel = resolve(KernelRequest(*request), print)
        return Lab(kernel, MachineSpec(), load_topologies(shipped_names()).values())

    return make


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab() as shared:
        yield shared
