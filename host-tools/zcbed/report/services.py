"""JSON for the kernel's CI services: NIPA, which is netdev's, and KernelCI's KCIDB."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from zcbed.errors import ZcbedError
from zcbed.report.model import Result, Run
from zcbed.report.runset import RunSet
from zcbed.report.text import describe_failure, printable
from zcbed.resources import digest

_ORIGIN = "zcbed"
_PAGE = "report.html"
_BRANCH_DATE = r"\d{4}-\d\d-\d\d--\d\d-\d\d\Z"
_NIPA = {"pass": "pass", "known": "pass", "skip": "skip", "fail": "fail", "error": "fail"}
_KCIDB = {"pass": "PASS", "known": "PASS", "skip": "SKIP", "fail": "FAIL", "error": "ERROR"}
_KCIDB_VERSION = {"major": 5, "minor": 3}
_EXCERPT_LIMIT = 16384

Fields = dict[str, Any]


@dataclass(frozen=True)
class Publication:
    """Where a report goes. NIPA files it under a branch, and shows its links on its own site."""

    branch: str | None = None
    url: str | None = None
    """Of the directory, once it is on the web."""

    def __post_init__(self) -> None:
        if self.branch is not None and not re.search(_BRANCH_DATE, self.branch):
            raise ZcbedError(
                f"NIPA dates a branch by the end of its name, as in net-next-2026-01-31--12-00,"
                f" and '{self.branch}' has no such end"
            )
        if self.url is not None and not re.match(r"https?://\S+$", self.url):
            raise ZcbedError(f"--url takes an http or https address, not '{self.url}'")


def nipa_json(results: RunSet, publication: Publication) -> Iterator[str]:
    link = f"{publication.url.rstrip('/')}/{_PAGE}" if publication.url else _PAGE

    def entries() -> Iterator[Fields]:
        for name, result in results.results():
            crashes = [finding.headline for finding in result.every_finding() if finding.report]
            yield {
                "group": _ORIGIN if results.plain else f"{_ORIGIN} {name}",
                "test": result.id,
                "result": _NIPA[result.outcome],
                "link": link,
                "time": result.seconds,
                **({"crashes": crashes} if crashes else {}),
            }
        if gaps := results.gaps():
            yield {"group": _ORIGIN, "test": gaps[0], "result": "fail", "link": link}

    kernel = next(iter(results.runs.values())).kernel
    head = {
        "executor": _ORIGIN,
        "branch": publication.branch or kernel.commit or kernel.spec,
        "start": results.started.isoformat(),
        "end": results.finished.isoformat(),
        "link": link,
    }
    return _with_list(head, "results", entries())


def kcidb_json(results: RunSet) -> Iterator[str]:
    runs = results.runs
    # Shards must name a kernel alike, and a later run must not overwrite this one's tests.
    ids = {name: _id(name, run.kernel.fingerprint) for name, run in runs.items()}
    head = {
        "version": _KCIDB_VERSION,
        "checkouts": [_checkout(ids[name], name, run) for name, run in runs.items()],
        "builds": [_build(ids[name], run) for name, run in runs.items()],
    }
    tests = (_test(ids[name], runs[name], result) for name, result in results.results())
    return _with_list(head, "tests", tests)


def _id(*parts: str) -> str:
    return f"{_ORIGIN}:{digest(*map(printable, parts))}"


def _checkout(id_: str, name: str, run: Run) -> Fields:
    commit = run.kernel.commit or ""
    exact = re.fullmatch("[0-9a-f]{40}", commit) and not run.kernel.patches
    return {
        "id": id_,
        "origin": _ORIGIN,
        "comment": printable(name),
        **({"git_commit_hash": commit, "patchset_hash": ""} if exact else {}),
        "misc": {"release": run.kernel.release, "commit": commit, "patches": run.kernel.patches},
    }


def _build(id_: str, run: Run) -> Fields:
    return {
        "id": id_,
        "checkout_id": id_,
        "origin": _ORIGIN,
        "architecture": re.sub(r"[^a-z0-9_]", "_", run.kernel.arch.replace("aarch64", "arm64")),
        "config_name": printable(run.kernel.profile),
        "status": "PASS" if run.kernel.release else "ERROR",
    }


def _test(build_id: str, run: Run, result: Result) -> Fields:
    words = re.findall(r"[\w-]+", result.id.replace(".py::", "/"), re.ASCII)
    fields: Fields = {
        "id": _id(build_id, run.started.isoformat(), result.id),
        "build_id": build_id,
        "origin": _ORIGIN,
        "path": ".".join([_ORIGIN, *words]),
        "comment": printable(result.id),
        "status": _KCIDB[result.outcome],
        "duration": result.seconds,
    }
    if result.outcome != "pass":
        fields["log_excerpt"] = describe_failure(result, _EXCERPT_LIMIT)
    if result.known_fault:
        fields["misc"] = {"known_fault": result.known_fault}
    return fields


def _with_list(head: Fields, key: str, entries: Iterable[Fields]) -> Iterator[str]:
    yield f'{json.dumps(head).removesuffix("}")}, "{key}": ['
    yield from (
        f"{',' if index else ''}\n{json.dumps(entry)}" for index, entry in enumerate(entries)
    )
    yield "\n]}\n"
