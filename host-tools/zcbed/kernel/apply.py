"""Applying patches to a tree. Only the files that they touch ever reach the disk."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.git import Checkout, GitError, Store, join_paths, split_paths
from zcbed.kernel.ordering import Patch
from zcbed.kernel.source import top_directories

_HEADERS = (
    rb"^--- ([^\t\n]+).*\n\+\+\+ ([^\t\n]+).*\n(?=@@ )",
    rb"^diff --git (\S+) (\S+)$",
    rb"^(?:rename|copy) from (.+)\n(?:rename|copy) to (.+)",
)


class TreeEditor:
    """Makes a new tree from an old one, through a scratch directory."""

    def __init__(self, checkout: Checkout) -> None:
        self.checkout = checkout
        self._opened: set[str] = set()

    def open(self, paths: Iterable[str]) -> None:
        """Let these paths be changed, created or deleted in `checkout.files`."""
        if new := set(paths) - self._opened:
            listed = self.checkout.git("--literal-pathspecs", "ls-files", "-z", "--", *new)
            present = join_paths(new.intersection(split_paths(listed)))
            self.checkout.git("checkout-index", "-z", "--stdin", stdin=present)
            self._opened |= new

    def tree(self) -> str:
        return self.checkout.record(sorted(self._opened))


@contextmanager
def editing(store: Store, tree: str) -> Iterator[TreeEditor]:
    with tempfile.TemporaryDirectory(prefix="zcbed-") as scratch:
        checkout = Checkout(store, Path(scratch, "files"), Path(scratch, "index"))
        checkout.files.mkdir()
        checkout.git("read-tree", tree)
        yield TreeEditor(checkout)


def apply_patches(store: Store, tree: str, patches: Sequence[Patch]) -> str:
    if not patches:
        return tree
    directories = top_directories(store, tree)
    with editing(store, tree) as editor:
        for patch in patches:
            _apply(editor, patch, _strip_option(patch, directories))
        return editor.tree()


def added_lines(store: Store, old: str, new: str) -> dict[str, tuple[int, ...]]:
    """For each file that `new` adds or changes, the numbers of its new lines."""
    compare = ("diff-tree", "-r", "--diff-filter=AM", old, new)
    lines = {}
    for path in split_paths(store.read(*compare, "-z", "--name-only")):
        diff = store.read("--literal-pathspecs", *compare, "-U0", "--", path)
        hunks = re.findall(r"^@@ \S+ \+(\d+)(?:,(\d+))? @@", diff, re.MULTILINE)
        lines[path] = tuple(
            int(start) + offset for start, count in hunks for offset in range(int(count or 1))
        )
    return lines


def _strip_option(patch: Patch, directories: list[str]) -> str:
    """Refuse paths outside the tree, and tell a/net/x.c from net/x.c."""
    names = [
        [os.fsdecode(name).strip('"') for pair in found for name in pair if name != b"/dev/null"]
        for found in (re.findall(header, patch.diff, re.MULTILINE) for header in _HEADERS)
    ]
    for name in (name for kind in names for name in kind):
        parts = name.split("/")
        if "" in parts[:2] or ".." in parts or ".git" in parts:
            raise ZcbedError(f"patch {patch} has a path outside the tree: {name}")
    if given := [option for option in patch.options if option.startswith("-p")]:
        return given[-1]
    prefixed = names[0] + names[1]
    bare = all("/" not in name or name.partition("/")[0] in directories for name in prefixed)
    return "-p0" if bare else "-p1"


def _apply(editor: TreeEditor, patch: Patch, strip: str) -> None:
    def git_apply(*options: str, reverse: bool = False) -> str:
        direction = "--no-reverse" if reverse == ("-R" in patch.options) else "--reverse"
        return editor.checkout.git(
            "apply", strip, direction, "--whitespace=nowarn", *options, stdin=patch.diff
        )

    try:
        # A rename is listed by its new name only; in reverse, by its old one.
        listing = git_apply("--numstat", "-z") + git_apply("--numstat", "-z", reverse=True)
    except GitError as error:
        reason = _reason(patch, error)
        raise ZcbedError(f"patch {patch} is damaged, perhaps by a mailer: {reason}") from error
    editor.open(line.split("\t", 2)[2] for line in split_paths(listing))
    try:
        git_apply()
    except GitError as error:
        try:
            git_apply("--check", reverse=True)
            verdict = "is already applied"
        except GitError:
            verdict = "does not apply"
        raise ZcbedError(f"patch {patch} {verdict}: {_reason(patch, error)}") from error


def _reason(patch: Patch, error: GitError) -> str:
    """Put git's complaint, which counts lines, in terms of files and hunks."""
    lines = os.fsdecode(patch.diff).split("\n")
    failed = re.search(r"patch failed: (.+):(\d+)", str(error))
    corrupt = re.search(r"corrupt patch at (?:line |\S+:)(\d+)", str(error))
    file, count, place = "", 0, None
    for index, line in enumerate(lines[: int(corrupt[1]) - 1] if corrupt else lines):
        if line.startswith("+++ ") and lines[index - 1].startswith("--- "):
            file, count = f"{lines[index - 1]}\n{line}", 0
        elif hunk := re.match(r"@@ -(\d+).*? @@", line):
            count += 1
            place = f"hunk #{count} ({hunk[0]})"
            if failed and failed[1] in file and hunk[1] == failed[2]:
                return f"{failed[1]}, {place}"
    if corrupt and place:
        return f"{file.partition('+++ ')[2].removeprefix('b/')}, {place} is cut short or wrapped"
    return re.sub(r"(?m)^(error|fatal): ", "", str(error)).replace("\n", "; ")
