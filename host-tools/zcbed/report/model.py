"""results.json, which every other report is made from. See docs/results.md."""

import collections
import json
from datetime import datetime
from typing import Literal, get_args

import pydantic

from zcbed.kernel.model import Kernel, KernelRequest

FORMAT_VERSION = 1
RESULTS_FILE = "results.json"
SIZE_LIMIT = 1 << 30
NO_TOPOLOGY = "none"
"""Where a topology is named, this stands for the tests that use none."""

Outcome = Literal["pass", "fail", "known", "skip", "error"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


class Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(defer_build=True)


class Result(Record):
    id: str
    outcome: Outcome
    seconds: float = 0
    topology: str | None = None
    protocol: str | None = None
    family: str | None = None
    promise: str = ""
    message: str = ""
    splat: str | None = None
    known_fault: str | None = None
    timeline: list[str] = []
    repeat: str | None = None
    explain: str | None = None
    console: str | None = None
    pcap: str | None = None


class KernelInfo(Record):
    spec: str
    release: str
    version: str
    arch: str
    image: str
    fingerprint: str
    commit: str | None = None
    config_hash: str | None = None
    patches: list[str] = []
    profile: str = "default"

    @classmethod
    def unavailable(cls, request: KernelRequest) -> "KernelInfo":
        """Of a kernel that could not be fetched or built."""
        unknown = dict.fromkeys(("release", "version", "image", "fingerprint"), "")
        known = {"spec": request.spec, "arch": request.architecture.name}
        return cls.model_validate(unknown | known | {"profile": request.profile})

    @classmethod
    def of(cls, request: KernelRequest, kernel: Kernel) -> "KernelInfo":
        return cls(
            spec=request.spec,
            release=kernel.release,
            version=".".join(map(str, kernel.version)),
            arch=kernel.arch,
            image=str(kernel.image),
            fingerprint=kernel.fingerprint,
            commit=kernel.commit,
            config_hash=kernel.config_hash,
            patches=list(kernel.patches),
            profile=request.profile,
        )


class MachineInfo(Record):
    qemu: str
    accel: str | None = None
    network: str | None = None
    append: str = ""


class Run(Record):
    version: int = FORMAT_VERSION
    started: pydantic.AwareDatetime
    finished: pydantic.AwareDatetime
    kernel: KernelInfo
    machine: MachineInfo
    selected: int
    """How many tests were to run. A run that stopped early has fewer results."""
    notes: list[str] = []
    files: list[str] = []
    """The logs and captures that belong to this run, relative to its directory."""
    tests: list[Result]

    def as_json(self) -> str:
        return json.dumps(self.model_dump(exclude_none=True), default=datetime.isoformat)

    def counts(self) -> collections.Counter[Outcome]:
        return collections.Counter(result.outcome for result in self.tests)

    def exit_status(self) -> int:
        counts = self.counts()
        if counts["fail"]:
            return 1
        executed = counts["pass"] + counts["known"]
        return 2 if counts["error"] or not executed or len(self.tests) < self.selected else 0
