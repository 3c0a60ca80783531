"""Running programs on the host."""

import contextlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from zcbed.errors import ZcbedError

# An ordinary user's PATH lacks these on Debian.
_SBIN = ("/usr/sbin", "/sbin")
_INSTALL = {"apt-get": "apt-get install", "dnf": "dnf install", "pacman": "pacman -S"}
_FAMILIES = {"fedora": "dnf", "arch": "pacman"}


class Package(NamedTuple):
    purposes: list[str]
    probe: str
    names: dict[str, str]
    """By package manager."""


def packages() -> Iterator[Package]:
    for line in Path(__file__).with_name("packages.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            purposes, apt, probe, *others = line.split()
            names = dict(zip(_INSTALL, [apt, *others, apt, apt], strict=False))
            yield Package(purposes.split(","), probe, names)


def missing_packages(purpose: str) -> list[Package]:
    return [each for each in packages() if purpose in each.purposes and not _present(each.probe)]


def install_command(wanted: Sequence[Package]) -> str:
    """For this host's package manager, or for each if it has none of them."""
    present = [manager for manager in _INSTALL if _present(manager)]
    with contextlib.suppress(OSError):  # It may have the others too, to make roots of theirs.
        release = platform.freedesktop_os_release()
        family = f"{release['ID']} {release.get('ID_LIKE', '')}".split()
        present.sort(key=lambda manager: manager not in map(_FAMILIES.get, family))

    def command(manager: str) -> str:
        names = dict.fromkeys(package.names[manager] for package in wanted)
        return " ".join(["sudo", _INSTALL[manager], *(name for name in names if name != "-")])

    return ", or ".join(map(command, present[:1] or _INSTALL))


def _present(probe: str) -> bool:
    kind, _, name = probe.rpartition(":")
    if not kind:
        return os.path.exists(name) if "/" in name else bool(shutil.which(name, path=search_path()))
    try:
        if kind == "static":
            return "INTERP" not in run_tool(["readelf", "--program-headers", find_tool(name)])
        if kind == "library":
            return os.path.isabs(run_tool(["gcc", f"-print-file-name={name}"]))
        run_tool(["gcc", "-E", "-"], stdin=f"#include <{name}>")
    except ZcbedError:
        return False
    return True


def search_path() -> str:
    return os.pathsep.join((*os.get_exec_path(), *_SBIN))


def find_tool(name: str) -> Path:
    found = shutil.which(name, path=search_path())
    if found is None:
        if listed := [each for each in packages() if each.probe in (name, f"static:{name}")]:
            raise ZcbedError(
                f"{name} is not installed: {install_command(listed)}."
                " `zcbed doctor` says how to get all that is missing"
            )
        raise ZcbedError(f"{name} is not installed, or is not on PATH")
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
