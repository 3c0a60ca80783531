"""A short, seeded run of what `zcbed explore` does at length."""

import pytest

from zcbed.testing import explore, on


@on("virtio", "loopback", family="ipv6")
def test_random_walks_keep_the_contract(path, cell):
    """No sequence of sends, holds, rewrites, drops, options and closes breaks the contract."""
    outcome = explore(path, cell.protocol, cell.family, seed=1, walks=10)
    if failure := outcome.shortest:
        pytest.fail("\n    ".join([failure.what, *failure.steps]))
    assert outcome.steps > 2 * outcome.walks > 0
