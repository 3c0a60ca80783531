"""One thing that went wrong in a test."""

import re
from typing import Literal

import pydantic

from zcbed.errors import WAITED, without_numbers
from zcbed.machine.splats import COMPLAINT, find_splats, signature
from zcbed.resources import digest
from zcbed.schema import Record

Kind = Literal["check", "ledger", "splat", "crash", "leak", "program", "error"]
"""An `error` is the test's own or the host's, and `program` an audited program's mistake. The
others are the kernel's failures."""

_INCIDENTAL = re.compile(WAITED.pattern + r"|in \d+ s\b|\b0x[0-9a-f]{9,}|\b[0-9a-f]{16}\b")
_OF_ONE_STATEMENT = re.compile(r"(?m)^assert |failed with \w+$")


class Finding(Record):
    kind: Kind
    message: str
    place: str | None = None
    """The test's statement, as `file.py:LINE: source`, or an audited program's callers."""
    evidence: str | None = None
    """What bears the message out, and may differ in a repeat."""
    report: str | None = None
    """The kernel's own."""
    interleaving: str | None = None
    """For a race: where a CPU was held, and the command that replays just that."""
    known_fault: str | None = None

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def fingerprint(self) -> str:
        """Never read from a file, so that results of any two releases can be compared."""
        return digest(self.essence.encode(errors="backslashreplace"))

    @property
    def essence(self) -> str:
        """What a repeat of it has too, whatever the boot, the addresses and the line numbers."""
        if self.report and (found := signature(self.report)):
            return found
        # A ledger's breach is the same wherever it is noticed. `0 == 1` can mean anything.
        statement = (self.place or "").partition(": ")[2]
        own = statement if _OF_ONE_STATEMENT.search(self.message) else ""
        return f"{_INCIDENTAL.sub('', self.message).strip()}\n{own}"

    @property
    def likeness(self) -> str:
        """The same without its numbers."""
        return without_numbers(self.essence)

    @property
    def headline(self) -> str:
        reports = find_splats(self.report or "")
        return (reports[0] if reports else self.message).partition("\n")[0]

    @property
    def happened(self) -> str:
        return f"{self.message}\nat {self.place}" if self.place else self.message


def findings_in_log(what: str, log: str) -> list[Finding]:
    """One for each report. `what` is the complaint, or says how the guest was lost."""
    reports, lost, found = find_splats(log), what.startswith("the guest "), []
    for report in reports if len(reports) > 1 else [log]:
        kind: Kind = "leak" if report.startswith("unreferenced object") else "splat"
        if "Kernel panic" in report or (lost and not reports):
            kind = "crash"
        message = COMPLAINT if lost and kind == "splat" else what
        found.append(Finding(kind=kind, message=message, report=report))
    if lost and all(finding.kind == "splat" for finding in found):
        found.append(Finding(kind="crash", message=what))
    return found
