"""The guest's root: busybox, the agent, a few networking tools, and the kernel's modules."""

import shutil
import tarfile
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.arch import ARM64, Architecture
from zcbed.kernel.image import read_image
from zcbed.kernel.model import Kernel
from zcbed.machine.features import BOOT_FEATURES, BOOT_OPTIONS
from zcbed.machine.modules import missing_module, stage_modules
from zcbed.machine.userland import guest_programs, needed_cpu_features, stage_programs
from zcbed.resources import cached, data_path, digest
from zcbed.tools import install_command, missing_packages, run_tool

AGENT = "/usr/bin/zcbed-agent"
INIT = "/boot/leave-9p.sh"
MODULES = "usr/lib/modules"
UNPACKED_IMAGE = "boot/vmlinux"
CPU_FEATURES = "boot/cpu-features"

_RECIPE = ("root", "modules", "features", "userland")
_DIRECTORIES = (
    *("usr/bin", "usr/lib", "usr/lib64", "boot", "dev", "etc", "host", "mnt", "proc"),
    *("root", "run", "sys", "tmp", "var"),
)
_LINKS = {
    "bin": "usr/bin",
    "sbin": "usr/bin",
    "usr/sbin": "bin",
    "lib": "usr/lib",
    "lib64": "usr/lib64",
    "var/run": "../run",
}
_MOUNTS = {
    "/dev/pts": "devpts",
    "/dev/shm": "tmpfs",
    "/run": "tmpfs",
    "/tmp": "tmpfs",
    "/sys/fs/cgroup": "cgroup2",
    "/sys/kernel/config": "configfs",
    "/sys/kernel/debug": "debugfs",
    "/sys/kernel/tracing": "tracefs",
}
_FILES = {
    "etc/fstab": "".join(f"{kind} {place} {kind}\n" for place, kind in _MOUNTS.items()),
    "etc/passwd": "root:x:0:0::/root:/bin/sh\ntcpdump:x:1:1::/:/bin/false\n",
    "etc/group": "root:x:0:\ntty:x:5:\n",
}


def staged_root(kernel: Kernel) -> Path:
    _check_bootable(kernel)
    agent = guest_program(kernel.architecture, "agent")
    programs = guest_programs(kernel.architecture)
    stamps = [f"{program} {program.stat().st_mtime_ns}" for program in programs]
    recipe = [Path(__file__).with_stem(name).read_bytes() for name in _RECIPE]
    recipe += (script.read_bytes() for script in sorted(data_path("vm/init").iterdir()))

    def fill(root: Path) -> None:
        _stage_skeleton(root)
        shutil.copy(agent, root / AGENT.lstrip("/"))
        stage_programs(kernel.architecture, root)
        (root / CPU_FEATURES).write_text(needed_cpu_features(root))
        _pack_for_memory(root)
        stage_modules(kernel, root)
        image = read_image(kernel.image)
        (root / f"boot/vmlinuz-{kernel.release}").write_bytes(image.bootable)
        if _boots_unpacked(kernel):  # An emulated CPU would take seconds to unpack it.
            (root / UNPACKED_IMAGE).write_bytes(image.unpacked())

    return cached("roots", digest(kernel.fingerprint, str(agent), *stamps, *recipe), fill)


def _pack_for_memory(root: Path) -> None:
    """All but the modules, which may be large, and which a guest mounts once it is up."""
    shutil.copy(data_path("vm/init/leave-9p.sh"), root / INIT.lstrip("/"))
    (root / MODULES).mkdir()
    with tarfile.open(root / "boot/root.tar", "w") as archive:
        archive.add(data_path("vm/init/start.sh"), "init", filter=_owned_by_root)
        for path in sorted(set(root.iterdir()) - {root / "boot"}):
            archive.add(path, path.name, filter=_owned_by_root)


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode |= 0o055 if member.mode & 0o100 else 0o044  # Whatever the user's umask.
    return member


def _boots_unpacked(kernel: Kernel) -> bool:
    """Whether QEMU can enter the kernel directly, and the host needs no tool to get at it."""
    config = kernel.config or {}
    known = any(f"KERNEL_{name}" in config for name in ("GZIP", "XZ", "ZSTD"))
    return kernel.architecture is ARM64 or ("PVH" in config and known)


def _check_bootable(kernel: Kernel) -> None:
    if kernel.config is None:
        return
    unset = [name for name in (*BOOT_FEATURES, *BOOT_OPTIONS) if name not in kernel.config]
    if unset:
        options = ", ".join(f"CONFIG_{name}" for name in unset)
        raise ZcbedError(f"{kernel.release} cannot boot as a guest: it lacks {options}")
    for option, module in BOOT_FEATURES.items():
        if kernel.config[option] == "m" and module not in kernel.modules:
            raise missing_module(kernel, option, module)


def guest_program(arch: Architecture, name: str) -> Path:
    """Build the C in a directory of vm/."""
    sources = sorted(data_path(f"vm/{name}").glob("*.[ch]"))

    def compile_into(directory: Path) -> None:
        flags = ["-O2", "-static", "-pthread", "-s", "-o", str(directory / name)]
        try:
            run_tool([arch.tool("gcc"), *flags, *(file for file in sources if file.suffix == ".c")])
        except ZcbedError as error:
            if missing := missing_packages("arm64" if arch is ARM64 else "run"):
                raise ZcbedError(
                    f"the {name} does not build: {install_command(missing)}"
                ) from error
            raise

    key = digest(arch.name, *(source.read_bytes() for source in sources))
    return cached("agents", key, compile_into) / name


def _stage_skeleton(root: Path) -> None:
    for directory in _DIRECTORIES:
        (root / directory).mkdir(parents=True)
    for link, target in _LINKS.items():
        (root / link).symlink_to(target)
    for name, content in _FILES.items():
        (root / name).write_text(content)
