"""What the user asks to have audited."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from zcbed.audit.elf import read_elf
from zcbed.errors import ZcbedError
from zcbed.kernel.arch import Architecture
from zcbed.net.topology import Family
from zcbed.report.text import printable
from zcbed.tools import search_path

DEFAULT_SECONDS = 60


@dataclass(frozen=True)
class Program:
    argv: tuple[str, ...]
    peer: str | None = None
    """A command line that takes the sink's place."""
    family: Family = "ipv4"
    seconds: float = DEFAULT_SECONDS

    @property
    def name(self) -> str:
        """Fit for a test's id."""
        return re.sub(r"[^\w.+-]+", "_", os.path.basename(self.argv[0]), flags=re.ASCII)

    def file(self) -> Path:
        word = self.argv[0]
        found = word if "/" in word else shutil.which(word, path=search_path())
        if not found:
            hint = f"; for the file here, write ./{word}" if os.path.isfile(word) else ""
            raise self._refusal(f"is not on PATH{hint}")
        if not os.path.exists(found):
            raise self._refusal("does not exist")
        if not os.path.isfile(found) or not os.access(found, os.R_OK | os.X_OK):
            raise self._refusal("is not an executable file")
        return Path(found)

    def check_runs_on(self, arch: Architecture) -> None:
        file = self.file()
        if elf := read_elf(file):
            if elf.machine != arch.name:
                raise self._refusal(f"is for {elf.machine}, and the kernel for {arch.name}")
            if elf.interpreter and not os.path.exists(elf.interpreter):
                loader = os.fsdecode(elf.interpreter)
                raise self._refusal(f"needs {loader}, which this host lacks; link it with -static")
            return
        with file.open("rb") as stream:
            if stream.read(2) != b"#!":
                raise self._refusal("is neither an ELF program nor a script that starts with #!")
        if arch.cross_prefix:
            raise self._refusal(f"is a script, and the host's interpreter is not for {arch.name}")

    def _refusal(self, problem: str) -> ZcbedError:
        return ZcbedError(printable(f"the program '{self.argv[0][:200]}' {problem}"))
