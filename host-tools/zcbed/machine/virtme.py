"""Have virtme-ng build the initramfs and the QEMU command line for a staged root.

zcbed then starts that command itself. virtme-run would fork QEMU and leave it running when
killed, and its exit status says nothing about the guest.
"""

import functools
import itertools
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
from zcbed.machine.root import INIT, UNPACKED_IMAGE
from zcbed.resources import cached, digest
from zcbed.tools import find_tool, run_tool

ROOT_TAG = "zcbed.root"
MOUNT_OPTIONS = "trans=virtio,version=9p2000.L,access=any,msize=524288"
_VIRTME_RUN = "import sys; from virtme.commands.run import main; sys.exit(main())"
_COMMAND_LINE_LIMIT = 2047

_OLDEST_QEMU = 6

# Releases of virtme-ng add devices, once a writable export of the host: only these are taken.
# That also drops the ports for a script's streams, each a device that takes long to probe.
_KNOWN_OPTION = re.compile(
    r"""
      -(machine|M|cpu|kernel|initrd|append)\ .* | -(parallel|net|vga|display)\ none | -no-reboot
    | -serial\ chardev:console | -chardev\ file,id=console,.* | -device\ i6300esb,.*
    | -device\ virtio-9p-pci,fsdev=\w+,mount_tag=/dev/root
    """,
    re.VERBOSE,
)


def qemu_name(kernel: Kernel) -> str:
    return f"qemu-system-{kernel.arch}"


def qemu_version(kernel: Kernel) -> str:
    return usable_version(find_tool(qemu_name(kernel)))


@functools.cache
def usable_version(qemu: Path) -> str:
    version = run_tool([qemu, "--version"]).partition("\n")[0]
    if (found := re.search(r"version ((\d+)[.\d]*)", version)) and int(found[2]) < _OLDEST_QEMU:
        raise ZcbedError(
            f"{qemu} is QEMU {found[1]}, which is too old;"
            f" put {_OLDEST_QEMU}.0 or later first on PATH"
        )
    return version


def corrupts_flags(arch: str, qemu: str) -> bool:
    """Whether the QEMU with this `qemu_version` can crash a kernel that uses CMPXCHG16B.

    Before 8.0 it emulates the instruction without first storing how the flags are to be computed,
    so an earlier operand can become EFLAGS. In SLUB that is a pointer, whose bits set TF or DF.
    """
    return arch == "x86_64" and bool(re.search(r"emulator version [0-7]\.", qemu))


def qemu_command(
    kernel: Kernel, root: Path, boot_arguments: Sequence[str], script: str
) -> list[str]:
    """Boot to a shell command without quotes, with the console on QEMU's standard error."""
    qemu = find_tool(qemu_name(kernel))
    usable_version(qemu)
    installed = Path(virtme.__file__)
    stamps = (f"{path} {path.stat().st_mtime_ns}" for path in (qemu, installed, Path(__file__)))
    key = digest(str(root), *stamps)
    entry = cached("boots", key, lambda directory: _ask_virtme(kernel, root, directory))
    command = [str(qemu), *json.loads((entry / "options.json").read_text())]
    image, initramfs, line = (command.index(name) + 1 for name in ("-kernel", "-initrd", "-append"))
    if (root / UNPACKED_IMAGE).exists():
        command[image] = str(root / UNPACKED_IMAGE)
    command[initramfs] = str(entry / "initramfs")
    command[line] = _command_line(command[line], boot_arguments, script)
    return [*command, *export_read_only(root, ROOT_TAG)]


def export_read_only(directory: Path, tag: str) -> list[str]:
    path = str(directory).replace(",", ",,")
    access = "security_model=none,readonly=on,multidevs=remap"
    return ["-virtfs", f"local,path={path},mount_tag={tag},{access}"]


def _command_line(virtmes: str, boot_arguments: Sequence[str], script: str) -> str:
    # Its own init would keep running from 9p, and is built only for the host's architecture.
    kept = re.sub(r"(?<!\S)(init=|virtme[._])\S*", "", virtmes.partition(" -- ")[0])
    words = " ".join([kept, "init=/bin/sh", *boot_arguments]).split()
    # The kernel hands words that it does not know to init, unless an init= comes after them.
    init = [word for word in words if word.startswith("init=")][-1]
    line = " ".join([*words, init, "--", INIT, f'"{script}"'])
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
            *("--show-boot-console", "--script-sh", "true"),
        ]
    )
    if kernel.architecture.cross_prefix:
        output = output.replace("virtio-9p-device", "virtio-9p-pci")
    (directory / "options.json").write_text(json.dumps(known_options(shlex.split(output)[1:])))


def known_options(words: Sequence[str]) -> list[str]:
    starts = [index for index, word in enumerate(words) if word.startswith("-")]
    options = [words[start:end] for start, end in itertools.pairwise([*starts, len(words)])]
    known = [option for option in options if _KNOWN_OPTION.fullmatch(" ".join(option))]
    used = re.findall(r",fsdev=(\w+)", " ".join(itertools.chain(*known)))
    exports = [
        option
        for option in options
        if (export := re.fullmatch(r"-fsdev local,id=(\w+),.*,readonly=on\b.*", " ".join(option)))
        and export[1] in used
    ]
    return list(itertools.chain(*exports, *known))
