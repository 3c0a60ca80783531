"""What is to be tested."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from zcbed.errors import ZcbedError
from zcbed.net.topology import Topology, load_topologies
from zcbed.options import SuiteOptions
from zcbed.report.known_faults import KnownFaults

JOBS_LIMIT = 256


@dataclass(frozen=True)
class Plan:
    options: SuiteOptions
    keyword: str | None = None
    tests: tuple[str, ...] = ()
    """Files, directories or ids. With none, the shipped suite."""
    only: frozenset[str] | None = None
    """Of the tests that are selected, just these ids."""
    first: tuple[frozenset[str], ...] = ()
    """Groups of ids that are dealt before the rest, one group after another."""
    every_nic: bool = False
    """Whether a guest has the NICs of all selected topologies, and so is alike for any `only`."""
    stop_at_failure: bool = False
    jobs: int | None = None
    """Guests at once."""
    topologies: Mapping[str, Topology] | None = None
    faults: KnownFaults | None = None
    plugins: tuple[object, ...] = ()
    """For pytest. Each worker gets a copy."""

    @property
    def guests(self) -> int:
        """A second guest costs a boot, and a third would pass 2 GiB."""
        narrowed = self.tests or self.keyword or self.options.topologies or self.only
        whole_suite = not (narrowed or self.stop_at_failure)
        return self.jobs or (min(len(os.sched_getaffinity(0)), 2) if whole_suite else 1)

    def loaded(self) -> Self:
        """With the user's files read: a worker may be elsewhere, and a pipe is read only once."""
        topologies = self.topologies or load_topologies(self.options.real_topologies)
        faults = self.faults or KnownFaults(self.options.known_faults)
        return replace(self, topologies=topologies, faults=faults)


def checked_jobs(jobs: int | None, least: int = 1) -> int | None:
    if jobs is not None and not least <= jobs <= JOBS_LIMIT:
        raise ZcbedError(f"--jobs must be from {least} to {JOBS_LIMIT}, not {jobs}")
    return jobs
