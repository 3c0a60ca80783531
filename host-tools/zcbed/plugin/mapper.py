"""Tell with each test's result which of the kernel's code it ran."""

import base64
import dataclasses
import zlib
from collections.abc import Generator

import numpy as np
import pytest
from numpy.typing import NDArray

from zcbed.machine.block_plugin import BlockPlugin
from zcbed.net.lab import Lab
from zcbed.net.path import NetworkPath
from zcbed.plugin.testbed import TESTBED, boot_arguments_of, uses_testbed
from zcbed.report.journal import Executed

Marks = NDArray[np.bool_]


class Mapper:
    """A test also depends on the code that booted its guest and built its path."""

    def __init__(self, text: range) -> None:
        self._text = text
        self._lab: Lab | None = None
        self._path: NetworkPath | None = None
        self._guest: str | None = None
        self._of_guest: Marks
        self._has_nics: bool

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._guest = " ".join(boot_arguments_of(item)) if uses_testbed(item) else None
        if self._guest is not None and not self._lab:
            self._attach(item.config.stash[TESTBED].lab)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object]
    ) -> Generator[None, object, object]:
        value = yield
        path = self._lab.current_path if self._lab else None
        if fixturedef.argname == "trial" and path and path is not self._path:
            self._path, built = path, self._take()
            if path.topology.file.nic and not self._has_nics:  # They are prepared only once.
                self._of_guest, self._has_nics = self._of_guest | built, True
            self._inherited = packed(self._of_guest | built)
        return value

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (entry := getattr(report, "zcbed_entry", None)) and self._guest is not None:
            own = packed(self._take())
            executed = Executed(guest=self._guest, own=own, inherited=self._inherited)
            entry["executed"] = executed.model_dump()
            if self._lab and self._path and self._lab.current_path is not self._path:
                self._path, self._inherited = None, packed(self._of_guest)

    def _attach(self, lab: Lab) -> None:
        self._lab, self._plugin = lab, BlockPlugin(lab.kernel, self._text)
        lab.spec = dataclasses.replace(
            lab.spec,
            accel="tcg",
            restorable=False,  # The boot must be seen too.
            boot_arguments=(*lab.spec.boot_arguments, "nokaslr"),
            qemu_arguments=(*lab.spec.qemu_arguments, *self._plugin.qemu_arguments),
        )
        lab.after_boot.append(self._booted)
        self._booted()

    def _booted(self) -> None:
        self._of_guest, self._has_nics = self._take(), False
        self._inherited = packed(self._of_guest)

    def _take(self) -> Marks:
        shared = np.frombuffer(self._plugin.marks, np.bool_)
        taken = shared.copy()
        shared[taken] = False  # The guest runs on, and what it marks now must stay.
        return taken


def packed(marks: Marks) -> str:
    return base64.b64encode(zlib.compress(np.packbits(marks).tobytes(), 1)).decode()


def marked(text: str) -> NDArray[np.intp]:
    """The indices of the granules."""
    octets = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    places = np.flatnonzero(octets != 0)  # Few are, so this is quicker than to unpack all.
    bits = np.flatnonzero(np.unpackbits(octets[places]).view(np.bool_))
    indices: NDArray[np.intp] = places[bits >> 3] * 8 + (bits & 7)
    return indices
