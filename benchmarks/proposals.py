"""What the tests of each experimental series add to a run on its kernel."""

import functools

from harness import Figure, Sample, zcbed
from suite import ONE_TEST

from zcbed.kernel.shipped import BASE, PROPOSALS


def run(series: str, *selection: str) -> Sample:
    return zcbed("run", "--kernel", BASE, "--patch", series, "--accel", "tcg", *selection)


def added(series: str) -> Sample:
    """Start-up and the first boot are paid for by the rest of the suite."""
    name = ONE_TEST.partition("::")[2]
    alone = run(series, "-k", name)
    together = run(series, "-k", f"{name} or {series.removesuffix('-direct').replace('-', '_')}")
    return Sample(together.seconds - alone.seconds, together.peak_bytes)


FIGURES = [
    Figure(
        series,
        f"what the tests of --patch {series} add",
        1,
        functools.partial(added, series),
        functools.partial(run, series, ONE_TEST),
    )
    for series in PROPOSALS
]
