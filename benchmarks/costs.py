"""Each benchmark on Debian's 6.12, from the start of `zcbed bench` to its exit."""

import functools
import tempfile

from harness import Figure, Sample, zcbed
from suite import warm_cache

from zcbed.bench.catalog import BENCHMARKS


def bench(name: str) -> Sample:
    with tempfile.TemporaryDirectory() as out:
        return zcbed("bench", name, "--kernel", "debian:6.12", "--out", out)


FIGURES = [
    Figure(
        name,
        f"zcbed bench {name}",
        3 if name == "send-size" else 10,
        functools.partial(bench, name),
        warm_cache,
    )
    for name in BENCHMARKS
    if name != "splice-pair"  # Debian's kernel has only a quarter of its rows.
]
