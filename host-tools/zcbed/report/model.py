"""results.json, which every other report is made from. See docs/results.md."""

import collections
import re
from collections.abc import Iterable
from typing import Literal, get_args

import pydantic

from zcbed.kernel.model import Kernel, KernelRequest
from zcbed.report.finding import Finding, Kind, findings_in_log
from zcbed.report.reach import Reach
from zcbed.report.verdict import Verdict
from zcbed.schema import Record

FORMAT_VERSION = 1
RESULTS_FILE = "results.json"
SIZE_LIMIT = 1 << 30

Outcome = Literal["pass", "fail", "known", "skip", "error"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


class Result(Record):
    id: str
    outcome: Outcome
    seconds: float = 0
    topology: str | None = None
    protocol: str | None = None
    family: str | None = None
    promise: str = ""
    findings: list[Finding] | None = None
    """None if there are none, and in what was stored before a result could have several."""
    message: str = ""
    splat: str | None = None
    known_fault: str | None = None
    """These three sum the findings up. The message may also be the reason for a skip."""
    timeline: list[str] = pydantic.Field(default_factory=list)
    repeat: str | None = None
    explain: str | None = None
    console: str | None = None
    pcap: str | None = None
    reach: Reach | None = None
    """Of a test that holds a CPU."""

    def every_finding(self) -> list[Finding]:
        if self.findings or self.outcome in ("pass", "skip"):
            return self.findings or []
        message, *place = re.split(r"\nat (?=[^\n]+\.py:\d+: [^\n]*\Z)", self.message)
        kind: Kind = "error" if self.outcome == "error" else "check"
        found = [Finding(kind=kind, message=message, place="".join(place) or None)]
        found = findings_in_log(message, self.splat) if self.splat else found
        excuse = self.known_fault or (self.message if self.outcome == "known" else None)
        return [finding.model_copy(update={"known_fault": excuse}) for finding in found]

    def known_faults(self) -> list[str]:
        return list(dict.fromkeys(f.known_fault for f in self.every_finding() if f.known_fault))

    def enter(self, findings: Iterable[Finding], *, strict: bool = False) -> None:
        """Add what is new, and decide the outcome: `known` only if every finding is excused."""
        distinct: dict[tuple[str, str | None], Finding] = {}
        for finding in (*(self.findings or ()), *findings):
            distinct.setdefault((finding.fingerprint, finding.known_fault), finding)
        if not distinct:
            return
        self.findings = list(distinct.values())
        errors = [finding for finding in self.findings if finding.kind == "error"]
        faults = [finding for finding in self.findings if finding.kind != "error"]
        unexcused = [finding for finding in faults if not finding.known_fault]
        failures = unexcused or (faults if strict else [])
        self.outcome = "fail" if failures else "error" if errors else "known"
        leading = failures or errors or faults
        first = next((finding for finding in leading if finding.report), leading[0])
        self.message, self.splat, self.known_fault = first.happened, first.report, first.known_fault


class KernelInfo(Record):
    spec: str
    release: str
    version: str
    arch: str
    image: str
    fingerprint: str
    commit: str | None = None
    config_hash: str | None = None
    patches: list[str] = pydantic.Field(default_factory=list)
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

    @property
    def lacks_virtio_net(self) -> bool:
        return (self.network or "").startswith("e1000")


class Run(Record):
    version: int = FORMAT_VERSION
    started: pydantic.AwareDatetime
    finished: pydantic.AwareDatetime
    kernel: KernelInfo
    machine: MachineInfo
    selected: int
    """How many tests were to run. A run that stopped early has fewer results."""
    notes: list[str] = pydantic.Field(default_factory=list)
    files: list[str] = pydantic.Field(default_factory=list)
    """The logs and captures that belong to this run, relative to its directory."""
    tests: list[Result] = pydantic.Field(fail_fast=True)

    def counts(self) -> collections.Counter[Outcome]:
        return collections.Counter(result.outcome for result in self.tests)

    def reaches(self) -> list[Reach]:
        return [result.reach for result in self.tests if result.reach]

    def verdict(self) -> Verdict:
        return verdict_on(self.counts(), complete=len(self.tests) >= self.selected)


def verdict_on(counts: collections.Counter[Outcome], *, complete: bool) -> Verdict:
    doubtful = counts["error"] or not complete or not counts["pass"] + counts["known"]
    return Verdict.worded(("PASS", "FAIL", "NO VERDICT"), counts["fail"], doubtful)
