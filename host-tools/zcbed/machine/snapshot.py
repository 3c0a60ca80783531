"""A guest that was saved as its agent came up, and is restored in place of a boot."""

import contextlib
import shlex
import zlib
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.inventory import Entry, keep_newest
from zcbed.machine.qemu import Qemu
from zcbed.resources import cache_dir, cached, digest, mark_used

_SECTION, _FORMAT, _KEPT = "guests", 1, 16
_STATE, _CONSOLE, _GREETING, _CHECKSUM = "state", "console", "greeting", "checksum"


class Snapshot:
    def __init__(self, *machine: str) -> None:
        """`machine` must tell apart any two guests that could behave differently."""
        self._directory = cache_dir(_SECTION) / f"{digest(*machine)}-v{_FORMAT}"

    def console(self) -> bytes | None:
        """What the boot printed, if there is a saved guest."""
        with contextlib.suppress(OSError):
            return (self._directory / _CONSOLE).read_bytes()
        self.discard()
        return None

    def qemu_arguments(self) -> list[str]:
        # The only way to read a file that all releases of QEMU have.
        return ["-incoming", f"exec:exec cat {shlex.quote(str(self._directory / _STATE))}"]

    def greeting(self) -> bytes | None:
        """The agent's first words, unless anything is damaged. QEMU would not notice that."""
        with contextlib.suppress(OSError, ValueError):
            if (self._directory / _CHECKSUM).read_text() == _checksum(self._directory):
                mark_used(self._directory)
                return (self._directory / _GREETING).read_bytes()
        return None

    def save(self, qemu: Qemu, greeting: bytes) -> None:
        """A guest that cannot be saved, for want of room or in this QEMU, is booted next time."""

        def fill(directory: Path) -> None:
            with (directory / _STATE).open("wb") as state:
                qemu.save(state)
            (directory / _CONSOLE).write_text(qemu.console)
            (directory / _GREETING).write_bytes(greeting)
            (directory / _CHECKSUM).write_text(_checksum(directory))

        with contextlib.suppress(OSError, ZcbedError):
            cached(_SECTION, self._directory.name, fill)
            keep_newest(_SECTION, _KEPT)

    def discard(self) -> None:
        with contextlib.suppress(ZcbedError, OSError):
            Entry(self._directory, 0).remove()


def _checksum(directory: Path) -> str:
    checksum = zlib.crc32(directory.stem.encode())
    for name in (_CONSOLE, _GREETING, _STATE):
        with (directory / name).open("rb") as file:
            while part := file.read(1 << 20):
                checksum = zlib.crc32(part, checksum)
    return str(checksum)
