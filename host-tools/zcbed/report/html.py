"""report.html: one file that needs no other, and that stays quick with any number of results."""

import base64
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from zcbed.options import NO_TOPOLOGY
from zcbed.report.model import OUTCOMES, Result
from zcbed.report.overview import Overview
from zcbed.report.text import describe_counts, finding_parts, printable

_PAGE = Path(__file__).with_name("page")
_EMBEDDED_EACH, _EMBEDDED_IN_ALL = 256 << 10, 16 << 20
_DETAILS = ("promise", "repeat", "explain", "console", "pcap")

Locate = Callable[[str], Path | None]
"""Finds a log or capture of the report by its name."""


def html_page(overview: Overview | None, locate: Locate, **sections: Any) -> Iterator[str]:
    import jinja2  # A run without --out needs none of this.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    script = (_PAGE / "page.js").read_text()
    return environment.get_template("page.html").generate(
        overview=overview,
        outcomes=OUTCOMES,
        describe_counts=describe_counts,
        data=_data(overview, locate) if overview else "",
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **sections,
    )


def _data(overview: Overview, locate: Locate) -> str:
    """The results as page.js reads them. Most texts repeat, so a row holds their numbers."""
    texts: dict[str, int] = {"": 0}

    def number(text: str | None) -> int:
        return texts.setdefault(text or "", len(texts))

    changes = {(name, change.id): change for name, change in overview.changes()}

    def row(name: str, result: Result) -> list[int]:
        change = changes.get((name, result.id))
        before = change.before.outcome if change and change.before else "not run"
        return [
            *map(number, (name, result.topology or NO_TOPOLOGY, result.id, result.outcome)),
            *map(number, (change.kind, before) if change else ("", "")),
            *(number(getattr(result, field)) for field in _DETAILS),
            number("\n".join(result.timeline)),
            *(number(text) for part in finding_parts(result) for text in part),
        ]

    rows = [row(name, result) for name, result in overview.results.results()]
    data = {"rows": rows, "texts": list(map(printable, texts)), "files": _files(overview, locate)}
    # Only "<" could end the script element.
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _files(overview: Overview, locate: Locate) -> dict[str, str | None]:
    """The evidence of failures in base64; None for a file that is too large, and only linked."""
    files: dict[str, str | None] = {}
    room = _EMBEDDED_IN_ALL
    for _, result in overview.results.results():
        for name in filter(None, (result.pcap, result.console)):
            if name not in files and (path := locate(name)):
                files[name] = None
                size = path.stat().st_size
                if result.outcome in ("fail", "error") and size <= min(room, _EMBEDDED_EACH):
                    files[name] = base64.b64encode(path.read_bytes()).decode()
                    room -= size
    return files
