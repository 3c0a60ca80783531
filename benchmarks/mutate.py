"""Mutate the kernel's zerocopy code by machine, and say which mutants the suite does not catch.

A run goes on where the last one on the same kernel ended, and gives each survivor further tests.
Exit status: 0 each is caught or has its reason in docs/survivors.toml, 1 not so, 2 no verdict.
"""

import argparse
import functools
import multiprocessing
import os
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import CHECKOUT, run_script
from mutants.hunt import Hunter, survey
from mutants.kernel import build
from mutants.record import Record
from mutants.sites import Mutant
from mutants.suite import Suite

from zcbed.cli.options import progress
from zcbed.engine.plan import checked_jobs
from zcbed.errors import ZcbedError
from zcbed.kernel.model import Kernel
from zcbed.resources import cached

SURVIVORS = CHECKOUT / "docs/survivors.toml"
_KINDS = ("same", "legal", "gap")
_BATCH = 60

Work = Callable[[Suite], None]


def survey_share(file: Path, known: set[str], share: int, shares: int, suite: Suite) -> None:
    survey(suite, Record(file), known, share, shares)


def hunt_batch(
    file: Path, mutants: Sequence[Mutant], batch: Sequence[Mutant], seconds: float, suite: Suite
) -> None:
    record = Record(file)
    hunter = Hunter(suite, record, mutants)
    for mutant in batch:
        hunter.hunt(mutant, seconds)
        fate = "caught  " if mutant.number in record.caught_by else "survived"
        progress(f"{fate} {mutant.number:4} {mutant.name}")


def carry_out(kernel: Kernel, keyword: str | None, work: Work) -> None:
    Suite(kernel, keyword, work).carry_out()


def in_parallel(kernel: Kernel, keyword: str | None, works: Iterable[Work], jobs: int) -> None:
    """pytest can start only once in a process."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, max_tasks_per_child=1) as pool:
        list(pool.map(functools.partial(carry_out, kernel, keyword), works))


def report(record: Record, mutants: Sequence[Mutant], listed: dict[str, str]) -> int:
    survivors = [mutant for mutant in mutants if mutant.number not in record.caught_by]
    unexplained = [mutant for mutant in survivors if mutant.name not in listed]
    for mutant in unexplained:
        tests = set(record.tests_for(mutant.number)[0])
        tried = len(tests & record.survived[mutant.number])
        extent = f"passes {tried} of the {len(tests)} tests that reach it" if tests else "unreached"
        print(f"SURVIVED {mutant.number} {mutant.file}:{mutant.line}: {mutant.name} ({extent})")
    for mutant in mutants:
        if mutant.name in listed and (test := record.caught_by.get(mutant.number)):
            print(f"listed as a survivor, but caught by {test}: {mutant.name}")
    caught, kinds = len(mutants) - len(survivors), Counter(listed.get(m.name) for m in survivors)
    seconds = sum(record.seconds.get(mutant.number, 0) for mutant in mutants) / len(mutants)
    visible = len(mutants) - kinds["same"]
    print(
        f"{caught} of {len(mutants)} mutants caught, in {seconds:.1f} s each;",
        ", ".join(f"{kinds[kind]} {kind}" for kind in _KINDS),
    )
    print(
        f"{caught / (visible or 1):.1%} of the {visible} that a guest can tell apart,",
        f"{caught / (visible - kinds['legal'] or 1):.1%} of those that are not legal either",
    )
    return int(bool(unexplained))


def names_of(mutant: Mutant) -> set[str]:
    return {mutant.function, mutant.file, str(mutant.number)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FUNCTION|FILE|NUMBER", help="default: all")
    parser.add_argument("--series", default="latest", help="of Debian's source (default: latest)")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    parser.add_argument(
        "--seconds", type=float, default=10, metavar="S", help="of tests for each mutant"
    )
    parser.add_argument("-k", dest="keyword", metavar="EXPR", help="try these tests, also again")
    parser.add_argument("--untried", action="store_true", help="give no survivor further tests")
    parser.add_argument("--again", action="store_true", help="forget the earlier runs")
    parser.add_argument("--report", action="store_true", help="run nothing")
    args = parser.parse_args()
    jobs = checked_jobs(args.jobs) or 1

    kernel, mutants = build(args.series, progress)
    chosen = [m for m in mutants if not names_of(m).isdisjoint(args.names)]
    for name in set(args.names).difference(*map(names_of, chosen)):
        raise ZcbedError(f"no mutant has the function, file or number '{name}'")
    chosen = chosen or mutants
    file = cached("mutants", kernel.fingerprint, lambda _: None) / "record.jsonl"
    if args.again:
        file.unlink(missing_ok=True)
    progress(f"{len(mutants)} mutants in {kernel.image}, and their record in {file}")
    entries = tomllib.loads(SURVIVORS.read_text()).get("survivor", [])
    listed = {name: entry["kind"] for entry in entries for name in entry["mutants"]}

    if not args.report:
        known = set() if args.keyword else set(Record(file).surveys)
        shares = (functools.partial(survey_share, file, known, n, jobs) for n in range(jobs))
        in_parallel(kernel, args.keyword, shares, jobs)
        record = Record(file)
        left = [m for m in chosen if m.number not in record.caught_by]
        if args.untried:
            left = [m for m in left if m.number not in record.seconds]
        elif not args.keyword:
            # Whatever has its reason gets one try, since the reason may be wrong.
            left = [m for m in left if not (m.name in listed and m.number in record.seconds)]
        left.sort(key=lambda mutant: mutant.number in record.seconds)
        size = max(1, min(_BATCH, -(-len(left) // jobs)))
        batches = (left[start : start + size] for start in range(0, len(left), size))
        hunts = (functools.partial(hunt_batch, file, mutants, b, args.seconds) for b in batches)
        in_parallel(kernel, args.keyword, hunts, jobs)
    return report(Record(file), chosen, listed)


if __name__ == "__main__":
    run_script(main)
