"""Building with gcov for a few files: the whole kernel would be slow to build and to run."""

import re
import shutil
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from zcbed.kernel.apply import editing
from zcbed.kernel.git import Store

ZEROCOPY_FILES = (
    "drivers/net/tap.c",
    "drivers/net/tun.c",
    "drivers/vhost/net.c",
    "io_uring/net.c",
    "io_uring/notif.c",
    "net/core/datagram.c",
    "net/core/dev.c",
    "net/core/skbuff.c",
    "net/core/sock.c",
    "net/ipv4/ip_output.c",
    "net/ipv4/tcp.c",
    "net/ipv6/ip6_output.c",
    "net/rds/message.c",
    "net/vmw_vsock/virtio_transport_common.c",
)
# Code that runs before or outside the kernel proper cannot count.
_EXEMPT = ("arch/", "scripts/", "tools/", "usr/", "kernel/gcov/", "drivers/firmware/efi/libstub/")


def instrument(store: Store, tree: str, files: Collection[str]) -> str:
    """Return the tree with GCOV_PROFILE set for each C file, in the makefile that builds it."""
    sources = [
        PurePosixPath(file)
        for file in sorted(files)
        if re.fullmatch(r"[\w./+-]+\.c", file) and not file.startswith(_EXEMPT)
    ]
    with editing(store, tree) as editor:
        editor.open(str(makefile) for source in sources for makefile in _makefiles(source))
        root = editor.checkout.files
        for source in sources:
            if makefile := next((m for m in _makefiles(source) if (root / m).is_file()), None):
                # Older kbuild goes by the bare name, newer by the path below the makefile.
                stems = {source.stem, str(source.relative_to(makefile.parent).with_suffix(""))}
                with (root / makefile).open("a") as file:
                    file.writelines(f"\nGCOV_PROFILE_{stem}.o ?= y\n" for stem in sorted(stems))
        return editor.tree()


def keep_notes(src: Path, obj: Path, files: Collection[str], target: Path) -> None:
    """Copy what gcov needs beside the guest's counters, before the next build replaces it."""
    target.mkdir()
    for file in map(Path, files):
        copies = [(src, file)] + [(obj, file.with_suffix(".gcno"))] * (file.suffix == ".c")
        for root, path in copies:
            if (root / path).is_file():
                (target / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(root / path, target / path)


def _makefiles(source: PurePosixPath) -> list[PurePosixPath]:
    return [parent / name for parent in source.parents[:-1] for name in ("Kbuild", "Makefile")]
