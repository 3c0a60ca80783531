"""The host's end of vm/qemu/blocks.c, the QEMU plugin that marks the code that runs."""

import mmap
import os
import weakref
from pathlib import Path

from zcbed.errors import MissingFeature
from zcbed.kernel.arch import X86_64
from zcbed.kernel.model import Kernel
from zcbed.machine.tcg_plugins import built_plugin, loading
from zcbed.machine.virtme import qemu_name
from zcbed.tools import find_tool

GRANULE = 8
"""So many bytes of code share a mark."""


class BlockPlugin:
    """Any number of guests may share one."""

    def __init__(self, kernel: Kernel, text: range) -> None:
        descriptor, count = os.memfd_create("zcbed-blocks"), len(text[::GRANULE])
        weakref.finalize(self, os.close, descriptor)
        os.truncate(descriptor, count)
        self.marks = mmap.mmap(descriptor, count)
        arguments = f"marks=/proc/{os.getpid()}/fd/{descriptor},start={text.start},count={count}"
        self.qemu_arguments = loading(block_library(kernel), arguments)


def block_library(kernel: Kernel) -> Path:
    if kernel.architecture is not X86_64:
        raise MissingFeature(f"a map can be made only on x86_64, not on {kernel.arch}")
    qemu = find_tool(qemu_name(kernel))
    return built_plugin(qemu, "blocks", "the map", "marks=/dev/zero,start=0,count=1")
