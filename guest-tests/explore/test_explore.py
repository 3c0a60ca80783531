"""A short, seeded run of what `zcbed explore` does at length."""

import functools

import pytest

from zcbed.testing import on
from zcbed.zerocopy.trial import Trial


@on("virtio", "loopback", family="ipv6")
def test_random_walks_keep_the_contract(path, cell):
    """No sequence of sends, holds, rewrites, drops, options and closes breaks the contract."""
    from zcbed.explore.search import search  # Hypothesis is slow to import.

    new_trial = functools.partial(Trial, path.guest, path)
    outcome = search(new_trial, cell.protocol, cell.family, seed=1, walks=10, shrink=False)
    if failure := outcome.shortest:
        pytest.fail("\n    ".join([failure.what, *failure.steps]))
    assert outcome.steps > 2 * outcome.walks > 0
