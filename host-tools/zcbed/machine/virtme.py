"""Have virtme-ng build the initramfs and the QEMU command line for a staged root.

zcbed then starts that command itself. virtme-run would fork QEMU and leave it running when
killed, and its exit status says nothing about the guest.
"""

import functools
import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import virtme

from zcbed.errors import ZcbedError
from zcbed.kernel.model import Kernel
from zcbed.machine.root import AGENT, UNPACKED_IMAGE
from zcbed.resources import cached, digest
from zcbed.tools import find_tool, run_tool

ROOT_TAG = "zcbed.root"
_VIRTME_RUN = "import sys; from virtme.commands.run import main; sys.exit(main())"
_COMMAND_LINE_LIMIT = 2047

# virtme-ng's own init is built for the host, and its other one needs bash and coreutils.
_FOREIGN_INIT = (
    "mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t debugfs none /sys/kernel/debug; "
    "mount -t tracefs none /sys/kernel/tracing; mkdir /dev/pts; mount -t devpts none /dev/pts; "
    f"modprobe virtio_console; ifconfig lo up; export PATH=/usr/bin; {AGENT}"
)

# The ports for a script's streams. Each is a whole device that takes long to probe.
_SCRIPT_PORT = re.compile(r"virtio-serial|virtserialport|.*\bid=(dev_)?(std(in|out|err)|ret)\b")


def qemu_name(kernel: Kernel) -> str:
    return f"qemu-system-{kernel.arch}"


def qemu_version(kernel: Kernel) -> str:
    return _version(find_tool(qemu_name(kernel)))


@functools.cache
def _version(qemu: Path) -> str:
    return run_tool([qemu, "--version"]).partition("\n")[0]


def corrupts_flags(arch: str, qemu: str) -> bool:
    """Whether the QEMU with this `qemu_version` can crash a kernel that uses CMPXCHG16B.

    Before 8.0 it emulates the instruction without first storing how the flags are to be computed,
    so an earlier operand can become EFLAGS. In SLUB that is a pointer, whose bits set TF or DF.
    """
    return arch == "x86_64" and bool(re.search(r"emulator version [0-7]\.", qemu))


def qemu_command(kernel: Kernel, root: Path, boot_arguments: Sequence[str]) -> list[str]:
    """Return a command that boots to the agent, with the console on its standard error."""
    qemu = find_tool(qemu_name(kernel))
    installed = Path(virtme.__file__)
    stamps = (f"{path} {path.stat().st_mtime_ns}" for path in (qemu, installed, Path(__file__)))
    key = digest(str(root), *stamps)
    entry = cached("boots", key, lambda directory: _ask_virtme(kernel, root, directory))
    command = [str(qemu), *json.loads((entry / "options.json").read_text())]
    image, initramfs, line = (command.index(name) + 1 for name in ("-kernel", "-initrd", "-append"))
    if (root / UNPACKED_IMAGE).exists():
        command[image] = str(root / UNPACKED_IMAGE)
    command[initramfs] = str(entry / "initramfs")
    command[line] = _command_line(command[line], boot_arguments)
    return [*command, *export_read_only(root, ROOT_TAG)]


def export_read_only(directory: Path, tag: str) -> list[str]:
    path = str(directory).replace(",", ",,")
    access = "security_model=none,readonly=on,multidevs=remap"
    return ["-virtfs", f"local,path={path},mount_tag={tag},{access}"]


def _command_line(virtmes: str, boot_arguments: Sequence[str]) -> str:
    for_kernel, _, for_init = virtmes.partition(" -- ")
    words = " ".join([for_kernel, *boot_arguments]).split()
    # The kernel hands words that it does not know to init, unless an init= comes after them.
    init = [word for word in words if word.startswith("init=")][-1]
    line = " ".join([*words, init, "--", for_init])
    if len(os.fsencode(line)) > _COMMAND_LINE_LIMIT:
        raise ZcbedError(f"the kernel command line would exceed {_COMMAND_LINE_LIMIT} bytes")
    return line


def _ask_virtme(kernel: Kernel, root: Path, directory: Path) -> None:
    output = run_tool(
        [
            *(sys.executable, "-c", _VIRTME_RUN, "--dry-run", "--show-command"),
            *("--kimg", root / f"boot/vmlinuz-{kernel.release}", "--mods", "auto"),
            *("--arch", kernel.arch),
            *("--root", root, "--busybox", root / "usr/bin/busybox", "--force-9p"),
            *("--force-initramfs", "--save-initramfs", directory / "initramfs"),
            *("--qemu-bin", find_tool(qemu_name(kernel)), "--disable-kvm", "--disable-microvm"),
            *("--show-boot-console", "--script-sh", f"exec {AGENT}"),
        ]
    )
    if kernel.architecture.cross_prefix:
        output = re.sub(r"exec \S+/virtme-init\b", _FOREIGN_INIT, output)
        output = output.replace("virtio-9p-device", "virtio-9p-pci")
    kept: list[str] = []
    for word in shlex.split(output)[1:]:
        if _SCRIPT_PORT.match(word) and kept[-1] in ("-chardev", "-device"):
            kept.pop()
        else:
            kept.append(word)
    (directory / "options.json").write_text(json.dumps(kept))
