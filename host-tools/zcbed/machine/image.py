"""Unpack a boot image on the host, because an emulated CPU takes seconds to do it."""

import lzma
import struct
import zlib
from collections.abc import Callable

import zstandard

from zcbed.errors import ZcbedError
from zcbed.kernel.arch import ARM64
from zcbed.kernel.image import read_image
from zcbed.kernel.model import Kernel

# Streaming decompressors, since the build appends the size to the stream.
_BY_OPTION: dict[str, Callable[[bytes], bytes]] = {
    "KERNEL_GZIP": lambda data: zlib.decompressobj(wbits=31).decompress(data),
    "KERNEL_XZ": lambda data: lzma.LZMADecompressor().decompress(data),
    "KERNEL_ZSTD": lambda data: zstandard.ZstdDecompressor().decompressobj().decompress(data),
}


def unpacked_image(kernel: Kernel) -> bytes | None:
    """Return the kernel inside the image, if QEMU can enter that directly."""
    if kernel.architecture is ARM64:
        return read_image(kernel.image).unpacked()
    config = kernel.config or {}
    compression = next((option for option in _BY_OPTION if option in config), None)
    if "PVH" not in config or compression is None:
        return None
    image = kernel.image.read_bytes()
    if image[0x202:0x206] != b"HdrS":
        return None
    # Documentation/arch/x86/boot.rst: setup_sects, payload_offset and payload_length.
    offset, length = struct.unpack_from("<II", image, 0x248)
    start = (image[0x1F1] + 1) * 512 + offset
    try:
        return _BY_OPTION[compression](image[start : start + length])
    except (zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise ZcbedError(f"{kernel.image} is damaged, or not built from its config") from error
