import pytest
from fake_kernels import commit, git, source_files, write


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A tiny source tree, with a cache of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    root = write(tmp_path / "my linux", source_files())
    git(root, "init", "-q")
    commit(root, "Base")
    return root
