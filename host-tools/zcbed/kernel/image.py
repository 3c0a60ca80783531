"""Reading a boot image: what it is, and the config embedded in it."""

import bz2
import lzma
import re
import struct
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import CalledProcessError, run
from typing import Any

from zcbed.errors import ZcbedError
from zcbed.kernel.arch import ARM64, X86_64, Architecture
from zcbed.kernel.model import Version
from zcbed.tools import find_tool

# Offsets from Documentation/arch/x86/boot.rst.
_SETUP_SECTS, _SYSSIZE, _MAGIC, _KERNEL_VERSION = 0x1F1, 0x1F4, 0x202, 0x20E
_XLOADFLAGS, _PAYLOAD_OFFSET, _HEADER_END = 0x236, 0x248, 0x250
_XLF_KERNEL_64 = 1
_SECTOR = 512
_ARM64_MAGIC = slice(0x38, 0x3C)
_GZIP_WINDOW = zlib.MAX_WBITS | 16
_UNPACKERS = {b"\x02\x21": "lz4", b"\x89L": "lzop"}


@dataclass(frozen=True)
class Image:
    path: Path
    arch: Architecture
    banner: str
    payload: slice | None
    """Where the compressed kernel lies; None if the file is the kernel itself."""

    @property
    def release(self) -> str:
        return self.banner.split()[0]

    def version(self, config: str | None) -> Version:
        """The upstream version. Debian's 6.1.195, for one, calls itself 6.1.0-59."""
        for pattern, text in (
            (r" Debian (\d+)\.(\d+)(?:\.(\d+))?", self.banner),
            (r'^CONFIG_VERSION_SIGNATURE=".* (\d+)\.(\d+)\.(\d+)"', config),
            (r"^# Linux/\w+ (\d+)\.(\d+)\.(\d+)", config),
            (r"^(\d+)\.(\d+)(?:\.(\d+))?", self.release),
        ):
            if found := re.search(pattern, text or "", re.MULTILINE):
                return int(found[1]), int(found[2]), int(found[3] or 0)
        raise ZcbedError(f"{self.path} has no version in its release '{self.release}'")

    def unpacked(self) -> bytes:
        content = self.path.read_bytes()
        return decompress(content[self.payload], self.path) if self.payload else content

    def embedded_config(self) -> str | None:
        """The text that CONFIG_IKCONFIG=y puts into the kernel."""
        vmlinux = self.unpacked()
        start = vmlinux.find(b"IKCFG_ST\x1f\x8b")
        if start < 0:
            return None
        packed = memoryview(vmlinux)[start + len("IKCFG_ST") :]
        return zlib.decompressobj(_GZIP_WINDOW).decompress(packed).decode(errors="replace")


def decompress(packed: bytes, origin: Path) -> bytes:
    """Unpack a kernel or a module, and ignore the size that kbuild appends to the former."""
    import zstandard  # Slow to import, and needed once per image.

    streams: dict[bytes, Any] = {
        b"\x1f\x8b": zlib.decompressobj(_GZIP_WINDOW),
        b"\xfd7": lzma.LZMADecompressor(),
        b"\x5d\x00": lzma.LZMADecompressor(),
        b"BZ": bz2.BZ2Decompressor(),
        b"\x28\xb5": zstandard.ZstdDecompressor().decompressobj(),
    }
    try:
        if tool := _UNPACKERS.get(packed[:2]):
            command: list[Path | str] = [find_tool(tool), "-dc"]
            return run(command, input=packed[:-4], capture_output=True, check=True).stdout
        if (stream := streams.get(packed[:2])) is None:
            raise ZcbedError(f"{origin} is corrupt: its payload is in no known format")
        content: bytes = stream.decompress(packed)
    except (zlib.error, lzma.LZMAError, zstandard.ZstdError, CalledProcessError, OSError) as error:
        raise ZcbedError(f"{origin} is corrupt: {error}") from error
    if not stream.eof:
        raise ZcbedError(f"{origin} is truncated or corrupt: its payload ends early")
    return content


def read_image(path: Path) -> Image:
    with path.open("rb") as file:
        head = file.read(0x10000)
    if head.startswith(b"\x7fELF"):
        raise ZcbedError(f"{path} is an ELF file, not a boot image; name the build's bzImage")
    if head[_ARM64_MAGIC] == b"ARM\x64":
        return _arm64_image(path, None)
    if head.startswith(b"MZ\0\0zimg"):
        offset, length = struct.unpack_from("<II", head.ljust(16), 8)
        return _arm64_image(path, slice(offset, offset + length))
    if head.startswith(b"\x1f\x8b") and path.name.startswith(("Image", "vmlinuz")):
        return _arm64_image(path, slice(None))
    if len(head) < _HEADER_END or head[_MAGIC : _MAGIC + 4] != b"HdrS":
        raise ZcbedError(f"{path} is not a kernel image (a bzImage, Image or vmlinuz) or a .deb")

    setup_size = ((head[_SETUP_SECTS] or 4) + 1) * _SECTOR
    (paragraphs,) = struct.unpack_from("<I", head, _SYSSIZE)
    expected, size = setup_size + paragraphs * 16, path.stat().st_size
    if size <= expected - 16:
        raise ZcbedError(f"{path} is truncated: it has {size} of {expected} bytes")
    if not head[_XLOADFLAGS] & _XLF_KERNEL_64:
        raise ZcbedError(f"{path} is not a 64-bit Linux kernel for x86-64 or arm64")

    (banner_at,) = struct.unpack_from("<H", head, _KERNEL_VERSION)
    banner = head[banner_at + _SECTOR :].partition(b"\0")[0].decode(errors="replace")
    if not re.match(r"\d+\.\d+[^\s/]*(\s|$)", banner):
        raise ZcbedError(f"{path} is not a Linux kernel: its header names no release")
    offset, length = struct.unpack_from("<II", head, _PAYLOAD_OFFSET)
    return Image(path, X86_64, banner, slice(setup_size + offset, setup_size + offset + length))


def _arm64_image(path: Path, payload: slice | None) -> Image:
    """An Image, bare, in gzip, or in an EFI decompressor. Only the kernel itself has a banner."""
    image = Image(path, ARM64, "", payload)
    kernel = image.unpacked()
    banners = re.findall(rb"Linux version (\d+\.\d+[^\s/]* [^\0\n]*)", kernel)
    if kernel[_ARM64_MAGIC] != b"ARM\x64" or not banners:
        raise ZcbedError(f"{path} is truncated, or is not a Linux kernel for x86-64 or arm64")
    return replace(image, banner=max(banners, key=len).decode(errors="replace"))
