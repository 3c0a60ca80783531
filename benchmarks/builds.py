"""Building Debian's 6.12 source, and testing the small kernel that comes of it."""

import functools
import tempfile
import time
from pathlib import Path

from harness import Figure, Sample, zcbed
from suite import ONE_TEST

from zcbed.cli.options import progress
from zcbed.kernel.arch import X86_64
from zcbed.kernel.inventory import entries
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.recipe import make_recipe
from zcbed.kernel.resolve import resolve
from zcbed.kernel.source import debian_tree
from zcbed.kernel.workspace import locked_workspace

SERIES = "6.12"
SPEC = f"debian-source:{SERIES}"
EDITED = "net/core/datagram.c"


def new_line() -> str:
    """One that no cache has seen."""
    return f"long zcbed_benchmark = {time.time_ns()};\n"


def build_with_a_new_line() -> Sample:
    context = " // SPDX-License-Identifier: GPL-2.0\n"
    with tempfile.TemporaryDirectory() as scratch:
        patch = Path(scratch, "one-line.diff")
        patch.write_text(
            f"--- a/{EDITED}\n+++ b/{EDITED}\n@@ -1,2 +1,3 @@\n{context}+{new_line()} /*\n"
        )
        sample = zcbed("build", "--kernel", SPEC, "--patch", patch)
        image = resolve(KernelRequest(SPEC, (str(patch),)), progress).image
    next(entry for entry in entries() if image.is_relative_to(entry.path)).remove()
    return sample


def bare_make() -> float:
    """The same kind of edit in the same build directory, with the same compiler and flags."""
    recipe = make_recipe(KernelRequest(SPEC), X86_64, ())
    with locked_workspace(debian_tree(SERIES, progress), recipe, lambda _: None) as workspace:
        file = workspace.src / EDITED
        original = file.read_text()
        try:
            file.write_text(original + new_line().replace("benchmark", "bare"))
            start = time.monotonic()
            workspace.make("bzImage", "modules")
            return time.monotonic() - start
        finally:
            file.write_text(original)


def rebuild() -> Sample:
    sample = build_with_a_new_line()
    return Sample(sample.seconds, sample.peak_bytes, bare_make())


def recognise() -> Sample:
    return zcbed("build", "--kernel", SPEC)


def one_test() -> Sample:
    return zcbed("run", "--kernel", SPEC, "--accel", "tcg", ONE_TEST)


warm_cache = functools.cache(one_test)

FIGURES = [
    Figure("rebuild", "a one-line patch", 1.2, rebuild, build_with_a_new_line, unit="make"),
    Figure("unchanged", "recognising a kernel that is built already", 0.15, recognise, warm_cache),
    Figure("small-kernel", "one test on the built kernel", 0.3, one_test, warm_cache),
]
