"""Reading a boot image: what it is, and the config embedded in it."""

import bz2
import contextlib
import lzma
import re
import struct
import zlib
from dataclasses import dataclass, field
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
_ARM64_MAGIC, _ARM64_RESERVED = bytes(24) + b"ARM\x64", 0x20
_UIMAGE_MAGIC, _UIMAGE_HEADER_SIZE = b"\x27\x05\x19\x56", 64
_GZIP_WINDOW = zlib.MAX_WBITS | 16
_UNPACKERS = {b"\x02\x21": "lz4", b"\x04\x22": "lz4", b"\x89L": "lzop"}
_MOST_BYTES, _MOST_WRAPPERS = 1 << 30, 8


@dataclass(frozen=True)
class Image:
    path: Path
    arch: Architecture
    banner: str
    bootable: bytes = field(repr=False)
    """The bzImage or Image itself, out of whatever the file wraps it in."""
    payload: slice | None = None
    """Where the compressed kernel lies in a bzImage."""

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
        if self.payload is None:
            return self.bootable
        packed = self.bootable[self.payload]
        # kbuild appends the unpacked size, which the programs take for a damaged block.
        return decompress(packed[:-4] if packed[:2] in _UNPACKERS else packed, self.path)

    def embedded_config(self) -> str | None:
        """The text that CONFIG_IKCONFIG=y puts into the kernel."""
        vmlinux = self.unpacked()
        start = vmlinux.find(b"IKCFG_ST\x1f\x8b")
        if start < 0:
            return None
        return decompress(vmlinux[start + len("IKCFG_ST") :], self.path).decode(errors="replace")


def decompress(packed: bytes, origin: Path) -> bytes:
    """Unpack a kernel or a module."""
    if (content := _decompressed(packed, origin)) is None:
        raise ZcbedError(f"{origin} is corrupt: its payload is in no known format")
    return content


def _decompressed(packed: bytes, origin: Path) -> bytes | None:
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
            return run(command, input=packed, capture_output=True, check=True).stdout
        if (stream := streams.get(packed[:2])) is None:
            return None
        content: bytes = stream.decompress(packed)
    except (zlib.error, lzma.LZMAError, zstandard.ZstdError, CalledProcessError, OSError) as error:
        raise ZcbedError(f"{origin} is corrupt: {error}") from error
    if not stream.eof:
        raise ZcbedError(f"{origin} is truncated or corrupt: its payload ends early")
    return content


def read_image(path: Path) -> Image:
    content = path.read_bytes() if path.stat().st_size <= _MOST_BYTES else b""
    for _ in range(_MOST_WRAPPERS + 1):
        if content.startswith(b"\x7fELF"):
            raise ZcbedError(f"{path} is an ELF file, not a boot image; name the build's bzImage")
        if content.startswith(_ARM64_MAGIC, _ARM64_RESERVED):
            return _arm64_image(path, content)
        if len(content) >= _HEADER_END and content.startswith(b"HdrS", _MAGIC):
            return _bzimage(path, content)
        content = _unwrapped(content, path)
    raise ZcbedError(
        f"{path} is not a kernel image (a bzImage, Image, vmlinuz or UKI) for x86-64 or arm64,"
        " or a package"
    )


def _unwrapped(content: bytes, path: Path) -> bytes:
    """What is inside one wrapper. Empty if this is none."""

    def part(offset: int, length: int) -> bytes:
        if offset + length > len(content):
            raise ZcbedError(
                f"{path} is truncated: it has {len(content)} of {offset + length} bytes"
            )
        return content[offset : offset + length]

    with contextlib.suppress(struct.error):
        if content.startswith(b"MZ") and content.startswith(b"zimg", 4):  # EFI zboot.
            return part(*struct.unpack_from("<II", content, 8))
        if content.startswith(b"MZ"):
            return part(*_linux_section(content))
        if content.startswith(_UIMAGE_MAGIC):
            return part(_UIMAGE_HEADER_SIZE, *struct.unpack_from(">I", content, 12))
    return _decompressed(content, path) or b""


def _linux_section(pe: bytes) -> tuple[int, int]:
    """The offset and length of the kernel in an EFI stub, such as a unified kernel image."""
    (header,) = struct.unpack_from("<I", pe, 0x3C)
    magic, count, optional_size = struct.unpack_from("<4s2xH12xH", pe, header)
    for index in range(count if magic == b"PE\0\0" else 0):
        entry = header + 24 + optional_size + 40 * index
        name, in_memory, in_file, offset = struct.unpack_from("<8sI4xII", pe, entry)
        if name == b".linux\0\0":
            return offset, min(in_memory, in_file)
    return 0, 0


def _bzimage(path: Path, content: bytes) -> Image:
    setup_size = ((content[_SETUP_SECTS] or 4) + 1) * _SECTOR
    (paragraphs,) = struct.unpack_from("<I", content, _SYSSIZE)
    expected = setup_size + paragraphs * 16
    if len(content) <= expected - 16:
        raise ZcbedError(f"{path} is truncated: it has {len(content)} of {expected} bytes")
    if not content[_XLOADFLAGS] & _XLF_KERNEL_64:
        raise ZcbedError(f"{path} is not a 64-bit Linux kernel for x86-64 or arm64")

    (banner_at,) = struct.unpack_from("<H", content, _KERNEL_VERSION)
    banner = content[banner_at + _SECTOR : 0x10000].partition(b"\0")[0].decode(errors="replace")
    if not re.match(r"\d+\.\d+[^\s/]*(\s|$)", banner):
        raise ZcbedError(f"{path} is not a Linux kernel: its header names no release")
    offset, length = struct.unpack_from("<II", content, _PAYLOAD_OFFSET)
    start = setup_size + offset
    return Image(path, X86_64, banner, content, slice(start, start + length))


def _arm64_image(path: Path, content: bytes) -> Image:
    banners = re.findall(rb"Linux version (\d+\.\d+[^\s/]* [^\0\n]*)", content)
    if not banners:
        raise ZcbedError(f"{path} is truncated, or is not a Linux kernel for x86-64 or arm64")
    return Image(path, ARM64, max(banners, key=len).decode(errors="replace"), content)
