"""Judge a patch: test its base and the patched kernel, and say what regressed or was fixed."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from zcbed.cli.bench import declare_threshold, parse_threshold
from zcbed.cli.options import add_plan_arguments, progress
from zcbed.engine.plan import Plan
from zcbed.kernel.series import rereadable
from zcbed.options import SuiteOptions
from zcbed.report.directory import make_directory, write_file
from zcbed.report.verdict import Verdict
from zcbed.verdict.costs import CostExamination
from zcbed.verdict.patches import Examination, describe_verdicts, judge_patches, patch_coverage
from zcbed.verdict.suite import Suite

INTERMIXED = True
VERDICT_FILE = "verdict.txt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plan_arguments(parser)
    parser.add_argument("--each", action="store_true", help="judge every patch of the series")
    parser.add_argument("--bench", action="store_true", help="also gate the cost in instructions")
    declare_threshold(parser.add_argument)
    parser.add_argument("-v", dest="verbose", action="store_true", help="name unchanged tests too")


def execute(args: argparse.Namespace) -> int:
    suite = selected_suite(args)
    with result_directory(suite) as out:
        verdicts = list(
            judge_patches(
                suite,
                out,
                progress,
                each=args.each,
                every_test=args.verbose,
                examinations=_examinations(args, suite),
            )
        )
        publish(out, describe_verdicts(verdicts))
    return Verdict.joint(verdict for _, verdict in verdicts).exit_status


def _examinations(args: argparse.Namespace, suite: Suite) -> list[Examination]:
    costs = CostExamination(suite.plan.options, parse_threshold(args.threshold), progress)
    examinations: list[Examination] = [patch_coverage] if args.coverage else []
    return [*examinations, costs] if args.bench else examinations


def selected_suite(args: argparse.Namespace) -> Suite:
    options = SuiteOptions.parsed(args)
    options = replace(options, kernel=rereadable(options.kernel))
    return Suite(Plan(options, args.keyword, tuple(args.tests)).loaded())


@contextlib.contextmanager
def result_directory(suite: Suite) -> Iterator[Path]:
    if out := suite.plan.options.out:
        make_directory(out)
        (out / VERDICT_FILE).unlink(missing_ok=True)
        yield out
    else:
        with tempfile.TemporaryDirectory(prefix="zcbed-") as scratch:
            yield Path(scratch)


def publish(out: Path, text: str) -> None:
    write_file(out / VERDICT_FILE, text)
    print(text, end="")
