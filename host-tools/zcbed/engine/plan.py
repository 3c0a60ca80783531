"""What is to be tested."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from zcbed.engine.capacity import room_for_guests
from zcbed.errors import ZcbedError
from zcbed.net.topology import Topology, load_topologies
from zcbed.options import SuiteOptions
from zcbed.report.known_faults import KnownFaults

JOBS_LIMIT = 256
_GUEST_BYTES = 800 << 20


@dataclass(frozen=True)
class Plan:
    options: SuiteOptions
    keyword: str | None = None
    tests: tuple[str, ...] = ()
    """Files, directories or ids. With none, the shipped suite."""
    only: frozenset[str] | None = None
    """Of the tests that are selected, just these ids."""
    stop_at_failure: bool = False
    jobs: int | None = None
    """Guests at once."""
    topologies: Mapping[str, Topology] | None = None
    faults: KnownFaults | None = None
    plugins: tuple[object, ...] = ()
    """For pytest. Each worker gets a copy."""

    @property
    def narrowed(self) -> bool:
        return bool(self.tests or self.keyword or self.options.topologies or self.only)

    @functools.cached_property
    def guests(self) -> int:
        """The most that are used at once."""
        if self.jobs or self.stop_at_failure:
            return self.jobs or 1
        return room_for_guests(
            _GUEST_BYTES * (1 if self.options.kernel.profile == "default" else 2)
        )

    def loaded(self) -> Self:
        """With the user's files read: a worker may be elsewhere, and a pipe is read only once."""
        topologies = self.topologies or load_topologies(self.options.real_topologies)
        faults = self.faults or KnownFaults(self.options.known_faults)
        return replace(self, topologies=topologies, faults=faults)


def checked_jobs(jobs: int | None, least: int = 1) -> int | None:
    if jobs is not None and not least <= jobs <= JOBS_LIMIT:
        raise ZcbedError(f"--jobs must be from {least} to {JOBS_LIMIT}, not {jobs}")
    return jobs
