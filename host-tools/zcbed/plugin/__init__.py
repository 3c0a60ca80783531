"""The pytest plugin. It does nothing in a run that uses none of its fixtures and options."""

import sys

import pytest

from zcbed.options import declare_suite_options
from zcbed.plugin import fixtures
from zcbed.plugin.courier import Courier
from zcbed.plugin.judge import Judge
from zcbed.plugin.recorder import Recorder
from zcbed.plugin.selection import Selection
from zcbed.plugin.testbed import TESTBED, Testbed

_MARKERS = (
    "on(*topologies, protocol, family): the cells in which a test runs; see zcbed.testing.on",
    "boot(*arguments): run in a guest with these extra kernel arguments",
    "series(*names): a test of these experimental series, run only where one is asked for",
    "slow(unless_named=False): run only with --slow, or also if --topology is given",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("zcbed", "zerocopy testbed")
    declare_suite_options(group.addoption)


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    testbed = config.stash[TESTBED] = Testbed(config)
    config.add_cleanup(testbed.close)
    judge = Judge(testbed)
    for part in (fixtures, testbed, Selection(testbed), judge, Courier(testbed, judge)):
        config.pluginmanager.register(part)
    config.pluginmanager.register(Recorder(testbed), "zcbed.recorder")


def pytest_pycollect_makeitem(collector: pytest.Collector) -> None:
    """Fixtures with names like `ring` and `pair` stay out of runs that are not zcbed's."""
    config, plugins = collector.config, collector.config.pluginmanager
    wanted = "zcbed.testing" in sys.modules or config.stash[TESTBED].active
    if wanted and not plugins.has_plugin("zcbed.plugin.rings"):
        plugins.import_plugin("zcbed.plugin.rings")
        plugins.import_plugin("zcbed.plugin.series")
        plugins.import_plugin("zcbed.plugin.races")
        if not plugins.has_plugin("check"):
            plugins.register(fixtures.Recording())
