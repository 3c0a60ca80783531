"""Kernels that someone else built: an image and the modules and config that belong to it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.arch import ARCHITECTURES, Architecture
from zcbed.kernel.image import Image, read_image
from zcbed.kernel.kconfig import parse_config
from zcbed.kernel.model import Kernel
from zcbed.resources import cached, digest

_MODULE = re.compile(r"(.+)\.ko(?:\.(?:xz|zst|gz))?")
_NETWORKING = ("net", "include/net", "include/linux", "io_uring", "drivers/vhost")
_IMAGE_PATTERNS = (
    *(arch.image for arch in ARCHITECTURES.values()),
    "boot/vmlinuz-*",
    "usr/lib/modules/*/vmlinuz",
    "lib/modules/*/vmlinuz",
    "usr/lib/modules/*/vmlinuz*",
    "vmlinuz*",
    "bzImage*",
    "Image",
    "Image.*",
    "boot/vmlinuz",
    "boot/Image*",
    "usr/lib/modules/*/Image",
    "*.efi",
    "EFI/Linux/*.efi",
)


def find_image(directory: Path) -> Path | None:
    """The image in a build directory, an unpacked package or a plain directory."""
    for pattern in _IMAGE_PATTERNS:
        images = sorted({path.resolve() for path in directory.glob(pattern) if path.is_file()})
        if len(images) > 1:
            names = ", ".join(map(str, images))
            raise ZcbedError(f"{directory} holds several kernels; name one of {names}")
        if images:
            return images[0]
    return None


def host_image() -> Path:
    release = os.uname().release
    places = (Path(f"/boot/vmlinuz-{release}"), Path(f"/usr/lib/modules/{release}/vmlinuz"))
    for place in places:
        if place.is_file():
            return place
    raise ZcbedError(f"the running kernel has no image at {places[0]} or {places[1]}")


def load_kernel(path: Path) -> Kernel:
    """Describe the kernel whose image is at `path`. Only reads there."""
    image = read_image(path.resolve())
    content = digest(image.path.read_bytes())
    tree = _build_directory(image.path, image.arch)
    if tree:
        modules = built_modules(tree)
        # .config may have been edited since the build; the embedded one cannot have been.
        config = _embedded_config(image, content) or _first_text(tree / ".config")
        vmlinux = tree / "vmlinux"
    else:
        directory = next(filter(Path.is_dir, _module_directories(image)), None)
        modules = _installed_modules(directory) if directory else {}
        config = _installed_config(image, directory) or _embedded_config(image, content)
        config = config or _first_text(image.path.with_name("config"))
        vmlinux = image.path.with_name("vmlinux")
    options = parse_config(config) if config else None
    return Kernel(
        image=image.path,
        release=image.release,
        version=image.version(config),
        arch=image.arch.name,
        fingerprint=digest(content, "".join(map(_stamp, modules.values()))),
        config=options,
        config_hash=digest(repr(sorted(options.items()))) if options else None,
        modules=modules,
        vmlinux=vmlinux if vmlinux.is_file() else None,
    )


def built_modules(tree: Path) -> dict[str, Path]:
    """The modules of the last build; a walk would also find those of earlier configs."""
    listed = (_first_text(tree / "modules.order") or "").split()
    # Lines end in .ko before Linux 6.2, and in .o since.
    files = (tree / Path(line).with_suffix(".ko") for line in listed)
    return {file.stem.replace("-", "_"): file for file in files if file.is_file()}


def newer_source(kernel: Kernel) -> Path | None:
    """A file in the networking code that was edited after a build directory's last make."""
    if not (tree := _build_directory(kernel.image, kernel.architecture)):
        return None
    source = (tree / "source").resolve() if (tree / "source").is_dir() else tree
    built = max(file.stat().st_mtime_ns for file in (kernel.image, *kernel.modules.values()))
    for directory in _NETWORKING:
        for file in (source / directory).rglob("*.[ch]"):
            if not file.name.endswith(".mod.c") and file.lstat().st_mtime_ns > built:
                return file
    return None


def _build_directory(image: Path, arch: Architecture) -> Path | None:
    """Beside its Image, a build has the same kernel as Image.gz or vmlinuz.efi."""
    place = Path(arch.image)
    return image.parents[len(place.parents) - 1] if image.parent.match(str(place.parent)) else None


def _module_directories(image: Image) -> Iterator[Path]:
    beside = image.path.parent
    if beside.name == image.release and beside.parent.name == "modules":
        yield beside
    # Boot loaders keep images at any depth below /boot or /efi.
    systems = [parent.parent for parent in beside.parents if parent.name in ("boot", "efi")]
    for root in (beside, beside.parent, *systems):
        yield root / "lib/modules" / image.release
        yield root / "usr/lib/modules" / image.release
    yield beside / "modules" / image.release
    yield beside / "modules/lib/modules" / image.release
    yield beside / "modules"


def _installed_modules(directory: Path) -> dict[str, Path]:
    modules = {}
    for parent, children, files in os.walk(directory):
        # As for depmod, updates/ overrides the kernel's own modules: it comes last.
        children.sort(key=lambda child: (child == "updates", child))
        base = Path(parent)
        for file in sorted(files, reverse=True):
            if module := _MODULE.fullmatch(file):
                modules[module[1].replace("-", "_")] = base / file
    return modules


def _installed_config(image: Image, modules: Path | None) -> str | None:
    name = f"config-{image.release}"
    places = [image.path.with_name(name)]
    if modules:
        places += [modules / "config", modules / ".config"]
        places += [root / "boot" / name for root in modules.parents[2:4]]
    return _first_text(*places)


def _embedded_config(image: Image, content: str) -> str | None:
    def extract(entry: Path) -> None:
        (entry / "config").write_text(image.embedded_config() or "")

    return (cached("configs", content, extract) / "config").read_text() or None


def _first_text(*paths: Path) -> str | None:
    return next((path.read_text(errors="replace") for path in paths if path.is_file()), None)


def _stamp(file: Path) -> str:
    status = file.stat()
    return f"{file.name} {status.st_size} {status.st_mtime_ns}\n"
