"""A sender that runs for a second, from the start of `zcbed audit` to its verdict."""

import functools
import tempfile
from pathlib import Path

from harness import CHECKOUT, Figure, Sample, zcbed

from zcbed.tools import run_tool

SOURCE = CHECKOUT / "host-tools/tests/audit/senders/steady.c"


def audit() -> Sample:
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "steady")
        run_tool(["gcc", "-std=gnu2x", "-O2", "-o", program, SOURCE])
        options = ("--kernel", "debian:6.12", "--accel", "tcg", "--out", Path(scratch, "out"))
        return zcbed("audit", *options, "--", program, "{address}", "{port}")


FIGURES = [Figure("audit", "zcbed audit of a one-second sender", 1, audit, functools.cache(audit))]
