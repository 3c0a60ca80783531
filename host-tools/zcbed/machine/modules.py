"""Stage the modules that a guest may need, in the form that loads fastest."""

import re
from collections.abc import Iterator
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.image import decompress
from zcbed.kernel.model import Kernel
from zcbed.machine.features import BOOT_FEATURES, FEATURE_MODULES, INDIRECT_MODULES
from zcbed.tools import run_tool

# A kernel with no more modules than this was configured for testing: it gets them all.
_FEW_MODULES = 100


def stage_modules(kernel: Kernel, root: Path) -> None:
    directory = root / "lib/modules" / kernel.release
    directory.mkdir(parents=True)
    for name, content in needed_modules(kernel):
        (directory / f"{name}.ko").write_bytes(content)
        _lighten(kernel, directory / f"{name}.ko")
    for name in ("modules.order", "modules.builtin", "modules.builtin.modinfo"):
        (directory / name).touch()
    run_tool(["depmod", "--basedir", root, kernel.release])


def needed_modules(kernel: Kernel) -> Iterator[tuple[str, bytes]]:
    """The name and the unpacked content of each."""
    wanted = [*BOOT_FEATURES.values(), *FEATURE_MODULES.values(), *INDIRECT_MODULES]
    if len(kernel.modules) <= _FEW_MODULES:
        wanted = list(kernel.modules)
    seen: set[str] = set()
    while wanted:
        name = wanted.pop()
        if name in kernel.modules and name not in seen:
            seen.add(name)
            content = _read_module(kernel.modules[name])
            yield name, content
            wanted += _dependencies(content)


def missing_module(kernel: Kernel, option: str, module: str) -> ZcbedError:
    if re.search(r"\.(fc|el)\d", kernel.release):
        remedy = f"install kernel-modules-extra-{kernel.release}, and kernel-modules"
    elif "VERSION_SIGNATURE" in (kernel.config or {}):  # Only Ubuntu has this option.
        remedy = f"install linux-modules-extra-{kernel.release}, and linux-modules"
    else:
        remedy = "run `make modules`, or install the package that has this kernel's other modules"
    lack = f"the module {module} was not found beside {kernel.image}, though CONFIG_{option}=m"
    return ZcbedError(f"{lack}; {remedy}")


def _read_module(path: Path) -> bytes:
    try:
        content = path.read_bytes() if path.suffix == ".ko" else decompress(path.read_bytes(), path)
    except OSError as error:
        raise ZcbedError(f"cannot read the module {path}: {error}") from error
    if not content.startswith(b"\x7fELF"):
        raise ZcbedError(f"{path} is not a kernel module")
    return content


def _dependencies(module: bytes) -> list[str]:
    found = re.search(rb"\0depends=([^\0]*)", module)
    return found[1].decode().replace("-", "_").split(",") if found else []


def _lighten(kernel: Kernel, module: Path) -> None:
    """Drop the signature and BTF: under emulation, checking them takes longer than the load."""
    if kernel.config is not None and "MODULE_SIG_FORCE" not in kernel.config:
        objcopy = kernel.architecture.tool("objcopy")
        run_tool([objcopy, "--strip-debug", "-R", ".BTF", "-R", ".BTF.base", module])
