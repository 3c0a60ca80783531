"""The verdict on a patch, or on each patch of a series."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.build import source_trees
from zcbed.kernel.model import BuildError, Kernel, KernelRequest, Progress, Trees
from zcbed.kernel.resolve import resolve
from zcbed.kernel.series import Step, base_request, series_steps
from zcbed.kernel.touched import touched_functions
from zcbed.options import RaceOptions
from zcbed.report.comparison import Comparison, compare_runs
from zcbed.report.comparison_text import describe_comparison
from zcbed.report.coverage import COVERAGE_FILE, Coverage, describe_patch
from zcbed.report.directory import remove_earlier_run
from zcbed.report.model import Run
from zcbed.report.reach import describe_gaps, describe_points
from zcbed.report.text import abridged, printable
from zcbed.report.verdict import Verdict
from zcbed.verdict.base import Base
from zcbed.verdict.early import EarlyConfirmation
from zcbed.verdict.order import Order
from zcbed.verdict.store import store_for
from zcbed.verdict.suite import Subject, Suite

Examination = Callable[[Subject, Subject], Verdict]
"""A further look at the kernels before and after a patch, once the tests have run on both."""


def judge_patches(
    suite: Suite,
    out: Path,
    progress: Progress,
    *,
    each: bool = False,
    quick: bool = False,
    every_test: bool = False,
    examinations: Sequence[Examination] = (),
) -> Iterator[tuple[str, Verdict]]:
    """Each with its title. With `each`, a patch's base is the kernel with the patches before it."""
    request = suite.plan.options.kernel
    if not request.patches:
        raise ZcbedError("check needs a --patch; for a branch, give it `git format-patch` output")
    base = Subject(base_request(request), out / "base")
    steps = series_steps(request)
    if not each:
        steps = [Step(steps[0].title if len(steps) == 1 else f"{len(steps)} patches", request)]
    users_files = suite.check_selection()
    # A repeat then has the machine on which the test failed, and can restore its guest.
    suite = replace(suite, plan=replace(suite.plan, every_nic=True))
    final, base = _build(request, base, progress, tolerant=each)
    suite = _with_races(suite, final.trees if final else None, progress)
    for pattern in ("base*", "patched*", "patch-[0-9]*"):
        for earlier in filter(Path.is_dir, out.glob(pattern)):
            remove_earlier_run(earlier)

    before = origin = Base(suite, base, progress)
    origin.recall_or_test(store_for(suite.plan, base, users_files, progress), needs_map=quick)
    for number, step in enumerate(steps, start=1):
        title = f"[{number}/{len(steps)}] {step.title}" if each else step.title
        try:
            kernel = final if final and not each else resolve(step.request, progress)
        except BuildError as error:
            lines = printable(str(error)).splitlines()
            yield title, Verdict("NO VERDICT: it does not build", False, True, ["", *lines])
            continue
        patched = Subject(step.request, out / (f"patch-{number}" if each else "patched"), kernel)
        if not (kernel.trees and base.built.trees == _without_patches(kernel.trees)):
            raise ZcbedError(f"{request.spec} changed while it was built or tested")
        # For all the patches so far, since only the first base has a map.
        order = origin.order_for(kernel)
        progress(printable(order.description))
        if quick and not order.reached:
            lines = _paragraph(f"Nothing was run, since {order.description}.")
            yield title, Verdict("NO VERDICT: no test reaches the patch", False, True, lines)
            continue
        progress(f"testing {printable(title)}")
        # With `each`, the repeat of this base must not replace the one that blamed it.
        repeated = replace(before.subject, directory=out / f"base-of-{number}") if each else base
        comparison = _compare(suite, order, before, repeated, patched, progress, quick=quick)
        lines = describe_comparison(comparison, every_test=every_test)
        lines += _paragraph(before.describe_memory())
        lines += _paragraph(_describe_haste(order, comparison.after) if quick else "")
        if suite.plan.options.races and (reaches := comparison.after.reaches()):
            lines += _paragraph(f"Races: {' '.join(describe_points(reaches))}")
            lines += describe_gaps(reaches)
        tests = replace(comparison.verdict(), details=lines)
        examined = (examine(before.subject, patched) for examine in examinations)
        yield title, Verdict.joint([tests, *examined])
        before = Base.tested(suite, patched, comparison.after, progress)


