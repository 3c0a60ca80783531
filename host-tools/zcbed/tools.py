"""Running programs on the host."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from zcbed.errors import ZcbedError

# An ordinary user's PATH lacks these on Debian.
_SBIN = ("/usr/sbin", "/sbin")


class Package(NamedTuple):
    purpose: str
    name: str
    probe: str


def packages() -> list[Package]:
    lines = Path(__file__).with_name("packages.txt").read_text().splitlines()
    return [Package(*line.split()) for line in lines if line and not line.startswith("#")]


def search_path() -> str:
    return os.pathsep.join((*os.get_exec_path(), *_SBIN))


def find_tool(name: str) -> Path:
    found = shutil.which(name, path=search_path())
    if found is None:
        raise ZcbedError(f"{name} is not installed; `zcbed doctor` says how to get it")
    return Path(found).absolute()


def dying_with_parent() -> list[str]:
    """A prefix that has the kernel end a command with its caller, even after SIGKILL."""
    return [str(find_tool("setpriv")), "--pdeathsig", "KILL"]


def run_tool(
    argv: Sequence[str | Path],
    *,
    stdin: str = "",
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    """Run a program to its end and return its output. `env` adds to the environment."""
    words = [str(word) for word in argv]
    done = subprocess.run(
        [find_tool(words[0]), *words[1:]],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        cwd=cwd,
        env={**os.environ, "PATH": search_path(), "LC_ALL": "C", **(env or {})},
    )
    if done.returncode:
        output = (done.stdout + done.stderr).strip()[-2000:]
        raise ZcbedError(f"`{shlex.join(words)}` exited with {done.returncode}:\n{output}")
    return done.stdout
