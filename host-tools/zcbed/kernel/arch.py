"""What differs between architectures when finding or building a kernel."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    name: str
    """As `uname -m` prints it; also names the fragment in vm/config/."""
    debian: str
    kbuild: str
    """The value of make's ARCH."""
    image: str
    """The bootable image, relative to a build directory."""


X86_64 = Architecture("x86_64", debian="amd64", kbuild="x86_64", image="arch/x86/boot/bzImage")