def patch_coverage(_: Subject, patched: Subject) -> Verdict:
    file = patched.directory / COVERAGE_FILE
    if not file.exists():
        return Verdict("", details=["Coverage of the patch: no guest lived to give its counters"])
    return Verdict("", details=describe_patch(Coverage.model_validate_json(file.read_bytes())))


def describe_verdicts(verdicts: Sequence[tuple[str, Verdict]]) -> str:
    def head(title: str, verdict: Verdict) -> str:
        return printable(f"{'Patch:':10}{title}\n{'Verdict:':10}{verdict.conclusion}")

    paragraphs = [*(head(*each) for each in verdicts), "=" * 72] if len(verdicts) > 1 else []
    paragraphs += ("\n".join([head(*each), *each[1].details]) for each in verdicts)
    return "\n\n".join(paragraphs) + "\n"


def _compare(
    suite: Suite,
    order: Order,
    before: Base,
    repeated: Subject,
    patched: Subject,
    progress: Progress,
    *,
    quick: bool,
) -> Comparison:
    plan, left_out = replace(suite.plan, first=order.first), order.left_out if quick else ()
    if quick and order.needed:
        plan = replace(plan, only=order.needed)
    ordered = replace(suite, plan=plan)
    early = EarlyConfirmation(suite, before, repeated, patched, progress, stop=quick)
    after = ordered.run(patched, progress, early)
    if quick and early.repeat:
        first = compare_runs(before.expectations_for(after), after)
        return _up_to_the_regression(first, early.repeat)
    first = compare_runs(before.results_beside(after, left_out), after)
    return ordered.confirm(first, repeated, patched, progress, early.repeat)


def _without_patches(trees: Trees) -> Trees:
    return replace(trees, patched=trees.unpatched)


def _up_to_the_regression(first: Comparison, repeat: Comparison) -> Comparison:
    """Any other suspect has not been borne out."""
    confirmed = {change.id for change in repeat.changes}
    changes = (
        replace(c, kind="unconfirmed") if c.kind == "regressed" and c.id not in confirmed else c
        for c in first.changes
    )
    return replace(first, changes=tuple(changes), repeated=True)


def _describe_haste(order: Order, after: Run) -> str:
    text = f"Quick: {order.description}; {len(order.left_out) or 'none'} left out"
    if unrun := after.selected - len(after.tests):
        text += f", and {unrun} more not run"
    return f"{text}."


def _paragraph(text: str) -> list[str]:
    return ["", *textwrap.wrap(printable(text), 72)] if text else []


def _with_races(suite: Suite, trees: Trees | None, progress: Progress) -> Suite:
    """Both kernels are raced in the same functions, so that their findings can be compared."""
    options = suite.plan.options
    trees = trees or source_trees(options.kernel, progress)
    functions = touched_functions(trees.store, trees.unpatched, trees.patched)
    if functions is not None and not functions:
        return suite
    races = RaceOptions(tuple(sorted(functions or ())))
    progress(f"racing {abridged(races.functions) or 'all functions, since any may be affected'}")
    return replace(suite, plan=replace(suite.plan, options=replace(options, races=races)))


def _build(
    patched: KernelRequest, base: Subject, progress: Progress, *, tolerant: bool
) -> tuple[Kernel | None, Subject]:
    """The patched kernel first, so that a patch that does not apply costs no build."""
    kernel = None
    try:
        kernel = resolve(patched, progress)
    except BuildError:
        if not tolerant:
            raise
    try:
        return kernel, replace(base, kernel=resolve(base.request, progress))
    except BuildError as error:
        raise ZcbedError(f"without the patch, {error}") from error
