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
from zcbed.kernel.patches import read_series
from zcbed.kernel.series import on_stated_base, rereadable
from zcbed.options import SuiteOptions
from zcbed.report.directory import make_directory, write_file
from zcbed.report.verdict import Verdict
from zcbed.verdict.costs import CostExamination
from zcbed.verdict.patches import Examination, describe_verdicts, judge_patches, patch_coverage
from zcbed.verdict.reply import answered_mail, reply_to
from zcbed.verdict.suite import Suite

INTERMIXED = True
VERDICT_FILE, REPLY_FILE = "verdict.txt", "reply.eml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plan_arguments(parser)
    parser.add_argument("--each", action="store_true", help="judge every patch of the series")
    quick = "run only the tests that reach the patch, up to the first regression"
    parser.add_argument("--quick", action="store_true", help=quick)
    parser.add_argument("--bench", action="store_true", help="also gate the cost in instructions")
    declare_threshold(parser.add_argument)
    parser.add_argument("-v", dest="verbose", action="store_true", help="name unchanged tests too")


def execute(args: argparse.Namespace) -> int:
    suite = selected_suite(args, stated_base=True)
    options = suite.plan.options
    with result_directory(suite) as out:
        verdicts = list(
            judge_patches(
                suite,
                out,
                progress,
                each=args.each,
                quick=args.quick,
                every_test=args.verbose,
                examinations=_examinations(args, suite),
            )
        )
        text = describe_verdicts(verdicts)
        publish(out, text)
        if options.out and (mail := answered_mail(read_series(options.kernel.patches))):
            write_file(out / REPLY_FILE, reply_to(mail, text))
            progress(f"to answer the mail, read {out / REPLY_FILE} and give it to git send-email")
    return Verdict.joint(verdict for _, verdict in verdicts).exit_status


def _examinations(args: argparse.Namespace, suite: Suite) -> list[Examination]:
    costs = CostExamination(suite.plan.options, parse_threshold(args.threshold), progress)
    examinations: list[Examination] = [patch_coverage] if args.coverage else []
    return [*examinations, costs] if args.bench else examinations


def selected_suite(args: argparse.Namespace, *, stated_base: bool = False) -> Suite:
    options = SuiteOptions.parsed(args)
    request = rereadable(options.kernel)
    options = replace(options, kernel=on_stated_base(request, progress) if stated_base else request)
    return Suite(Plan(options, args.keyword, tuple(args.tests)).loaded())


@contextlib.contextmanager
def result_directory(suite: Suite) -> Iterator[Path]:
    if out := suite.plan.options.out:
        make_directory(out)
        for name in (VERDICT_FILE, REPLY_FILE):
            (out / name).unlink(missing_ok=True)
        yield out
    else:
        with tempfile.TemporaryDirectory(prefix="zcbed-") as scratch:
            yield Path(scratch)


def publish(out: Path, text: str) -> None:
    write_file(out / VERDICT_FILE, text)
    print(text, end="")
