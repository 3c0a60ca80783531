import sys
from pathlib import Path

import pytest

from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve

pytest.register_assert_rewrite("commands")
sys.path.append(str(Path(__file__).parents[1] / "kernel"))


@pytest.fixture(scope="session")
def debian():
    """The default kernel, fetched before a test looks at what a run prints."""
    return resolve(KernelRequest(), print)


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
