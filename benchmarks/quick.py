"""Give seeded faults to `check --quick`, each as a patch of its own on Debian's 6.12 source.

Each costs an incremental build. The seconds are those after it; the first may include the base.
Exit status: 0 every fault is caught, 1 not so, 2 no verdict.
"""

import argparse
import contextlib
import functools
import random
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import Figure, Sample, run_script, zcbed
from mutation import FAULTS, Build, load_faults

from zcbed.cli.options import progress
from zcbed.errors import ZcbedError, unknown_name
from zcbed.kernel.inventory import entries
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve
from zcbed.kernel.shipped import BASE
from zcbed.kernel.source import debian_tree
from zcbed.report.runset import load_run

TIMED_FAULT = "udp4-fallback-not-flagged"
_SWITCH = re.compile(r"zcbed_fault\((\w+)\)")
_WORD = re.compile(r"\b[A-Za-z_]\w*")


def as_patch(fault: str) -> str:
    """The hunks that hold the fault, with each switch replaced by its value."""
    name, patch = fault.upper().replace("-", "_"), ""
    source = debian_tree(BASE.partition(":")[2], progress)
    seeded = (FAULTS / "0001-seeded-faults.patch").read_text().partition("\n-- \n")[0]
    seeded = seeded.replace("#include <linux/zcbed_fault.h>", "")
    for part in re.split(r"(?m)^(?=diff --git )", seeded)[1:]:
        header, *hunks = re.split(r"(?m)^(?=@@ )", part)
        if own := [hunk for hunk in hunks if name in _SWITCH.findall(hunk)]:
            file = re.findall(r"(?m)^\+\+\+ b/(.*)", header)[0]
            original = source.store.read("cat-file", "blob", f"{source.tree}:{file}")
            new_words = set(_WORD.findall("".join(own))) - set(_WORD.findall(original))
            # A hunk without a switch may define what the fault needs.
            patch += f"--- a/{file}\n+++ b/{file}\n" + "".join(
                hunk
                for hunk in hunks
                if hunk in own
                or (not _SWITCH.search(hunk) and new_words & set(_WORD.findall(hunk)))
            )
    return _SWITCH.sub(lambda switch: str(int(switch[1] == name)), patch)


@contextlib.contextmanager
def built(fault: str, directory: Path, *, keep: bool) -> Iterator[Path]:
    patch = directory / f"{fault}.patch"
    patch.write_text(as_patch(fault))
    image = resolve(KernelRequest(BASE, (str(patch),)), lambda _: None).image
    try:
        yield patch
    finally:
        for entry in entries():
            if image.is_relative_to(entry.path) and not keep:
                entry.remove()


def check(patch: Path, *words: str | Path) -> Sample:
    kernel = ("--kernel", BASE, "--patch", patch, "--accel", "tcg")
    return zcbed("check", "--quick", *kernel, *words, status=1)


def after_an_edit() -> Sample:
    """As for a developer, whose new kernel has not booted before: its build is a new one."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        built(TIMED_FAULT, Path(scratch), keep=False) as patch,
    ):
        return check(patch)


remember_the_base = functools.cache(after_an_edit)

FIGURES = [
    Figure(
        "check-quick", "a one-line fault, after its build", 0.5, after_an_edit, remember_the_base
    )
]


def hunt(fault: str, out: Path, keep: bool) -> bool:
    with built(fault, out, keep=keep) as patch:
        start = time.monotonic()
        try:
            check(patch, "--out", out / fault)
        except ZcbedError as error:
            print(f"SURVIVED  {fault}: {error}")
            return False
        seconds = time.monotonic() - start
    run = load_run(out / fault / "patched")
    print(f"caught    {fault} in {seconds:.1f} s, after {len(run.tests)} of {run.selected} tests")
    return True


def main() -> int:
    faults = [fault.name for fault in load_faults().values() if fault.build == Build()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAULT", help="default: a random sample")
    parser.add_argument("--sample", type=int, default=15, metavar="N", help=f"of {len(faults)}")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    parser.add_argument("--keep", action="store_true", help="leave the kernels in the cache")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep each patch and its results")
    args = parser.parse_args()
    if not 1 <= args.sample <= len(faults):
        parser.error(f"--sample must be from 1 to {len(faults)}")
    for name in set(args.names) - set(faults):
        raise unknown_name("fault", name, faults)
    sample = random.Random(args.seed).sample(sorted(faults), args.sample)
    # In the order of their files, since a build also undoes the fault before.
    chosen = args.names or sorted(sample, key=as_patch)
    with tempfile.TemporaryDirectory() as scratch:
        out = (args.out or Path(scratch)).absolute()
        out.mkdir(parents=True, exist_ok=True)
        caught = sum(hunt(fault, out, args.keep) for fault in chosen)
    print(f"{caught} of {len(chosen)} caught")
    return int(caught < len(chosen))


if __name__ == "__main__":
    run_script(main)
