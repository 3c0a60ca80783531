"""A persistent checkout and build directory, which one build at a time moves to its source."""

import fcntl
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.git import Checkout, Store
from zcbed.kernel.kbuild import Make
from zcbed.kernel.kconfig import format_options
from zcbed.kernel.model import Progress
from zcbed.kernel.recipe import Recipe
from zcbed.kernel.record import FORMAT
from zcbed.kernel.source import Source
from zcbed.resources import cache_dir, digest

_CONFIG_INPUTS = ("*Kconfig*", "*configs/tiny*", "Makefile", "scripts/kconfig")


class Workspace:
    def __init__(self, store: Store, recipe: Recipe, make: Make) -> None:
        self.src, self.obj = make.root / "src", make.root / "obj"
        self._checkout = Checkout(store, self.src, make.root / "index")
        self._recipe, self.make = recipe, make

    def build(self, tree: str, toolchain: str) -> None:
        make = self.make
        self.src.mkdir(exist_ok=True)
        self.obj.mkdir(exist_ok=True)
        make.log.write_bytes(b"")
        unfinished = make.root / "unfinished"
        if unfinished.exists():
            self._recover(since=unfinished.stat().st_mtime_ns)
        unfinished.touch()
        self._checkout.git("read-tree", "--reset", "-u", tree, keep_open=(make.lock,))
        self._configure(toolchain)
        make.progress(f"building in {make.root}")
        image = Path(self._recipe.arch.image).name
        if self._recipe.options.get("MODULES") == "y":
            make(image, "modules")
        else:
            (self.obj / "modules.order").unlink(missing_ok=True)
            make(image)
        unfinished.unlink()

    def _configure(self, toolchain: str) -> None:
        """Make .config afresh if anything that decides it has changed: never from the last one."""
        make, config = self.make, self.obj / ".config"
        options = format_options(self._recipe.options)
        kconfig = self._checkout.git("ls-files", "--stage", "--", *_CONFIG_INPUTS)
        inputs = digest(options, repr(self._recipe.requested), kconfig, toolchain, *make.variables)
        stamp = make.root / "configured"
        if config.exists() and stamp.exists() and stamp.read_text() == inputs:
            return
        stamp.unlink(missing_ok=True)
        make.progress("configuring")
        make("tinyconfig")
        with config.open("a") as file:
            file.write(options)
        make("olddefconfig")
        self._recipe.verify(config.read_text(errors="replace"), self._symbols, make.progress)
        stamp.write_text(inputs)

    def _symbols(self) -> set[str]:
        pattern = r"^\s*(menu)?config\s+\w+"
        return set(self._checkout.git("grep", "-hoE", pattern, "--", "*Kconfig*").split()[1::2])

    def _recover(self, since: int) -> None:
        """Remove what a killed build may have left half-written, and make would trust."""
        Path(f"{self._checkout.index}.lock").unlink(missing_ok=True)
        self._checkout.git("clean", "-fdxq")
        # kbuild writes .NAME.cmd once NAME is complete.
        for record in self.obj.rglob(".?*.cmd"):
            target = record.parent / record.stem[1:]
            recorded = record.stat().st_mtime_ns
            written = target.stat().st_mtime_ns if target.is_file() else 0
            cut_short = recorded >= since and not record.read_bytes().endswith(b"\n")
            if written > max(recorded, since) or cut_short:
                record.unlink()
                if written:
                    target.unlink()


@contextmanager
def locked_workspace(source: Source, recipe: Recipe, progress: Progress) -> Iterator[Workspace]:
    root = cache_dir("workspaces").resolve() / f"{source.name}-{recipe.flavour}-v{FORMAT}"
    if re.search(r"[\s:]", str(root)):
        raise ZcbedError(
            f"kbuild cannot work in '{root}'; set XDG_CACHE_HOME to a path without spaces or colons"
        )
    with open(f"{root}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress(f"waiting for another build in {root}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        root.mkdir(exist_ok=True)
        yield Workspace(source.store, recipe, Make(root, recipe.toolchain, lock.fileno(), progress))
        fcntl.flock(lock, fcntl.LOCK_UN)  # make's guard may outlive it by a moment.
