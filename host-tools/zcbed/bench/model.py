"""bench.json. See docs/costs.md."""

from datetime import datetime
from pathlib import Path
from typing import Literal

import pydantic

from zcbed.report.model import KernelInfo, MachineInfo
from zcbed.schema import Record, load_json

FORMAT_VERSION = 3
BENCH_FILE = "bench.json"
_SIZE_LIMIT = 64 << 20

Meter = Literal["instructions", "time"]
Method = Literal[
    "copy", "zerocopy", "8 sends", "8 iovecs", "plain", "direct", "ring", "ring+poll", "smc"
]
UNITS: dict[Meter, str] = {"instructions": "instructions", "time": "ns"}


class Case(Record):
    """What a row measures."""

    model_config = pydantic.ConfigDict(frozen=True)

    path: str = "closed"
    protocol: Literal["tcp", "udp"] = "tcp"
    family: Literal["ipv4", "ipv6"] = "ipv4"
    method: Method
    size: int
    threads: int = 1
    interval: int = 1
    channel: Literal["errqueue", "inline", "address"] = "errqueue"
    """Where completions are read: the last two are the variants of SCM_ZC_NOTIFICATION."""
    pattern: Literal["stream", "request-response"] = "stream"

    @property
    def name(self) -> str:
        parts = [self.path, self.protocol, self.family, self.method, f"{self.size} B"]
        parts += [f"{self.threads} threads"] if self.threads > 1 else []
        parts += [f"{self.channel} array"] if self.channel != "errqueue" else []
        parts += [self.pattern] if self.pattern != "stream" else []
        parts += [f"read every {self.interval}"] if self.interval > 1 else []
        return ", ".join(parts)


class Row(Record):
    """Costs are for each message, in the meter's unit."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False)

    case: Case
    gated: bool
    send: float
    peer: float | None
    read: float | None
    sender: float
    system: float
    spread: float
    """Of `sender`: from the first to the ninth decile, as a share of the median."""
    zerocopy_share: float
    ranges: dict[int, int]
    """How many notifications covered how many ids."""
    context_switches: float
    gigabits: float | None = None
    cycles: float | None = None
    cache_misses: float | None = None
    tcp_share: float | None = None
    """Of the client's bytes, those that neither a ring nor SMC carried."""


class Measurement(Record):
    version: int = FORMAT_VERSION
    benchmark: str
    meter: Meter
    started: datetime
    kernel: KernelInfo
    machine: MachineInfo
    rows: list[Row]
    notes: list[str] = pydantic.Field(default_factory=list)
    functions: dict[str, dict[str, float]] = pydantic.Field(default_factory=dict)
    """For each method, the share of the samples that its top kernel functions took."""

    @property
    def unit(self) -> str:
        return UNITS[self.meter]

    def select(self, **wanted: object) -> list[Row]:
        return [
            row
            for row in self.rows
            if all(getattr(row.case, key) == value for key, value in wanted.items())
        ]


def load_measurement(directory: Path) -> Measurement:
    path = directory / BENCH_FILE if directory.is_dir() else directory
    return load_json(path, FORMAT_VERSION, _SIZE_LIMIT, Measurement.model_validate)
