"""What differs between architectures when finding or building a kernel."""

from dataclasses import dataclass

from zcbed.errors import unknown_name


@dataclass(frozen=True)
class Architecture:
    name: str
    """As `uname -m` prints it; also names the fragment in vm/config/."""
    debian: str
    kbuild: str
    """The value of make's ARCH."""
    image: str
    """The bootable image, relative to a build directory."""
    cross_prefix: str = ""
    """Empty for the host's own architecture."""

    def tool(self, name: str) -> str:
        """The compiler or binutils program that serves this architecture."""
        return self.cross_prefix + name


X86_64 = Architecture("x86_64", "amd64", "x86_64", "arch/x86/boot/bzImage")
ARM64 = Architecture("aarch64", "arm64", "arm64", "arch/arm64/boot/Image", "aarch64-linux-gnu-")
ARCHITECTURES = {arch.name: arch for arch in (X86_64, ARM64)}

LARGE_PAGES = "arm64-64k"
TARGETS = {"x86_64": X86_64, "arm64": ARM64, LARGE_PAGES: ARM64}
"""What `--arch` takes."""

_ALIASES = {"amd64": "x86_64", "x86-64": "x86_64", "aarch64": "arm64", "arm64-4k": "arm64"}


def target_name(typed: str) -> str:
    name = typed.strip().lower()
    name = _ALIASES.get(name, name)
    if name not in TARGETS:
        raise unknown_name("architecture", typed, TARGETS)
    return name
