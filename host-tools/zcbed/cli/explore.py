"""Try random sequences of operations, and shrink a failure to a test that can be run again."""

import argparse
import contextlib
import functools
import itertools
import math
import random
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from zcbed.cli.options import progress
from zcbed.errors import MissingFeature
from zcbed.explore.search import Failure, search
from zcbed.guest.guest import KernelBug
from zcbed.kernel.resolve import resolve
from zcbed.net.lab import GUEST_TROUBLE, Lab, checked_machine
from zcbed.net.topology import FAMILIES, PROTOCOLS, Topology, load_topologies, shipped_names
from zcbed.options import SuiteOptions, declare_machine_options
from zcbed.plugin.testbed import Cell
from zcbed.report.directory import make_directory, write_file
from zcbed.zerocopy.trial import Trial

_WALKS_PER_ROUND = 20
_MINUTES_LIMIT = 7 * 24 * 60
_TEST = '''"""Found by `zcbed explore`."""

from zcbed.testing import Walk, on


@on({topology!r}, protocol={protocol!r}, family={family!r})
def test_explored(trial, cell):
    """Every sequence of operations keeps the contract."""
    walk = Walk(trial, cell.protocol, cell.family)
    {steps}
'''


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    declare_machine_options(add)
    add("--minutes", type=_minutes, default=5, metavar="N", help="how long to search (default: 5)")
    add("--seed", type=int, metavar="S", help="repeat a search (default: a new one)")
    add("--out", type=Path, default=Path(), metavar="DIR", help="where a failure's test goes")


def execute(args: argparse.Namespace) -> int:
    options = SuiteOptions.parsed(args)
    topologies = list(load_topologies(args.topology or shipped_names()).values())
    make_directory(out := args.out.expanduser())
    seed = random.randrange(10**6) if args.seed is None else args.seed
    kernel, rng = resolve(options.kernel, progress), random.Random(seed)
    print(f"Linux {kernel.release}, seed {seed}", flush=True)
    cells = [Cell(*axes) for axes in itertools.product(topologies, PROTOCOLS, FAMILIES)]
    rng.shuffle(cells)
    walks = steps = 0
    with Lab(kernel, checked_machine(options), topologies) as lab:
        lab.guest()
        deadline = time.monotonic() + 60 * args.minutes
        while not walks or time.monotonic() < deadline:
            cell = cells.pop(0)
            assert cell.protocol and cell.family
            new_trial = functools.partial(_trial, lab, cell.topology)
            effort = {"seed": rng.getrandbits(32), "walks": _WALKS_PER_ROUND}
            try:
                outcome = search(new_trial, cell.protocol, cell.family, shrink=True, **effort)
            except MissingFeature as missing:
                if not cells:
                    raise
                progress(f"leaving out {cell}: {missing}")
                continue
            if failure := outcome.shortest:
                _report(failure, cell, options, out, seed)
                return 1
            cells.append(cell)
            walks, steps = walks + outcome.walks, steps + outcome.steps
            progress(f"{cell}: {outcome.walks} walks")
    print(f"no failure in {walks} walks with {steps} steps")
    return 0


@contextlib.contextmanager
def _trial(lab: Lab, topology: Topology) -> Iterator[Trial]:
    """A walk that fails leaves nothing to the next: not its path, nor a guest that complained."""
    try:
        with lab.watching_health():
            path = lab.path(topology)
            with Trial(path.guest, path) as trial:
                yield trial
    except KernelBug:
        lab.discard_guest()
        raise
    except (AssertionError, OSError):
        try:
            lab.discard_path()
        except GUEST_TROUBLE:
            lab.discard_guest()
        raise


def _report(failure: Failure, cell: Cell, options: SuiteOptions, out: Path, seed: int) -> None:
    names = (f"test_explored_{seed}{f'_{n}' if n > 1 else ''}.py" for n in itertools.count(1))
    file = next(out / name for name in names if not (out / name).exists())
    steps = "\n    ".join(failure.steps)
    axes = {"topology": cell.topology.source, "protocol": cell.protocol, "family": cell.family}
    write_file(file, _TEST.format(steps=steps, **axes))
    command = shlex.join(["zcbed", "run", *options.machine_arguments(), str(file)])
    print(f"FAIL on {cell}: {failure.what}\n    {steps}\nrepeat: {command}")


def _minutes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(minutes := float(text)) and 0 < minutes <= _MINUTES_LIMIT:
            return minutes
    raise argparse.ArgumentTypeError(f"'{text[:20]}' is not above 0 and at most {_MINUTES_LIMIT}")
