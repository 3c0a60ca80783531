"""The verdict on a patch, or on each patch of a series."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.build import patched_functions
from zcbed.kernel.model import BuildError, KernelRequest, Progress
from zcbed.kernel.resolve import resolve
from zcbed.kernel.series import Step, base_request, series_steps
from zcbed.options import RaceOptions
from zcbed.report.comparison import compare_runs
from zcbed.report.comparison_text import describe_comparison
from zcbed.report.coverage import COVERAGE_FILE, Coverage, describe_patch
from zcbed.report.directory import remove_earlier_run
from zcbed.report.reach import describe_gaps, describe_points
from zcbed.report.text import abridged, printable
from zcbed.report.verdict import Verdict
from zcbed.verdict.suite import Subject, Suite

Examination = Callable[[Subject, Subject], Verdict]
"""A further look at the kernels before and after a patch, once the tests have run on both."""


def judge_patches(
    suite: Suite,
    out: Path,
    progress: Progress,
    *,
    each: bool = False,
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
    suite.check_selection()
    _build(request, base.request, progress, tolerant=each)
    suite = _with_races(suite, progress)
    for pattern in ("base*", "patched*", "patch-[0-9]*"):
        for earlier in filter(Path.is_dir, out.glob(pattern)):
            remove_earlier_run(earlier)

    progress("testing the base")
    before = suite.run(base, progress)
    for number, step in enumerate(steps, start=1):
        title = f"[{number}/{len(steps)}] {step.title}" if each else step.title
        patched = Subject(step.request, out / (f"patch-{number}" if each else "patched"))
        try:
            resolve(step.request, progress)
        except BuildError as error:
            lines = printable(str(error)).splitlines()
            yield title, Verdict("NO VERDICT: it does not build", False, True, ["", *lines])
            continue
        progress(f"testing {printable(title)}")
        after = suite.run(patched, progress)
        # With `each`, the repeat of this base must not replace the one that blamed it.
        repeated = replace(base, directory=out / f"base-of-{number}") if each else base
        comparison = suite.confirm(compare_runs(before, after), repeated, patched, progress)
        lines = describe_comparison(comparison, every_test=every_test)
        if suite.plan.options.races and (reaches := after.reaches()):
            text = " ".join(describe_points(reaches))
            lines = [*lines, "", *textwrap.wrap(f"Races: {text}", 72), *describe_gaps(reaches)]
        tests = replace(comparison.verdict(), details=lines)
        yield title, Verdict.joint([tests, *(examine(base, patched) for examine in examinations)])
        base, before = patched, after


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


def _with_races(suite: Suite, progress: Progress) -> Suite:
    """Both kernels are raced in the same functions, so that their findings can be compared."""
    options = suite.plan.options
    functions = patched_functions(options.kernel, progress)
    if functions is not None and not functions:
        return suite
    races = RaceOptions(tuple(sorted(functions or ())))
    progress(f"racing {abridged(races.functions) or 'all functions, since any may be affected'}")
    return replace(suite, plan=replace(suite.plan, options=replace(options, races=races)))


def _build(
    patched: KernelRequest, base: KernelRequest, progress: Progress, *, tolerant: bool
) -> None:
    """The patched kernel first, so that a patch that does not apply costs no build."""
    try:
        resolve(patched, progress)
    except BuildError:
        if not tolerant:
            raise
    try:
        resolve(base, progress)
    except BuildError as error:
        raise ZcbedError(f"without the patch, {error}") from error
