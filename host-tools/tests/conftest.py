import sys
from pathlib import Path

import pytest

# The directories share their helper modules.
sys.path += [str(Path(__file__).with_name(name)) for name in ("kernel", "run", "verdict")]
pytest.register_assert_rewrite("commands")


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
