"""`git bisect run` in a repository of our own, which borrows the objects of the user's.

A linked worktree would write to the user's .git. Nothing needs checking out here: each commit is
built as TREE@COMMIT, in the workspace that the tree's other builds use.
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.git import GitError, Store, create_store, git, git_environment
from zcbed.kernel.model import Progress
from zcbed.kernel.resolve import resolve
from zcbed.report.comparison import Comparison, compare_runs, failed_to_boot
from zcbed.report.model import Run
from zcbed.report.text import printable
from zcbed.tools import dying_with_parent, find_tool, python_command
from zcbed.verdict.suite import Subject, Suite

# What `git bisect run` makes of an exit status.
_GOOD, _BAD, _SKIP, _ABORT = 0, 1, 125, 255
_TESTS_PER_STEP = 8


@dataclass(frozen=True)
class Bisection:
    suspects: list[str]
    """The first bad commit, as `sha ("subject")`; several if skipped commits hide which."""
    ends: Comparison


@dataclass(frozen=True)
class _Job:
    suite: Suite
    tree: Path
    out: Path
    cwd: Path

    def subject(self, commit: str) -> Subject:
        request = replace(self.suite.plan.options.kernel, spec=f"{self.tree}@{commit}")
        return Subject(request, self.out / commit[:12])


def bisect(
    suite: Suite, tree: Path, good: str, bad: str, out: Path, progress: Progress
) -> Bisection:
    good, bad = (_commit(tree, revision) for revision in (good, bad))
    if not git("rev-list", "-1", f"{good}..{bad}", cwd=tree):
        raise ZcbedError("the bad commit is not newer than the good one; are they swapped?")
    suite.check_selection()
    job = _Job(suite, tree, out, Path.cwd())
    ends = _compare_ends(job, good, bad, progress)
    # A few tests tell good from bad as well as a thousand. Prefer different ones to more cells.
    regressed = [change.id for change in ends.of_kind("regressed")]
    tests = list({test.partition("[")[0]: test for test in reversed(regressed)}.values())
    job = replace(job, suite=suite.only(tests[-_TESTS_PER_STEP:]))

    with tempfile.TemporaryDirectory(prefix="zcbed-") as scratch:
        store = _private_repository(tree, Path(scratch))
        store.read("update-ref", "--no-deref", "HEAD", bad)
        store.read("bisect", "start", "--no-checkout", bad, good)
        if len(_suspects(store)) > 1:
            _run_steps(store, job, ends)
        return Bisection(_suspects(store), ends)


def _commit(tree: Path, revision: str) -> str:
    try:
        wanted = f"{revision}^{{commit}}"
        return git("rev-parse", "--verify", "--end-of-options", wanted, cwd=tree).strip()
    except GitError as error:
        raise ZcbedError(f"{tree} has no commit '{revision}'") from error


def _compare_ends(job: _Job, good: str, bad: str, progress: Progress) -> Comparison:
    """git takes the ends on trust, and would blame a commit even if no test ever failed."""
    runs = []
    for name, commit in (("good", good), ("bad", bad)):
        progress(f"testing the {name} commit, {commit[:12]}")
        try:
            resolve(job.subject(commit).request, progress)
        except ZcbedError as error:
            raise ZcbedError(f"at the {name} commit, {error}") from error
        runs.append(job.suite.run(job.subject(commit), progress))
    ends = job.suite.confirm(compare_runs(*runs), job.subject(good), job.subject(bad), progress)
    if not ends.of_kind("regressed"):
        why = ends.verdict().conclusion
        raise ZcbedError(f"nothing to bisect from {good[:12]} to {bad[:12]}: {why}")
    return ends


def _private_repository(tree: Path, directory: Path) -> Store:
    query = ("rev-parse", "--path-format=absolute", "--git-common-dir", "--show-object-format")
    common, object_format = git(*query, cwd=tree).splitlines()
    create_store(directory, object_format)
    if Path(common, "shallow").exists():
        shutil.copy(Path(common, "shallow"), directory)
    return Store(directory, borrowed=Path(common, "objects"))


def _suspects(store: Store) -> list[str]:
    unsettled = ("refs/bisect/bad", "--not", "--glob=refs/bisect/good-*")
    return store.read("log", "--abbrev=12", '--format=%h ("%s")', *unsettled).splitlines()


def _run_steps(store: Store, job: _Job, ends: Comparison) -> None:
    state = store.directory / "job"
    # git starts the step through a shell, which must not stand between them when git dies.
    run = ["bisect", "run", "exec", *python_command(__name__, str(state))]
    # git's own output is kept back, and the steps get our stderr under another number.
    with open(os.dup(2), "w") as terminal:
        state.write_bytes(pickle.dumps((store, job, ends, dict(os.environ), terminal.fileno())))
        done = subprocess.run(
            [*dying_with_parent(), find_tool("git"), *run],
            cwd=store.directory,
            env=git_environment(store.environment()),
            pass_fds=[terminal.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
    if done.returncode and "only 'skip'ped commits left" not in done.stdout:
        said = done.stdout.rpartition(state.name + "'\n")[2]
        raise ZcbedError(f"git bisect stopped: {said.strip()}")


def _step(state: Path) -> int:
    store, job, ends, environment, terminal = pickle.loads(state.read_bytes())
    os.chdir(job.cwd)
    os.environ.clear()
    os.environ.update(environment)

    def progress(text: str) -> None:
        os.write(terminal, f"zcbed: {printable(text)}\n".encode())

    commit, title = store.read("log", "-1", "--format=%H %s", "BISECT_HEAD").split(" ", 1)
    progress(f'{len(_suspects(store))} suspects; testing {commit[:12]} ("{title.strip()}")')
    subject = job.subject(commit)
    try:
        resolve(subject.request, progress)
        status, word = _judge(job.suite.run(subject, progress), ends)
    except ZcbedError as error:
        status, word = _SKIP, f"skipped: {error}"
    progress(f"{commit[:12]} is {word}")
    return status


def _judge(run: Run, ends: Comparison) -> tuple[int, str]:
    if any(map(failed_to_boot, run.tests)) and not any(map(failed_to_boot, ends.after.tests)):
        return _SKIP, "skipped: it does not boot"
    ran = {result.id for result in run.tests}
    changes = [change for change in compare_runs(ends.before, run).changes if change.id in ran]
    sought = {f.likeness for change in ends.of_kind("regressed") for f in change.new_findings()}
    new = {finding.likeness for change in changes for finding in change.new_findings()}
    if new & sought:
        return _BAD, "bad"
    if new:
        return _SKIP, "skipped: it has another fault, which may hide this one"
    if any(change.kind == "undecided" for change in changes) or len(ran) < run.selected:
        return _SKIP, "skipped: a test gave no verdict"
    return _GOOD, "good"


def _main() -> int:
    try:
        return _step(Path(sys.argv[1]))
    except (Exception, KeyboardInterrupt) as error:
        # Python's own status for an exception is 1, which would blame the commit.
        print(repr(error))
        return _ABORT


if __name__ == "__main__":
    sys.exit(_main())
