"""Which test runs in which cell, and in what order."""

import functools
import itertools
import os
import re
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import TypeVar

import pytest

from zcbed.errors import ZcbedError, unknown_name
from zcbed.kernel.model import KernelRequest
from zcbed.net.topology import FAMILIES, PROTOCOLS, Topology, load_topology
from zcbed.plugin.testbed import (
    CELL_FIXTURE,
    Cell,
    Testbed,
    boot_arguments_of,
    cell_of,
    uses_testbed,
)
from zcbed.resources import data_path

NameT = TypeVar("NameT", bound=str)


def full_id(item: pytest.Item) -> str:
    """An id that is the same from a checkout and from a wheel, and that `zcbed run` accepts."""
    file = file_name(item.path, item.config.invocation_params.dir)
    return f"{file}::{item.nodeid.partition('::')[2]}"


@functools.cache
def file_name(file: Path, working_directory: Path) -> str:
    base = data_path("") if _is_shipped(file) else working_directory
    return str(file.relative_to(base) if file.is_relative_to(base) else file)


def _is_shipped(file: Path) -> bool:
    return file.is_relative_to(data_path("guest-tests"))


def _is_meant_for(item: pytest.Item, kernel: KernelRequest) -> bool:
    """A shipped test of a series is for a kernel that is given the series, unless it is named."""
    marker = item.get_closest_marker("series")
    if not (marker and _is_shipped(item.path)):
        return True
    given = {part.strip().lower() for patch in kernel.patches for part in Path(patch).parts}
    # `check --each` gives a series' patches as files of its own, but keeps its fragment.
    given |= {Path(fragment).stem for fragment in kernel.fragments}
    return not given.isdisjoint(marker.args) or _is_named(item)


def _is_named(item: pytest.Item) -> bool:
    """By its directory or less, or by a word of -k. A word that picks cells names no test."""
    config, name = item.config, full_id(item).partition("[")[0]
    words = set(re.findall(r"[^\s()]+", config.option.keyword.lower())) - {"and", "or", "not"}
    places = (os.path.abspath(argument.partition("::")[0]) for argument in config.args)
    return any(Path(place).is_relative_to(item.path.parent) for place in places) or any(
        word.partition("[")[0] in name for word in words
    )


class Selection:
    def __init__(self, testbed: Testbed) -> None:
        self._testbed = testbed
        self._named: dict[str, Topology] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if CELL_FIXTURE in metafunc.fixturenames:
            cells: list[Cell] = []
            with self._testbed.refusing_bad_input():
                cells = self._cells(metafunc)
            # With no parameter at all, pytest would report a skip.
            metafunc.parametrize(CELL_FIXTURE, cells or [None], indirect=True, ids=str)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        testbed = self._testbed
        testbed.active |= any(map(uses_testbed, items))
        if testbed.active:
            with testbed.refusing_bad_input():
                complete = not testbed.options.topologies and not any(
                    "[" in argument for argument in testbed.config.args
                )
                testbed.known_faults.check_names(list(map(full_id, items)), cells=complete)
                items[:] = filter(self._wanted, items)
        yield
        if testbed.active:
            # Few boots, and each path built once.
            items.sort(key=_place)
            cells = filter(None, map(cell_of, items))
            testbed.needed_topologies = list(dict.fromkeys(cell.topology for cell in cells))

    def _wanted(self, item: pytest.Item) -> bool:
        options = self._testbed.options
        races, fixtures = options.races, getattr(item, "fixturenames", ())
        raced = races is not None and ("cpu_hold" if races.narrowed else "cpus") in fixtures
        if races and races.alone and not raced:
            return False
        if not uses_testbed(item):
            return True
        slow = item.get_closest_marker("slow")
        named = slow and slow.kwargs.get("unless_named") and options.topologies
        if slow and not (options.slow or raced or named):
            return False
        if not _is_meant_for(item, options.kernel):
            return False
        if CELL_FIXTURE in fixtures:
            return cell_of(item) is not None
        only_real = options.topologies and len(options.real_topologies) == len(options.topologies)
        return not (only_real and _is_shipped(item.path))

    def _cells(self, metafunc: pytest.Metafunc) -> list[Cell]:
        marker = metafunc.definition.get_closest_marker("on")
        names, axes = (marker.args, marker.kwargs) if marker else ((), {})
        selected = self._testbed.topologies
        try:
            topologies = [self._topology(name, metafunc.definition.path) for name in names]
            protocols = _choose("protocol", axes.get("protocol", PROTOCOLS), PROTOCOLS)
            families = _choose("family", axes.get("family", FAMILIES), FAMILIES)
        except ZcbedError as error:
            raise ZcbedError(f"{full_id(metafunc.definition)}: {error}") from error
        if self._testbed.options.topologies:
            topologies = [selected[t.name] for t in topologies if t.name in selected]
        topologies = topologies if names else list(selected.values())
        if "cell" not in metafunc.fixturenames:
            return [Cell(topology) for topology in topologies]
        return list(itertools.starmap(Cell, itertools.product(topologies, protocols, families)))

    def _topology(self, name: str, test_file: Path) -> Topology:
        if name in self._testbed.topologies:
            return self._testbed.topologies[name]
        source = str(test_file.parent / name) if name.lower().endswith(".toml") else name
        if source not in self._named:
            self._named[source] = load_topology(source)
        return self._named[source]


def _choose(kind: str, wanted: str | Sequence[str], choices: Sequence[NameT]) -> list[NameT]:
    names = [name.lower() for name in ([wanted] if isinstance(wanted, str) else wanted)]
    for name in names:
        if name not in choices:
            raise unknown_name(kind, name, choices)
    return [choice for choice in choices if choice in names]


def _place(item: pytest.Item) -> tuple[tuple[str, ...], str]:
    cell = cell_of(item)
    # A failure shows soonest, and means most, on the plain NIC; tests without a path go last.
    name = "~" if cell is None else "" if cell.topology.name == "virtio" else cell.topology.name
    # What a topology `loads` stays, and any other path after it would need a new guest.
    return boot_arguments_of(item), f"}}{name}" if cell and cell.topology.file.loads else name
