import pytest

from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve


@pytest.fixture(scope="session")
def debian():
    """The default kernel, fetched before a test looks at what a run prints."""
    return resolve(KernelRequest(), print)
