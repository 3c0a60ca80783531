"""A matrix file, and the kernels and topologies that it stands for."""

import fnmatch
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from zcbed.errors import ZcbedError, unknown_name
from zcbed.kernel.arch import target_name
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.recipe import PROFILES
from zcbed.net.topology import Topology, load_topologies, shipped_files, shipped_names
from zcbed.options import NO_TOPOLOGY, SuiteOptions
from zcbed.report.runset import kernel_name
from zcbed.schema import FirstVersion, OneOrMany, Table, Text, load_toml

CELL_LIMIT = 10_000


def _normal_spec(spec: str) -> str:
    lower = spec.lower()
    return lower if lower == "host" or lower.startswith(("debian:", "debian-source:")) else spec


def _as_table(kernel: Any) -> Any:
    return {"spec": kernel} if isinstance(kernel, str) else kernel


def _as_series(patches: Any) -> Any:
    return list(filter(str.strip, [patches])) if isinstance(patches, str) else patches


def _not_empty(entries: tuple[Any, ...]) -> tuple[Any, ...]:
    if not entries:
        raise ValueError("the list is empty, and so is the matrix")
    return entries


_Texts = Annotated[tuple[Text, ...], OneOrMany]
_Axis = AfterValidator(_not_empty)


class KernelEntry(Table):
    spec: Annotated[Text, AfterValidator(_normal_spec)]
    name: Text | None = None
    patches: _Texts = ()
    config: _Texts = ()


class Exclusion(Table):
    kernel: str | None = None
    topology: str | None = None
    patch: str | None = None
    profile: str | None = None
    append: str | None = None
    architecture: str | None = None


class MatrixFile(Table):
    version: FirstVersion = 1
    kernels: Annotated[
        tuple[Annotated[KernelEntry, BeforeValidator(_as_table)], ...], OneOrMany, _Axis
    ]
    topologies: Annotated[_Texts, _Axis]
    patches: Annotated[
        tuple[Annotated[tuple[Text, ...], BeforeValidator(_as_series)], ...], OneOrMany, _Axis
    ] = ((),)
    profiles: Annotated[_Texts, _Axis] = ("default",)
    append: Annotated[tuple[str, ...], OneOrMany, _Axis] = ("",)
    architectures: _Texts = ()
    exclude: tuple[Exclusion, ...] = ()
    tests: _Texts = ()
    known_faults: _Texts = ()
    slow: bool = Field(default=False, strict=True)
    strict: bool = Field(default=False, strict=True)


@dataclass(frozen=True)
class Variant:
    """One kernel, booted in one way: a column of the grid."""

    name: str
    request: KernelRequest
    append: str
    topologies: tuple[str, ...]


@dataclass(frozen=True)
class Matrix:
    variants: tuple[Variant, ...]
    topologies: dict[str, Topology]
    tests: tuple[str, ...]
    options: SuiteOptions
    """What all cells share."""
    keyword: str | None


def load_matrix(path: Path, keyword: str | None = None) -> Matrix:
    file, home = load_toml(path, MatrixFile), path.absolute().parent
    try:
        sources = _topology_sources(file, home)
        topologies = load_topologies(source for source in sources if source != NO_TOPOLOGY)
        names = [*topologies, NO_TOPOLOGY] if NO_TOPOLOGY in sources else list(topologies)
        variants = _distinct(_variants(file, home, names))
        if not variants:
            raise ZcbedError("the exclusions leave the matrix empty")
    except ZcbedError as error:
        raise ZcbedError(f"{path}: {error}") from error
    options = SuiteOptions(
        topologies=sources,
        slow=file.slow,
        known_faults=tuple(home / os.path.expanduser(name) for name in file.known_faults),
        strict=file.strict,
    )
    tests = tuple(_beside(home, test, "::") for test in file.tests)
    return Matrix(variants, topologies, tests, options, keyword)


def _topology_sources(file: MatrixFile, home: Path) -> tuple[str, ...]:
    sources: list[str] = []
    for typed in file.topologies:
        if typed.lower() == "all":
            sources += [*shipped_names(), NO_TOPOLOGY]
        elif typed.lower() in (*shipped_files(), NO_TOPOLOGY):
            sources.append(typed.lower())
        else:
            sources.append(_beside(home, typed))
    return tuple(dict.fromkeys(sources))


def _variants(file: MatrixFile, home: Path, topologies: list[str]) -> Iterator[Variant]:
    profiles = [profile.lower() for profile in file.profiles]
    for profile in set(profiles) - set(PROFILES):
        raise unknown_name("profile", profile, PROFILES)
    targets: list[str | None] = [*map(target_name, file.architectures)] or [None]
    appends = [" ".join(text.split()) for text in file.append]
    axes = (file.kernels, file.patches, profiles, targets, appends)
    if (size := math.prod(map(len, axes)) * len(topologies)) > CELL_LIMIT:
        raise ZcbedError(f"{size} cells are more than the limit of {CELL_LIMIT}")
    SuiteOptions(append=tuple(appends))

    unused = set(file.exclude)
    for entry, series, profile, target, append in itertools.product(*axes):
        place = {
            "kernel": entry.name or entry.spec,
            "patch": " ".join(series),
            "profile": profile,
            "architecture": target or "x86_64",
            "append": append,
        }
        kept = []
        for topology in topologies:
            cell = place | {"topology": topology}
            matching = {rule for rule in file.exclude if _excludes(rule, cell)}
            unused -= matching
            kept += [] if matching else [topology]
        patches = [*entry.patches, *series]
        request = KernelRequest(
            _beside(home, entry.spec, "@"),
            tuple(_beside(home, patch) for patch in patches),
            tuple(_beside(home, fragment) for fragment in entry.config),
            profile,
            arch=target,
        )
        shown = list(series) if entry.name else [*patches, *entry.config]
        name = kernel_name(place["kernel"], shown, profile, place["architecture"], append)
        if kept:
            yield Variant(name, request, append, tuple(kept))
    for number, rule in enumerate(file.exclude, 1):
        if rule in unused:
            raise ZcbedError(f"exclude #{number} matches no cell")


def _excludes(rule: Exclusion, cell: dict[str, str]) -> bool:
    return all(
        fnmatch.fnmatchcase(cell[axis].lower(), " ".join(pattern.lower().split()))
        for axis, pattern in rule
        if pattern is not None
    )


def _distinct(variants: Iterator[Variant]) -> tuple[Variant, ...]:
    by_name: dict[str, Variant] = {}
    for variant in variants:
        if by_name.setdefault(variant.name, variant) != variant:
            raise ZcbedError(f"two different kernels are named '{variant.name}'")
    return tuple(by_name.values())


def _beside(home: Path, typed: str, separator: str = "\0") -> str:
    """A path is relative to the matrix file. Anything else is a name, and stays as it is."""
    file = typed.partition(separator)[0]
    return str(home / typed) if file and os.path.exists(home / file) else typed
