import sys
from pathlib import Path

import pytest

from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve

# The directories share their helper modules.
sys.path += [str(Path(__file__).with_name(name)) for name in ("kernel", "run", "verdict")]
sys.path.append(str(Path(__file__).parents[2] / "docs"))
pytest.register_assert_rewrite("commands")


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def _default_kernel_at_hand():
    """Or the first test to need it would see the lines of its download."""
    resolve(KernelRequest("debian:6.12"), print)
