"""`git bisect` in a repository of our own, which borrows the objects of the user's.

A linked worktree would write to the user's .git. Nothing needs checking out here: each commit is
built as TREE@COMMIT, in the workspace that the tree's other builds use.
"""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.clone import find_commit, require_history
from zcbed.kernel.git import GitError, Store, create_store, git
from zcbed.kernel.model import Progress
from zcbed.kernel.resolve import resolve
from zcbed.report.comparison import Comparison, compare_runs, failed_to_boot
from zcbed.report.model import Run
from zcbed.report.text import printable
from zcbed.verdict.suite import Subject, Suite

_TESTS_PER_STEP = 8
_NAMED = ("--abbrev=12", '--format=%h ("%s")')


def bisect(
    suite: Suite, tree: Path, good: str, bad: str, out: Path, progress: Progress
) -> tuple[list[str], Comparison]:
    """Return the first bad commit, or all that skipped ones hide it among, and the ends."""
    good, bad = (find_commit(tree, revision) for revision in (good, bad))
    require_history(tree, good, bad)
    if not git("rev-list", "-1", f"{good}..{bad}", cwd=tree):
        raise ZcbedError("the bad commit is not newer than the good one; are they swapped?")
    suite.check_selection()

    def subject(commit: str) -> Subject:
        request = replace(suite.plan.options.kernel, spec=f"{tree}@{commit}")
        return Subject(request, out / commit[:12])

    ends = _compare_ends(suite, subject(good), subject(bad), progress)
    # A few tests tell good from bad as well as a thousand. Prefer different ones to more cells.
    regressed = [change.id for change in ends.of_kind("regressed")]
    tests = list({test.partition("[")[0]: test for test in reversed(regressed)}.values())
    few = suite.only(tests[-_TESTS_PER_STEP:])

    with tempfile.TemporaryDirectory(prefix="zcbed-") as scratch:
        store = _private_repository(tree, Path(scratch))
        store.read("update-ref", "--no-deref", "HEAD", bad)
        store.read("bisect", "start", "--no-checkout", bad, good)
        while len(suspects := _suspects(store)) > 1:
            commit, name = store.read("log", "-1", *_NAMED, "BISECT_HEAD").split(" ", 1)
            progress(printable(f"{len(suspects)} suspects; testing {commit} {name.strip()}"))
            try:
                resolve(subject(commit).request, progress)
                term, why = _judge(few.run(subject(commit), progress), ends)
            except ZcbedError as error:
                term, why = "skip", str(error)
            progress(printable(f"{commit} is {f'skipped: {why}' if why else term}"))
            try:
                store.read("bisect", term, commit)
            except GitError:
                if not store.read("for-each-ref", "refs/bisect/skip-*"):
                    raise
                break  # Only skipped commits are left.
        return _suspects(store), ends


def _compare_ends(suite: Suite, good: Subject, bad: Subject, progress: Progress) -> Comparison:
    """git takes the ends on trust, and would blame a commit even if no test ever failed."""
    runs = []
    for name, subject in (("good", good), ("bad", bad)):
        progress(f"testing the {name} commit, {subject.directory.name}")
        try:
            resolve(subject.request, progress)
        except ZcbedError as error:
            raise ZcbedError(f"at the {name} commit, {error}") from error
        runs.append(suite.run(subject, progress))
    ends = suite.confirm(compare_runs(*runs), good, bad, progress)
    if not ends.of_kind("regressed"):
        span = f"from {good.directory.name} to {bad.directory.name}"
        raise ZcbedError(f"nothing to bisect {span}: {ends.verdict().conclusion}")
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
    return store.read("log", *_NAMED, *unsettled).splitlines()


def _judge(run: Run, ends: Comparison) -> tuple[str, str]:
    """The word for git, and the reason for a skip."""
    if any(map(failed_to_boot, run.tests)) and not any(map(failed_to_boot, ends.after.tests)):
        return "skip", "it does not boot"
    ran = {result.id for result in run.tests}
    changes = [change for change in compare_runs(ends.before, run).changes if change.id in ran]
    sought = {f.likeness for change in ends.of_kind("regressed") for f in change.new_findings()}
    new = {finding.likeness for change in changes for finding in change.new_findings()}
    if new & sought:
        return "bad", ""
    if new:
        return "skip", "it has another fault, which may hide this one"
    if any(change.kind == "undecided" for change in changes) or len(ran) < run.selected:
        return "skip", "a test gave no verdict"
    return "good", ""
