import functools

import pytest

from zcbed.plugin.testbed import boot_arguments_of
from zcbed.proposals.splice_pair import Pairing, require_splice_pair
from zcbed.proposals.zc_notification import TYPES, Mailbox, require_zc_notification


@pytest.fixture(autouse=True)
def _feature(request, _zcbed_testbed):
    """Probe whichever guest runs, so that a skip costs neither a path nor a boot."""
    lab = _zcbed_testbed.lab
    require = require_splice_pair if "splice_pair" in request.path.name else require_zc_notification
    require(lab.current_guest or lab.guest(boot_arguments_of(request.node)))


@pytest.fixture(params=TYPES)
def variant(request):
    """The array inside the control message, and the array that it points to, in turn."""
    return request.param


@pytest.fixture
def new_mailbox(trial, flow, variant):
    """Makes arrays for the flow's completions; takes the options of `Mailbox`."""
    return functools.partial(Mailbox, trial, flow, variant)


@pytest.fixture
def mailbox(new_mailbox):
    return new_mailbox()


@pytest.fixture
def pairing(trial):
    """The SOCKMAP program, attached."""
    return Pairing(trial)


@pytest.fixture
def pair(pairing, new_flow):
    """A flow whose two sockets the program has paired."""
    flow = new_flow()
    pairing.expect_paired()
    return flow
