"""The ways in which people clone Linux."""

import re
import shlex
import shutil
import subprocess

import pytest
from fake_kernels import commit, git, kernel, snapshot

from zcbed.errors import ZcbedError
from zcbed.kernel.clone import require_history
from zcbed.kernel.source import local_tree


@pytest.fixture
def clone(tree, tmp_path):
    """Of a history with the tag v6.1 and the branch `side` at its first commit."""
    git(tree, "tag", "v6.1")
    git(tree, "branch", "side")
    for name in ("second", "third"):
        commit(tree, name, {"net/other.c": f"int {name};\n"})
    git(tree, "config", "uploadpack.allowFilter", "true")
    git(tree, "config", "uploadpack.allowAnySHA1InWant", "true")

    def make(options):
        origin = tree if "--shared" in options else tree.as_uri()
        git(tmp_path, "clone", "-q", *options.split(), origin, "a clone")
        return tmp_path / "a clone"

    return make


@pytest.mark.parametrize(
    ("options", "revision", "symbol"),
    [
        ("--depth=1", "", b"third"),
        ("--bare", "", b"third"),
        ("--no-checkout", "", b"third"),
        ("--shared", "@HEAD~1", b"second"),
        ("--filter=blob:none", "@HEAD~1", b"second"),
        ("--filter=tree:0", "@HEAD~1", b"second"),
        ("--filter=blob:none --sparse --depth=1", "", b"third"),
    ],
)
def test_clone_is_built_and_only_read(clone, options, revision, symbol):
    directory = clone(options)
    before = snapshot(directory)
    assert symbol in kernel(f"{directory}{revision}").vmlinux.read_bytes()
    assert snapshot(directory) == before


def test_partial_clone_without_its_remote(clone, tree):
    directory = clone("--filter=blob:none")
    shutil.rmtree(tree)
    assert local_tree(directory, None, print).commit
    with pytest.raises(ZcbedError, match="is a partial clone, and lacks files of"):
        kernel(f"{directory}@HEAD~1")


@pytest.mark.parametrize(
    ("options", "revision"),
    [
        *(
            ("--depth=1", name)
            for name in ("HEAD~2", "v6.1", "side", "origin/side", "{}", "{:.12}")
        ),
        ("--no-tags", "v6.1"),
        ("--single-branch", "side"),
    ],
)
def test_the_remedy_for_a_missing_commit_works(clone, tree, options, revision):
    directory, first = clone(options), git(tree, "rev-parse", "side").strip()
    with pytest.raises(ZcbedError, match="has no commit") as caught:
        local_tree(directory, revision.format(first), print)
    assert ("shallow" in str(caught.value)) == ("depth" in options)
    remedy = re.search("`(.*)`", str(caught.value))[1].replace("=N", "=2")
    subprocess.run(shlex.split(remedy), check=True)
    assert local_tree(directory, revision.format(first), print).commit == first


def test_branch_that_only_the_remote_has(clone):
    with pytest.raises(ZcbedError, match="did you mean 'origin/side'"):
        kernel(f"{clone('')}@side")


def test_bisection_needs_the_commits_between_its_ends(clone):
    directory = clone("--depth=2")
    git(directory, "fetch", "--depth=1", "origin", "tag", "v6.1")
    require_history(directory, "HEAD~1", "HEAD")
    with pytest.raises(ZcbedError, match=r"shallow clone.*fetch --unshallow"):
        require_history(directory, "v6.1", "HEAD")
