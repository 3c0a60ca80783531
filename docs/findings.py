"""The tables of docs/findings.md, from the known faults and docs/findings.toml."""

import collections
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from zcbed.report.known_faults import Fault, FaultFile
from zcbed.schema import Table, in_range, load_toml

CHECKOUT = Path(__file__).resolve().parents[1]
PAGE, DATA = CHECKOUT / "docs/findings.md", CHECKOUT / "docs/findings.toml"
_BEYOND_ANY_KERNEL = (999, 0, 0)
_MARKED_TABLE = re.compile(r"(?m)^<!-- table: (\w+) -->\n(?:\|.*\n)*")
_IDENTIFIER = re.compile(r"\b\w+\(\)|\b\w+_\w+\b")


class Described(Table):
    """A fault, with the keys that findings.toml explains."""

    name: str
    entries: tuple[Fault, ...]
    table: Literal["sockets", "vhost", "interfaces", "xdp", "races", "fixed", "taste"]
    effect: str
    seen: str
    zcopytx: bool = False
    patch: int | None = None
    upstream: str = ""

    @property
    def patch_file(self) -> Path:
        [file] = (CHECKOUT / "vm/patches/fixes").glob(f"{self.patch:04}-*.patch")
        return file

    @property
    def test(self) -> str:
        return self.entries[0].tests[0].partition("[")[0]


def described_faults() -> list[Described]:
    entries = collections.defaultdict(list)
    files = (CHECKOUT / "guest-tests").rglob("known-faults.toml")
    # A fault's first entry stands for it, and the races only repeat those that need no race.
    for file in sorted(files, key=lambda file: (file.parent.name == "races", file)):
        for entry in load_toml(file, FaultFile).fault:
            entries[entry.name].append(entry)
    data = tomllib.loads(DATA.read_text())
    if lone := data.keys() ^ entries.keys():
        raise SystemExit(f"{DATA} and the known faults do not both have: {', '.join(sorted(lone))}")
    faults = [Described(name=name, entries=entries[name], **keys) for name, keys in data.items()]
    for fault in faults:
        ranges = (kernels for entry in fault.entries for kernels in entry.kernels)
        if in_range(_BEYOND_ANY_KERNEL, *ranges) == (fault.table == "fixed"):
            raise SystemExit(f"{fault.name}: its kernels must have an end exactly if it is fixed")
    return faults


def _name(fault: Described) -> str:
    notes = {
        "**memory safety**": fault.entries[0].memory_safety,
        "zcopytx": fault.zcopytx,
        f"needs {fault.entries[0].checker}": fault.entries[0].checker,
    }
    return "<br>".join([f"`{fault.name}`", *(note for note, holds in notes.items() if holds)])


def _cause(fault: Described) -> str:
    reasons = dict.fromkeys(entry.reason for entry in fault.entries)
    return _IDENTIFIER.sub(r"`\g<0>`", " ".join(reasons)).removesuffix(".")


def _patch(fault: Described) -> str:
    return f"[{fault.patch}](../{fault.patch_file.relative_to(CHECKOUT)})" if fault.patch else ""


_COLUMNS: dict[str, Callable[[Described], str]] = {
    "Fault": _name,
    "Symptom": lambda fault: fault.effect,
    "Cause": _cause,
    "Seen on": lambda fault: fault.seen,
    "Test": lambda fault: f"`{fault.test}`",
}
_OPEN_COLUMNS = _COLUMNS | {"Patch": _patch}
_FIXED_COLUMNS = _COLUMNS | {
    "Kernels": lambda fault: "<br>".join(f"`{kernels}`" for kernels in fault.entries[0].kernels),
    "Fix": lambda fault: fault.upstream and f"`{fault.upstream}`",
}


def _counts(faults: list[Described]) -> list[list[str]]:
    tables = collections.Counter(fault.table for fault in faults)
    counts = {
        "[Open](#open)": len(faults) - tables["fixed"] - tables["taste"],
        "Of these, with a [patch](#the-patches)": sum(bool(fault.patch) for fault in faults),
        "[Fixed upstream](#fixed-upstream)": tables["fixed"],
        "[Matters of taste](#matters-of-taste)": tables["taste"],
    }
    return [["Faults", "Number"], *([label, str(count)] for label, count in counts.items())]


def _rows(table: str, faults: list[Described]) -> list[list[str]]:
    if table == "counts":
        return _counts(faults)
    columns = {"fixed": _FIXED_COLUMNS, "taste": _COLUMNS}.get(table, _OPEN_COLUMNS)
    listed = (fault for fault in faults if fault.table == table)
    return [list(columns), *([cell(fault) for cell in columns.values()] for fault in listed)]


def page() -> str:
    """The page as it is, with each table that follows a mark written anew."""
    faults = described_faults()

    def table(mark: re.Match[str]) -> str:
        head, *rows = _rows(mark[1], faults)
        first, *others = (f"| {' | '.join(row)} |\n" for row in (head, *rows))
        return f"<!-- table: {mark[1]} -->\n{first}{'|---' * len(head)}|\n{''.join(others)}"

    return _MARKED_TABLE.sub(table, PAGE.read_text())
