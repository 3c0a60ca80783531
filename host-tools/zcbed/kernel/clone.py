"""A user's git repository, which may be shallow, partial, or of a single branch."""

import contextlib
import os
import re
import shlex
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.git import GitError, Store, git
from zcbed.kernel.model import Progress

_TRANSPORT = re.compile(r"GIT_(SSH|SSL|ASKPASS|PROXY|HTTP|ALLOW_PROTOCOL|TERMINAL_PROMPT)")


class NoSuchCommit(ZcbedError):
    pass


def find_commit(directory: Path, revision: str) -> str:
    if commit := _commit(directory, revision):
        return commit
    raise NoSuchCommit(f"{directory} has no commit '{revision}'{_remedy(directory, revision)}")


def require_history(directory: Path, good: str, bad: str) -> None:
    """git takes a shallow clone's oldest commits for roots, and would blame one for all before."""
    file = directory / git("rev-parse", "--git-path", "shallow", cwd=directory).rstrip("\n")
    edge = set(file.read_text().split()) if file.exists() else set()
    if edge and edge & set(git("rev-list", f"{good}..{bad}", cwd=directory).split()):
        raise ZcbedError(
            f"{directory} is a shallow clone, and lacks commits between the good and the bad one:"
            f" run {_command(directory, 'fetch --unshallow')}"
        )


def complete(directory: Path, store: Store, commit: str, progress: Progress) -> None:
    """Fetch what a partial clone lacks of a commit's files, as git would, but into our store."""
    if not (remote := _promisor(directory)):
        return
    # With the user's config, for its remotes and credentials.
    env = {name: value for name, value in os.environ.items() if _TRANSPORT.match(name)}
    env |= {"GIT_OBJECT_DIRECTORY": str(store.directory / "objects"), **store.alternates()}
    settings = ("fetch.negotiationAlgorithm=noop", "gc.auto=0", "maintenance.auto=false")
    fetch = [word for setting in settings for word in ("-c", setting)]
    fetch += ["fetch", "--no-tags", "--no-write-fetch-head", "--no-write-commit-graph"]
    fetch += ["--recurse-submodules=no", "--filter=blob:none", "--stdin", "--", remote]
    asked: list[str] = []
    while missing := _missing(store, commit):  # A tree brings the names of its files.
        try:
            if missing == asked:
                raise GitError("it does not send them")
            progress(f"fetching {len(missing)} objects that the partial clone lacks from {remote}")
            git(*fetch, cwd=directory, env=env, stdin="\n".join([*missing, ""]).encode())
        except GitError as error:
            raise ZcbedError(
                f"{directory} is a partial clone, and lacks files of {commit[:12]}."
                f" Try again when {remote} can be reached: {str(error).splitlines()[0]}"
            ) from error
        asked = missing


def _missing(store: Store, commit: str) -> list[str]:
    listing = store.read("rev-list", "--quiet", "--objects", "--missing=print", "--no-walk", commit)
    return re.findall(r"(?m)^\?(\w+)$", listing)


def _promisor(directory: Path) -> str | None:
    keys = r"^(remote\..*\.promisor|extensions\.partialclone)$"
    with contextlib.suppress(GitError):
        settings = git("config", "--get-regexp", keys, cwd=directory)
        if found := re.search(
            r"(?m)^(?:remote\.(.*)\.promisor true|extensions\S+ (.+))$", settings
        ):
            return found[1] or found[2]
    return None


def _commit(directory: Path, revision: str) -> str | None:
    query = ("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    with contextlib.suppress(GitError):
        return git(*query, cwd=directory).strip()
    return None


def _remedy(directory: Path, revision: str) -> str:
    """What the clone lacks, and how to fetch it."""
    name = re.split(r"[~^]|@\{", revision)[0]
    if not re.fullmatch(r"\w[\w./+-]*|@", name):
        return ""
    remotes = git("remote", cwd=directory).split()
    shallow = git("rev-parse", "--is-shallow-repository", cwd=directory).strip() == "true"
    if _commit(directory, name):
        deepen = _command(directory, "fetch --deepen=N")
        return f": it is a shallow clone; run {deepen}, or with --unshallow" if shallow else ""
    for remote in remotes:
        if _commit(directory, f"{remote}/{name}"):
            return f"; did you mean '{remote}/{revision}'?"
    if not remotes:
        return ""
    remote = "origin" if "origin" in remotes else remotes[0]
    if name.partition("/")[0] in remotes:
        remote, _, name = name.partition("/")
    lack = "it is a shallow clone" if shallow else "it has not been fetched"
    depth = "--depth=1 " if shallow and name == revision.removeprefix(f"{remote}/") else ""
    if re.fullmatch(r"[0-9a-f]{40,64}", name):
        wanted = f"{depth}{remote} {name}"
    elif re.fullmatch(r"[0-9a-f]{7,39}", name):  # A server cannot be asked for an abbreviation.
        wanted = f"--unshallow {remote}" if shallow else remote
    elif re.match(r"v\d|next-\d", name):
        wanted = f"{depth}{remote} tag {name}"
    else:
        local = f"refs/remotes/{remote}/{name}" if revision.startswith(f"{remote}/") else name
        wanted = f"{depth}{remote} {name}:{local}"
    return f": {lack}; if {remote} has it, run {_command(directory, f'fetch {wanted}')}"


def _command(directory: Path, words: str) -> str:
    return f"`git -C {shlex.quote(str(directory))} {words}`"
