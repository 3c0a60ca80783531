"""Source trees as git tree objects, in a store of our own.

A tree's id names its content, and git moves a checkout from one tree to another by touching only
the files that differ. That is all that caching by content and incremental builds need.
"""

import os
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.tools import find_tool


class GitError(ZcbedError):
    """Carries what git wrote to stderr."""


def git_environment(extra: Mapping[str, str]) -> dict[str, str]:
    # A hook or `git rebase --exec` that runs us exports the user's GIT_DIR and index.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name.startswith("GIT_CONFIG")
    }
    # `git status` would refresh the index, and a look at a missing object would fetch it.
    read_only = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1"}
    return {**inherited, "LC_ALL": "C", **read_only, **extra}


def git(
    *arguments: str | Path,
    cwd: Path,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    keep_open: tuple[int, ...] = (),
) -> str:
    done = subprocess.run(
        [find_tool("git"), *arguments],
        cwd=cwd,
        input=stdin,
        capture_output=True,
        pass_fds=keep_open,
        env=git_environment(env or {}),
    )
    if done.returncode:
        raise GitError(done.stderr.decode(errors="replace").strip() or f"git {arguments[0]} failed")
    return os.fsdecode(done.stdout)


def split_paths(output: str) -> list[str]:
    return output.split("\0")[:-1]


def join_paths(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def create_store(directory: Path, object_format: str = "sha1") -> None:
    git("init", "--bare", "--template=", f"--object-format={object_format}", cwd=directory)
    (directory / "info").mkdir()
    (directory / "info/attributes").write_text("* -text -ident -working-tree-encoding\n")


@dataclass(frozen=True)
class Store:
    directory: Path
    borrowed: Path | None = None
    """The object directory of the user's repository, which is only read."""

    def read(self, *arguments: str) -> str:
        return git(*arguments, cwd=self.directory, env=self.environment())

    def environment(self) -> dict[str, str]:
        return {
            "GIT_DIR": str(self.directory),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            **self.alternates(),
        }

    def alternates(self) -> dict[str, str]:
        quoted = str(self.borrowed).replace("\\", "\\\\").replace('"', '\\"')
        return {"GIT_ALTERNATE_OBJECT_DIRECTORIES": f'"{quoted}"'} if self.borrowed else {}


@dataclass(frozen=True)
class Checkout:
    """A directory of files and an index, tied to a store."""

    store: Store
    files: Path
    index: Path

    def git(self, *arguments: str, stdin: bytes = b"", keep_open: tuple[int, ...] = ()) -> str:
        env = self.store.environment()
        env |= {"GIT_WORK_TREE": str(self.files), "GIT_INDEX_FILE": str(self.index)}
        return git(*arguments, cwd=self.files, stdin=stdin, env=env, keep_open=keep_open)

    def record(self, paths: Iterable[str]) -> str:
        """Take `paths` from the files into the index, and return the index as a tree."""
        # Asked to write an object that it can borrow, git would touch the lender's copy.
        own = replace(self, store=Store(self.store.directory))
        # Into one quickly compressed pack, where a whole kernel would make 90,000 loose files.
        bulk = ("-c", "core.bigFileThreshold=1", "-c", "core.compression=1")
        update = ("update-index", "--add", "--remove", "--replace", "-z", "--stdin")
        own.git(*bulk, *update, stdin=join_paths(paths))
        return own.git("write-tree", "--missing-ok").strip()
