"""One kernel that holds every mutant of a source."""

import difflib
import os
import re

from mutants.sites import USE, Mutant, Mutator, functions, parameter_types
from zcbed.kernel.gcov import zerocopy_functions
from zcbed.kernel.model import Kernel, KernelRequest, Progress
from zcbed.kernel.resolve import resolve
from zcbed.kernel.source import Source, debian_tree
from zcbed.resources import cached, data_path, digest

_SEARCHED = ("net/*.c", "drivers/net/*.c", "drivers/vhost/*.c", "io_uring/*.c")
_SELECTOR = data_path("vm/patches/faults/mutants.patch")
_INCLUDE = b"#include <linux/zcbed_mutant.h>\n"
_MARKER = re.compile(rb"zcbed mutant (\d+)\0")


def mutate(source: Source) -> tuple[list[Mutant], str]:
    """The mutants, whether or not a config builds them, and the patch that adds them."""
    whole = zerocopy_functions()
    listing = source.store.read("grep", "-lE", USE, source.tree, "--", *_SEARCHED, *whole)
    files = {
        entry.partition(":")[2]: os.fsencode(source.store.read("cat-file", "blob", entry))
        for entry in listing.splitlines()
    }
    mutator = Mutator(
        {
            name: parameter_types(definition)
            for file in files.keys() & whole
            for name, definition in functions(files[file])
            if name in whole[file] or re.search(USE, name)
        }
    )
    patch = ""
    for file, before in files.items():
        if (after := mutator.rewrite(file, before, whole.get(file, ()))) != before:
            after = re.sub(rb"(?m)^(?=#include)", _INCLUDE, after, count=1)
            lines = (re.findall(r".*\n", os.fsdecode(text)) for text in (before, after))
            patch += "".join(difflib.unified_diff(*lines, f"a/{file}", f"b/{file}"))
    return mutator.mutants, patch


def build(series: str, progress: Progress) -> tuple[Kernel, list[Mutant]]:
    """Return the kernel, and the mutants that the compiler has kept in it."""
    mutants, patch = mutate(debian_tree(series, progress))
    content = os.fsencode(patch)
    entry = cached("patches", digest(content), lambda d: (d / "mutants.patch").write_bytes(content))
    patches = (str(_SELECTOR), str(entry / "mutants.patch"))
    kernel = resolve(KernelRequest(f"debian-source:{series}", patches), progress)
    assert kernel.vmlinux
    binaries = (kernel.vmlinux, *kernel.modules.values())
    built = {int(number) for file in binaries for number in _MARKER.findall(file.read_bytes())}
    return kernel, [mutant for mutant in mutants if mutant.number in built]
