"""Tests of the experimental series: the probe that skips them, and their fixtures."""

from collections.abc import Callable

import pytest

from zcbed.errors import unknown_name
from zcbed.kernel.shipped import PROPOSALS
from zcbed.plugin.testbed import TESTBED, boot_arguments_of, uses_testbed
from zcbed.proposals.splice_pair import DIRECT, RING, Pairing, require_splice_pair
from zcbed.proposals.zc_notification import require_zc_notification
from zcbed.zerocopy.flow import Flow
from zcbed.zerocopy.trial import Trial


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Probe whichever guest runs, so that a skip costs neither a path nor a boot."""
    if uses_testbed(item) and (marker := item.get_closest_marker("series")):
        for name in marker.args or [""]:
            if name not in PROPOSALS:
                raise unknown_name("series", str(name), PROPOSALS)
        lab = item.config.stash[TESTBED].lab
        guest = lab.current_guest or lab.guest(boot_arguments_of(item))
        if designs := [name for name in marker.args if name in (RING, DIRECT)]:
            require_splice_pair(guest, *designs)
        else:
            require_zc_notification(guest)


@pytest.fixture
def pairing(trial: Trial) -> Pairing:
    """The SOCKMAP program of the series splice-pair and splice-pair-direct, attached."""
    return Pairing(trial)


@pytest.fixture
def pair(pairing: Pairing, new_flow: Callable[..., Flow]) -> Flow:
    """A flow whose two sockets that program has paired."""
    flow = new_flow()
    pairing.expect_paired(flow)
    return flow
