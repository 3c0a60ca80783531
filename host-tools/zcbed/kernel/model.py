"""What a user asks for, and the bootable kernel that answers it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.arch import ARCHITECTURES, TARGETS, X86_64, Architecture
from zcbed.kernel.git import Store

DEFAULT_SPEC = "debian:6.12"

Version = tuple[int, int, int]
Progress = Callable[[str], None]


@dataclass(frozen=True)
class KernelRequest:
    spec: str = DEFAULT_SPEC
    patches: tuple[str, ...] = ()
    fragments: tuple[str, ...] = ()
    profile: str = "default"
    coverage: bool = False
    arch: str | None = None
    """A key of TARGETS. With none, an image tells its own, and anything else is x86_64."""
    make_options: tuple[str, ...] = ()

    @property
    def architecture(self) -> Architecture:
        return TARGETS[self.arch] if self.arch else X86_64

    def arguments(self) -> list[str]:
        """The command-line options that make this request again."""
        words = ["--kernel", self.spec]
        for patch in self.patches:
            words += ["--patch", patch]
        for fragment in self.fragments:
            words += ["--config", fragment]
        for option in self.make_options:
            words += ["--make-option", option]
        if self.profile != "default":
            words += ["--profile", self.profile]
        if self.coverage:
            words.append("--coverage")
        return [*words, "--arch", self.arch] if self.arch else words


class BuildError(ZcbedError):
    """The source does not compile. A bisection skips such a commit."""


@dataclass(frozen=True)
class Trees:
    """The source of a build, without and with its patches."""

    store: Store
    unpatched: str
    patched: str


@dataclass(frozen=True)
class Kernel:
    image: Path
    release: str
    """As `uname -r` prints it."""
    version: Version
    """The upstream stable version, which a distribution's release may hide."""
    arch: str
    """As `uname -m` prints it."""
    fingerprint: str
    """Changes whenever the image or a module does."""
    config: Mapping[str, str] | None = None
    """The options that are set, without `CONFIG_`; None if the kernel came without them."""
    config_hash: str | None = None
    modules: Mapping[str, Path] = field(default_factory=dict)
    """Each module's file, maybe compressed, by its name with underscores."""
    vmlinux: Path | None = None
    commit: str | None = None
    patches: tuple[str, ...] = ()
    """The subject or file name of each applied patch."""
    coverage: Path | None = None
    """With `--coverage`: each instrumented file's .gcno and source, by its path in the tree."""
    changed_lines: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """With `--coverage`: the lines that the patches, or else uncommitted changes, add, by file."""
    trees: Trees | None = None

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.arch]
