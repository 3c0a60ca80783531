"""Kernel sources: a directory as it is now, a revision of it, or Debian's."""

import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.clone import NoSuchCommit, complete, find_commit
from zcbed.kernel.debian import debian_source
from zcbed.kernel.git import Checkout, Store, create_store, git, split_paths
from zcbed.kernel.model import Progress
from zcbed.kernel.record import FORMAT
from zcbed.kernel.spec import is_repository
from zcbed.resources import cached, digest
from zcbed.tools import run_tool

_SOURCE_NAME = re.compile(r"(.*/)?((Makefile|Kbuild|Kconfig)[^/]*|[^/]+\.(c|h|S|rs))")


@dataclass(frozen=True)
class Source:
    name: str
    """Sources with one name share their workspaces."""
    store: Store
    tree: str
    commit: str | None = None
    committed_tree: str | None = None
    """The commit's tree, if uncommitted changes set `tree` apart from it."""


def debian_tree(series: str, progress: Progress) -> Source:
    def keep(tarball: Path, entry: Path) -> None:
        progress(f"unpacking {tarball.name}")
        files = tarball.with_name("files")
        files.mkdir()
        run_tool(["tar", "-xf", tarball, "-C", files, "--strip-components=1", "--no-same-owner"])
        create_store(entry)
        checkout = Checkout(Store(entry), files, tarball.with_name("index"))
        tree = checkout.record(split_paths(checkout.git("ls-files", "-z", "--others")))
        (entry / "tree").write_text(tree)

    entry = debian_source(series, progress, keep)
    return Source(f"debian-{series}", Store(entry), (entry / "tree").read_text())


def local_tree(directory: Path, revision: str | None, progress: Progress) -> Source:
    """A revision of the repository at `directory`, or with None its files as they are."""
    if not is_repository(directory):
        if revision is not None:
            raise ZcbedError(f"{directory} is not a git repository, so it has no '{revision}'")
        return _plain_directory(directory, progress)

    query = ("rev-parse", "--path-format=absolute", "--git-common-dir", "--show-object-format")
    common, object_format = git(*query, cwd=directory).splitlines()
    # All worktrees of a repository share a name, and so build incrementally after each other.
    repository = Path(common)
    name = _name(repository.parent if repository.name == ".git" else repository)
    entry = cached("sources", name, lambda entry: create_store(entry, object_format))
    store = Store(entry, borrowed=repository / "objects")
    try:
        commit = find_commit(directory, "HEAD" if revision is None else revision)
    except NoSuchCommit:
        if revision is None:
            return _plain_directory(directory, progress)
        raise
    complete(directory, store, commit, progress)
    committed = store.read("rev-parse", f"{commit}^{{tree}}").strip()
    tree = _with_changes(directory, store, committed) if revision is None else committed
    if tree == committed:
        return Source(name, store, tree, commit)
    return Source(name, store, tree, f"{commit}-dirty", committed)


def top_directories(store: Store, tree: str) -> list[str]:
    return split_paths(store.read("ls-tree", "-d", "--name-only", "-z", tree))


def _name(directory: Path) -> str:
    readable = re.sub(r"[^A-Za-z0-9.-]", "_", directory.name)[:40].lstrip(".")
    return f"{readable}-{digest(os.fsencode(directory), str(FORMAT))[:8]}"


def _with_changes(directory: Path, store: Store, committed: str) -> str:
    status = git("status", "--porcelain", "-z", "--no-renames", "-uall", cwd=directory)
    tracked = top_directories(store, committed)
    # Saved mails and results lie around in the top directory; they must not cause rebuilds.
    changed = [
        path
        for state, path in ((line[:2], line[3:]) for line in split_paths(status))
        if not path.endswith("/")
        and (state != "??" or path.partition("/")[0] in tracked or _SOURCE_NAME.fullmatch(path))
    ]
    if not changed:
        return committed
    with tempfile.TemporaryDirectory(prefix="zcbed-") as scratch:
        checkout = Checkout(store, directory, Path(scratch, "index"))
        checkout.git("read-tree", committed)
        return checkout.record(changed)


def _plain_directory(directory: Path, progress: Progress) -> Source:
    name = _name(directory)
    entry = cached("sources", name, create_store)
    # The index remembers each file's times, so that only changed files are read again.
    saved = entry / "index"
    with tempfile.TemporaryDirectory(dir=entry) as scratch:
        checkout = Checkout(Store(entry), directory, Path(scratch, "index"))
        if saved.exists():
            shutil.copy2(saved, checkout.index)
        else:
            progress(f"reading {directory}")
        # .gitignore tells build products from sources, but Debian's also has the line "/*".
        wanted = [f"--exclude=!/{top}" for top in ("*/", "Makefile", "Kbuild", "Kconfig")]
        listing = ("ls-files", "-z", "--others", "--modified", "--exclude-standard", *wanted)
        paths = [
            path
            for path in split_paths(checkout.git(*listing))
            if not path.endswith("/") and ("/" in path or _SOURCE_NAME.fullmatch(path))
        ]
        tree = checkout.record(paths)
        checkout.index.replace(saved)
    return Source(name, Store(entry), tree)
