"""Debian's kernels and kernel sources, and .deb files."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from zcbed.errors import ZcbedError, unknown_name
from zcbed.kernel.apt import Archive, Package, mirrors
from zcbed.kernel.arch import X86_64, Architecture
from zcbed.kernel.model import Kernel, Progress
from zcbed.kernel.prebuilt import find_image, load_kernel
from zcbed.kernel.record import FORMAT, save_kernel, saved_kernel
from zcbed.resources import cached, digest
from zcbed.tools import run_tool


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
                _unpack(archive.download(package), entry / "root")
        _describe(entry, f"debian:{series}")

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
            _unpack(archive.download(package), Path(state, "root"))
            keep(next(Path(state).glob("root/usr/src/linux-source-*.tar.*")), entry)

    _check(series)
    return cached("debian-source", f"{series}-v{FORMAT}", fetch)


def package_kernel(deb: Path, progress: Progress) -> Kernel:
    def unpack(entry: Path) -> None:
        progress(f"unpacking {deb}")
        for part in (deb, *_sibling_parts(deb)):
            _unpack(part, entry / "root")
        _describe(entry, str(deb))

    status = deb.stat()
    key = digest(str(deb), f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    return saved_kernel(cached("packages", f"{key}-v{FORMAT}", unpack))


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


def _sibling_parts(deb: Path) -> list[Path]:
    """The other packages of a split kernel, if they were saved beside this one."""
    for prefix in ("linux-binary-unsigned-", *_PARTS):
        if deb.name.startswith(prefix):
            rest = deb.name.removeprefix(prefix)
            siblings = (deb.with_name(part + rest) for part in _PARTS[1:])
            return [
                sibling
                for sibling in siblings
                if sibling.is_file() and not deb.name.startswith(sibling.name.removesuffix(rest))
            ]
    return []


def _unpack(deb: Path, root: Path) -> None:
    try:
        run_tool(["dpkg-deb", "--extract", deb, root])
    except ZcbedError as error:
        raise ZcbedError(f"cannot unpack {deb}: {str(error).splitlines()[-1]}") from error


def _describe(entry: Path, origin: str) -> None:
    image = find_image(entry / "root")
    if image is None or not image.is_relative_to(entry.resolve()):
        raise ZcbedError(f"{origin} holds no kernel image")
    save_kernel(entry, load_kernel(image))
