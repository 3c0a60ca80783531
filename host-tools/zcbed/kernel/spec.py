"""What the text after `--kernel` names."""

import os
from dataclasses import dataclass
from pathlib import Path

from zcbed.errors import ZcbedError, unknown_name
from zcbed.kernel.arch import LARGE_PAGES
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.package import is_package
from zcbed.kernel.prebuilt import find_image, host_image
from zcbed.kernel.shipped import series_bases, wrong_base

WORKING_FILES = "."
"""As in `TREE@.`: the tree's files as they are, even if it holds a build. No ref has this name."""


@dataclass(frozen=True)
class DebianKernel:
    series: str


@dataclass(frozen=True)
class DebianSource:
    series: str


@dataclass(frozen=True)
class PackageFile:
    path: Path


@dataclass(frozen=True)
class ImageFile:
    path: Path


@dataclass(frozen=True)
class SourceTree:
    directory: Path
    revision: str | None = None


Spec = DebianKernel | DebianSource | PackageFile | ImageFile | SourceTree


def parse_spec(request: KernelRequest) -> Spec:
    wants_build = request != KernelRequest(request.spec, arch=request.arch)
    spec = _parse(request.spec, wants_build)
    is_built = not isinstance(spec, DebianSource | SourceTree)
    for name, bases in series_bases(request.patches).items():
        if is_built:
            raise wrong_base(name, bases, f"{request.spec} is already built")
        if isinstance(spec, DebianSource) and all(spec.series != base.debian for base in bases):
            raise wrong_base(name, bases, f"{request.spec} is the wrong base")
    if wants_build and is_built:
        series = spec.series if isinstance(spec, DebianKernel) else "6.12"
        raise ZcbedError(
            f"{request.spec} is already built, but {request.arguments()[2]} needs a source:"
            f" name a source tree or debian-source:{series}"
        )
    if request.arch == LARGE_PAGES and isinstance(spec, DebianKernel):
        raise ZcbedError(f"Debian has no kernel with 64K pages; name debian-source:{spec.series}")
    return spec


def parse_repository(text: str) -> SourceTree:
    """A git repository, even one that holds a build or has no files checked out."""
    spec = SourceTree(_path(text)) if _path(text).is_dir() else _parse(text, wants_build=True)
    if not isinstance(spec, SourceTree) or not is_repository(spec.directory):
        raise ZcbedError(f"{text} is not a git repository")
    return spec


def is_repository(directory: Path) -> bool:
    return (directory / ".git").exists() or all(
        (directory / name).exists() for name in ("objects", "HEAD")
    )


def is_source_tree(directory: Path) -> bool:
    return (directory / "Kconfig").is_file() and (directory / "Makefile").is_file()


def _parse(text: str, wants_build: bool) -> Spec:
    scheme, colon, series = text.strip().lower().partition(":")
    if scheme == "debian" and colon:
        return DebianKernel(series)
    if scheme == "debian-source" and colon:
        return DebianSource(series)
    if scheme == "host" and not colon:
        return ImageFile(host_image())
    if not text:
        raise ZcbedError("--kernel is empty")

    path = _path(text)
    if path.is_dir():
        if is_source_tree(path) and wants_build:
            return SourceTree(path)
        if image := find_image(path):
            return ImageFile(image)
        if is_source_tree(path):
            return SourceTree(path)
        if is_repository(path):  # A bare clone, or one with few or no files checked out.
            return SourceTree(path, "HEAD")
        raise ZcbedError(f"{path} holds neither a kernel image nor a kernel's source")
    if path.is_file():
        return PackageFile(path) if is_package(path) else ImageFile(path)
    # Both sides may hold an @, as in ~/a@b/linux@main@{1}.
    for at in reversed([index for index, char in enumerate(text) if char == "@" and index]):
        directory, revision = _path(text[:at]), text[at + 1 :]
        if directory.is_dir():
            if revision == WORKING_FILES and not is_source_tree(directory):
                raise ZcbedError(f"{directory} is not a kernel source tree: it has no Kconfig")
            return SourceTree(directory, None if revision == WORKING_FILES else revision)
    if colon and "/" not in scheme:
        raise unknown_name("kind of kernel", scheme, ("debian", "debian-source"))
    raise ZcbedError(f"no such kernel: {text}")


def _path(text: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(text)))
