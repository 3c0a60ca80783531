"""Kernels in a package file: a .deb, an .rpm, or a tar archive such as Arch's and Alpine's."""

import re
import shutil
import tempfile
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.model import Kernel, Progress
from zcbed.kernel.prebuilt import find_image, load_kernel
from zcbed.kernel.record import FORMAT, save_kernel, saved_kernel
from zcbed.resources import cached, digest
from zcbed.tools import find_tool, run_tool

_DEB_MAGIC, _RPM_MAGIC = b"!<arch>\ndebian-binary", b"\xed\xab\xee\xdb"
_ARCHIVE = re.compile(r".*\.(tar(\.\w+)?|tgz|txz|apk)")
# The names of a split kernel's packages differ only in the part. The rest tells the release.
_PART = re.compile(
    r"(linux|kernel(?:-[a-z0-9]+)??)"
    r"(?:-(?:image|binary|base|core|modules(?:-core|-extra|-internal)?|extra|optional)(-unsigned)?)?"
    r"(-\d+[._].*)"
)


def is_package(file: Path) -> bool:
    return _starts_with(file, _DEB_MAGIC, _RPM_MAGIC) or bool(_ARCHIVE.fullmatch(file.name))


def package_kernel(package: Path, progress: Progress) -> Kernel:
    def fill(entry: Path) -> None:
        progress(f"unpacking {package}")
        for part in parts:
            unpack(part, entry / "root")
        describe(entry, str(package))

    def stamp(part: Path) -> str:
        status = part.stat()
        return f"{part} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    parts = [*_sibling_parts(package), package]
    return saved_kernel(cached("packages", f"{digest(*map(stamp, parts))}-v{FORMAT}", fill))


def unpack(package: Path, root: Path) -> None:
    root.mkdir(exist_ok=True)
    is_deb = _starts_with(package, _DEB_MAGIC)
    tool = find_tool("dpkg-deb" if is_deb and shutil.which("dpkg-deb") else "bsdtar")
    extract: list[str | Path] = [tool, "-x", "--no-same-owner", "--no-same-permissions", "-f"]
    try:
        if tool.name == "dpkg-deb":
            run_tool([tool, "--extract", package, root])
        elif is_deb:
            with tempfile.TemporaryDirectory(dir=root.parent) as members:
                run_tool([*extract, package, "-C", members, "data.tar*"])
                run_tool([*extract, *Path(members).iterdir(), "-C", root])
        else:
            run_tool([*extract, package, "-C", root])
    except ZcbedError as error:
        reason = " ".join(str(error).splitlines()[1:3])
        raise ZcbedError(f"cannot unpack {package}: {reason}") from error


def describe(entry: Path, origin: str) -> None:
    """Record the kernel that was unpacked into a cache entry's root."""
    root = entry / "root"
    image = next(filter(None, map(find_image, (root, *sorted(root.glob("*/"))))), None)
    if image is None or not image.is_relative_to(entry.resolve()):
        raise ZcbedError(f"{origin} holds no kernel image; if it is a source, unpack it first")
    save_kernel(entry, load_kernel(image))


def _starts_with(file: Path, *magics: bytes) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(_DEB_MAGIC)).startswith(magics)


def _sibling_parts(package: Path) -> list[Path]:
    """The other packages of a split kernel, if they were saved beside this one."""
    if not (own := _PART.fullmatch(package.name)):
        return []
    return [
        file
        for file in sorted(package.parent.iterdir())
        if (other := _PART.fullmatch(file.name))
        and other.group(1, 3) == own.group(1, 3)
        and file != package
        and not other[2]  # A second image, unsigned.
        and not (own[2] and file.name == package.name.replace(own[2], ""))
    ]
