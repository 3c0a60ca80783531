import pytest
from fake_kernels import commit, git, source_files, write


@pytest.fixture(autouse=True)
def cache(request, tmp_path, monkeypatch):
    """An empty cache. Slow tests keep the user's, where the real workspace is."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/zcbed"


@pytest.fixture
def tree(tmp_path):
    root = write(tmp_path / "my linux", source_files())
    git(root, "init", "-q")
    commit(root, "Base")
    return root
