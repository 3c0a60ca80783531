import pytest

from zcbed.interfaces.uring import OPERATIONS, Ring


@pytest.fixture
def ring(trial):
    """An io_uring instance with its ledger."""
    return Ring(trial)


@pytest.fixture(params=OPERATIONS)
def operation(request):
    """SEND_ZC, SENDMSG_ZC and SEND_ZC from a registered buffer, in turn."""
    return request.param
