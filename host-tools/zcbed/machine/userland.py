"""The programs in a guest: the host's own, or Debian's builds for another architecture."""

import re
import shutil
import tempfile
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.apt import Archive
from zcbed.kernel.arch import Architecture
from zcbed.resources import cached, digest
from zcbed.tools import find_tool, run_tool

GUEST_TOOLS = ("ip", "tc", "bridge", "ethtool", "tcpdump", "nft", "bash")
_PACKAGES = ("busybox-static", "iproute2", "ethtool", "tcpdump", "nftables", "bash")
_SUITE = "bookworm"
# What each level of the x86-64 ABI adds to QEMU's qemu64. With XSAVE but no XSAVEOPT, a guest of
# QEMU 7.2 hangs in its boot.
_LEVELS = {
    2: ("ssse3", "sse4.1", "sse4.2", "popcnt"),
    3: ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave", "xsaveopt"),
}


def guest_programs(arch: Architecture) -> list[Path]:
    """GUEST_TOOLS, and last a static busybox."""
    names = (*GUEST_TOOLS, "busybox")
    if not arch.cross_prefix:
        return [find_tool(name) for name in names]
    return [_find(_debian_root(arch), f"*bin/{name}") for name in names]


def stage_programs(arch: Architecture, root: Path) -> None:
    programs = guest_programs(arch)
    for program in programs:
        shutil.copy(program, root / "usr/bin")
    for name, library in _libraries(arch, programs[:-1]).items():
        staged = root / name.lstrip("/")
        staged.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, staged)
    for applet in run_tool(["busybox", "--list"]).split():
        if not (root / "usr/bin" / applet).exists():
            (root / "usr/bin" / applet).symlink_to("busybox")


def needed_cpu_features(root: Path) -> str:
    """The suffix for QEMU's `-cpu`. RHEL 9 builds for x86-64-v2, and RHEL 10 for v3."""
    files = [file for file in (root / "usr").rglob("*") if file.is_file() and not file.is_symlink()]
    notes = run_tool(["readelf", "--notes", *(file for file in files if _is_elf(file))])
    level = max(map(int, re.findall(r"ISA needed:.*x86-64-v(\d)", notes)), default=1)
    return "".join(f",+{name}" for at, names in _LEVELS.items() if at <= level for name in names)


def _is_elf(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == b"\x7fELF"


def _libraries(arch: Architecture, programs: list[Path]) -> dict[str, Path]:
    """Each file that the programs load, by its path in the guest."""
    if not arch.cross_prefix:
        # Not the builds for this host's CPU, which a guest's loader would not look for.
        plain = re.sub(
            r"/glibc-hwcaps/[^/]+/(\S+?\.so\.\d+)\S*", r"/\1", run_tool(["ldd", *programs])
        )
        loaded = re.findall(r"(/\S+) \(0x", plain)
        return {name: Path(name) for name in loaded}
    found: dict[str, Path] = {}
    unread = list(programs)
    while unread:
        for name in re.findall(r"NEEDED.*\[(.+)\]", run_tool(["readelf", "-d", unread.pop()])):
            if f"lib/{name}" not in found:
                found[f"lib/{name}"] = _find(_debian_root(arch), f"lib/*-linux-gnu/{name}")
                unread.append(found[f"lib/{name}"])
    return found


def _debian_root(arch: Architecture) -> Path:
    def fetch(root: Path) -> None:
        with tempfile.TemporaryDirectory(dir=root) as state:
            for deb in Archive(Path(state), [_SUITE], arch.debian).download_closure(_PACKAGES):
                run_tool(["dpkg-deb", "--extract", deb, root])

    return cached("userlands", f"{arch.debian}-{digest(_SUITE, *_PACKAGES)}", fetch)


def _find(root: Path, pattern: str) -> Path:
    # An absolute link would lead to the host's own file.
    for file in (*root.glob(pattern), *root.glob(f"usr/{pattern}")):
        if file.resolve().is_relative_to(root.resolve()):
            return file
    raise ZcbedError(f"Debian's packages in {root} have no {pattern}")
