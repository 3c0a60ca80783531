"""The fixtures of tests with two CPUs. See docs/races.md."""

import os
import shlex
from collections.abc import Iterator

import pytest

from zcbed.errors import ZcbedError
from zcbed.guest.checks import Checks
from zcbed.options import RaceOptions
from zcbed.plugin.judge import RESULT
from zcbed.plugin.testbed import CPU_HOLD, Cell, Testbed
from zcbed.race.cpus import TWO_CPUS, Cpus
from zcbed.race.hold import CpuHold
from zcbed.race.stage import Stage
from zcbed.race.vhost import RacedVring
from zcbed.vhost.host import VhostHost
from zcbed.zerocopy.trial import Trial


def pytest_itemcollected(item: pytest.Item) -> None:
    if "cpus" in getattr(item, "fixturenames", ()):
        item.add_marker(pytest.mark.boot(*TWO_CPUS), append=False)  # The test's own come later.


@pytest.fixture
def cpus(trial: Trial, _zcbed_testbed: Testbed) -> Cpus:
    """Runs two operations at once, each on a CPU of its own."""
    if len(os.sched_getaffinity(0)) == 1:
        _zcbed_testbed.lab.note(
            "the host has one CPU: holds work as ever, but a flood's threads only take turns"
        )
    return trial.audited(Cpus(trial.guest))


@pytest.fixture
def cpu_hold(
    request: pytest.FixtureRequest, cpus: Cpus, check: Checks, _zcbed_testbed: Testbed
) -> Iterator[CpuHold]:
    """Gives a turn for each point at which one of two operations can be held."""
    item, options = request.node, _zcbed_testbed.options
    result, races = item.stash[RESULT], options.races
    # Beside the rest of the suite, its own few races stay whole.
    if races is None or not (races.alone or item.get_closest_marker("slow")):
        races = RaceOptions()
    command = shlex.join(["zcbed", "race", *options.machine_arguments(), result.id])
    hold = item.stash[CPU_HOLD] = CpuHold(cpus, check, races, command)
    try:
        hold.check_functions()
    except ZcbedError:
        request.session.shouldstop = "a function cannot be raced"
        raise
    yield hold
    result.reach = hold.reach()


@pytest.fixture
def stage(trial: Trial, cpus: Cpus, cell: Cell) -> Stage:
    """What the raced sockets of the cell's protocol and family share."""
    assert cell.protocol and cell.family
    return Stage(trial, cpus, cell.protocol, cell.family)


@pytest.fixture
def vring(trial: Trial, vhost: VhostHost, cpus: Cpus) -> RacedVring:
    """A transmit ring of vhost-net, to be entered in each turn."""
    return RacedVring(trial, vhost, cpus)
