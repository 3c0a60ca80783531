"""Each scenario on Debian's 6.12, from the start of `zcbed repro` to its exit."""

import functools
import tempfile

from harness import Figure, Sample, zcbed

from zcbed.repro.catalog import SCENARIOS

PREVENTED = ("tocttou-checksum", "tcpdump-stalled")


def repro(name: str) -> Sample:
    with tempfile.TemporaryDirectory() as out:
        options = ("--kernel", "debian:6.12", "--accel", "tcg", "--out", out)
        return zcbed("repro", name, *options, status=int(name in PREVENTED))


warm_cache = functools.cache(functools.partial(repro, "tocttou-rewrite"))

FIGURES = [
    Figure(
        "repro-" + name.partition("-")[2],
        f"zcbed repro {name}",
        0.6,
        functools.partial(repro, name),
        warm_cache,
    )
    for name in SCENARIOS
]
