"""Under pytest-xdist, the kernel is fetched or built once, and every worker boots that one."""

import pickle
from typing import Any

import pytest

from zcbed.plugin.testbed import Testbed
from zcbed.report.directory import make_directory

_KEY = "zcbed_kernel"


class Workers:
    def __init__(self, testbed: Testbed) -> None:
        self._testbed = testbed
        if pickled := getattr(testbed.config, "workerinput", {}).get(_KEY):
            testbed.refusal, testbed.kernel = pickle.loads(pickled)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        testbed, kernel = self._testbed, None
        if not testbed.active:
            return
        if not testbed.refusal:
            with testbed.refusing_bad_input():
                if testbed.options.out:
                    make_directory(testbed.options.out)
                kernel = testbed.kernel
        node.workerinput[_KEY] = pickle.dumps((testbed.refusal, kernel))
