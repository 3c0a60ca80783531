import os
from pathlib import Path

import pytest
from fake_kernels import commit, git, source_files, write

HELPERS = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "kernel")]


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A tiny source tree, with a cache of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(HELPERS))  # For the steps of a bisection.
    root = write(tmp_path / "my linux", source_files())
    git(root, "init", "-q")
    commit(root, "Base")
    return root
