"""Debian's kernels and kernel sources."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from zcbed.errors import unknown_name
from zcbed.kernel.apt import Archive, Package, mirrors
from zcbed.kernel.arch import X86_64, Architecture
from zcbed.kernel.model import Kernel, Progress
from zcbed.kernel.package import describe, unpack
from zcbed.kernel.record import FORMAT, saved_kernel
from zcbed.resources import cached


@dataclass(frozen=True)
class _Series:
    suites: tuple[str, ...]
    infix: str = ""
    """What sets the metapackage apart where the series is not the suite's own kernel."""


SERIES = {
    "5.10": _Series(("bullseye", "bullseye-security")),
    "6.1": _Series(("bookworm", "bookworm-security")),
    "6.12": _Series(("bookworm", "bookworm-security"), infix="-6.12"),
    "latest": _Series(("sid", "experimental")),
}
# Debian 12's build of 6.12 is in the security archive only, which not every host has.
_WITHOUT_SECURITY = {"6.12": _Series(("trixie",))}
# From 7.0 on, linux-image-* is empty and depends on these.
_PARTS = ("linux-image-", "linux-binary-", "linux-modules-", "linux-base-")


def debian_kernel(series: str, progress: Progress, arch: Architecture = X86_64) -> Kernel:
    def fetch(entry: Path) -> None:
        with tempfile.TemporaryDirectory(dir=entry) as state:
            archive, infix = _open(series, Path(state), arch, progress)
            meta = archive.newest(f"linux-image{infix}-{arch.debian}")
            for package in dict.fromkeys(_parts(archive, meta, arch)):
                progress(f"fetching {package.name} {package.version}")
                unpack(archive.download(package), entry / "root")
        describe(entry, f"debian:{series}")

    _check(series)
    return saved_kernel(cached("debian", f"{series}-{arch.debian}-v{FORMAT}", fetch))


def debian_source(series: str, progress: Progress, keep: Callable[[Path, Path], None]) -> Path:
    """Return the cache entry that `keep(tarball, entry)` makes of a series' source."""

    def fetch(entry: Path) -> None:
        with tempfile.TemporaryDirectory(dir=entry) as state:
            archive, infix = _open(series, Path(state), X86_64, progress)
            package = archive.newest(f"linux-source{infix}")
            if not infix:
                package = archive.newest(package.depends[0])
            progress(f"fetching {package.name} {package.version}")
            unpack(archive.download(package), Path(state, "root"))
            keep(next(Path(state).glob("root/usr/src/linux-source-*.tar.*")), entry)

    _check(series)
    return cached("debian-source", f"{series}-v{FORMAT}", fetch)


def _check(series: str) -> None:
    if series not in SERIES:
        raise unknown_name("Debian series", series, SERIES)


def _open(series: str, state: Path, arch: Architecture, progress: Progress) -> tuple[Archive, str]:
    progress(f"looking up Debian's {series} kernel")
    chosen = SERIES[series]
    if not mirrors().security:
        chosen = _WITHOUT_SECURITY.get(series, chosen)
    return Archive(state, chosen.suites, arch.debian), chosen.infix


def _parts(archive: Archive, package: Package, arch: Architecture) -> Iterator[Package]:
    """The packages of one kernel release that `package` depends on."""
    for name in package.depends:
        is_meta = name.removesuffix(arch.debian) in ("linux-base", *_PARTS)
        if name.startswith(_PARTS) and not is_meta:
            part = archive.newest(name)
            yield part
            yield from _parts(archive, part, arch)
