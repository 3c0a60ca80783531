"""The config of a build: what is asked for, and whether Kconfig granted it."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from zcbed.errors import ZcbedError, unknown_name
from zcbed.kernel.arch import LARGE_PAGES, Architecture
from zcbed.kernel.kconfig import parse_config, read_fragment
from zcbed.kernel.model import KernelRequest, Progress
from zcbed.kernel.toolchain import Toolchain, parse_make_options
from zcbed.resources import data_path, digest

PROFILES = ("default", "debug", "kcsan")


@dataclass(frozen=True)
class Recipe:
    arch: Architecture
    flavour: str
    """Names the choices that change most objects, and so deserve a workspace of their own."""
    shipped: Mapping[str, str]
    requested: Mapping[str, str]
    toolchain: Toolchain

    @property
    def options(self) -> dict[str, str]:
        return dict(sorted({**self.shipped, **self.requested}.items()))

    def verify(self, config: str, symbols: Callable[[], set[str]], progress: Progress) -> None:
        """Refuse a .config that lost an option. `symbols` lists those that the source defines."""
        granted = parse_config(config)
        doubtful = {
            name: value
            for name, value in self.options.items()
            if not _same(value, granted.get(name, "n")) or (value == "n" and name in self.requested)
        }
        defined = symbols() if doubtful else set()
        # Whoever turns an option off expects to lose those that depend on it.
        trimmed = any(value in ("n", "m") for value in self.requested.values())
        lost, dropped = [], []
        for name, value in doubtful.items():
            result = granted.get(name, "n")
            line = f"  CONFIG_{name}: requested {value}, got {result}"
            if name not in defined:
                # The shipped fragments serve old and new kernels alike.
                if name in self.requested:
                    lost.append(f"{line} (no such option{_suggestion(name, defined)})")
            elif value != result and trimmed and name not in self.requested:
                dropped.append(f"CONFIG_{name}={result}")
            elif value != result:
                cause = "a dependency is off" if result == "n" else "other options decide it"
                lost.append(f"{line} ({cause})")
        if lost:
            raise ZcbedError("\n".join(["these config options did not survive:", *lost]))
        if dropped:
            progress(f"the fragments also lead to {', '.join(dropped)}")


def make_recipe(request: KernelRequest, arch: Architecture, extra: Iterable[Path]) -> Recipe:
    if request.profile not in PROFILES:
        raise unknown_name("profile", request.profile, PROFILES)
    variants = [LARGE_PAGES] if request.arch == LARGE_PAGES else []
    variants += [request.profile] if request.profile != "default" else []
    shipped = [data_path(f"vm/config/{n}.config") for n in ("base", arch.name, "net", *variants)]
    requested = [*extra, *(Path(fragment).expanduser() for fragment in request.fragments)]
    options = _merge(requested)
    variants += ["btf"] if options.get("DEBUG_INFO_BTF") == "y" else []
    toolchain = Toolchain(arch, parse_make_options(request.make_options))
    variants += [digest(repr(toolchain.options))[:8]] if toolchain.options else []
    return Recipe(arch, "-".join([arch.name, *variants]), _merge(shipped), options, toolchain)


def _merge(fragments: Iterable[Path]) -> dict[str, str]:
    return {name: value for path in fragments for name, value in read_fragment(path).items()}


def _same(requested: str, granted: str) -> bool:
    return requested.strip('"') == granted


def _suggestion(name: str, defined: set[str]) -> str:
    nearest = difflib.get_close_matches(name.upper(), defined, n=1, cutoff=0.8)
    return f"; did you mean CONFIG_{nearest[0]}?" if nearest else ""
