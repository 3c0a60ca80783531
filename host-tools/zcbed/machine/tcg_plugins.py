"""Building the plugins of vm/qemu/ for the QEMU at hand."""

import functools
import re
from pathlib import Path

from zcbed.errors import MissingFeature, ZcbedError
from zcbed.resources import cached, data_path, digest
from zcbed.tools import run_tool

# The interface of each QEMU up to these releases. Later ones may change its signatures again.
_API_VERSIONS = {(8, 2): 1, (9, 0): 2, (11, 0): 3, (11, 1): 7}


@functools.cache
def built_plugin(qemu: Path, name: str, purpose: str, *trial_arguments: str) -> Path:
    """Raise MissingFeature if it does not load. In that trial, descriptor 3 is /dev/zero."""
    source = data_path(f"vm/qemu/{name}.c")
    files = (source, source.with_name("api.h"), data_path("vm/agent/marks.h"))

    def build(directory: Path) -> None:
        found = re.search(r"version (\d+)\.(\d+)", run_tool([qemu, "--version"]))
        release = (int(found[1]), int(found[2])) if found else (0, 0)
        fitting = [api for last, api in _API_VERSIONS.items() if (6, 0) <= release <= last]
        if not fitting:
            raise MissingFeature(
                f"{purpose} needs QEMU 6.0 to 11.1, and {qemu} is {release[0]}.{release[1]}"
            )
        library = directory / f"{name}.so"
        flags = ("-O2", "-shared", "-fPIC", "-pthread", f"-DAPI_VERSION={fitting[0]}")
        run_tool(["gcc", *flags, "-o", library, source])
        # A machine without CPUs never touches the shared memory, so any file serves.
        script = 'exec "$0" -machine none -display none -monitor stdio "$@" 3<>/dev/zero'
        options = loading(library, *trial_arguments)
        try:
            run_tool(["sh", "-c", script, qemu, *options], stdin="quit\n")
        except ZcbedError as error:
            reason = str(error).splitlines()[-1]
            raise MissingFeature(f"{purpose} needs a QEMU with TCG plugins: {reason}") from None

    key = digest(f"{qemu} {qemu.stat().st_mtime_ns}", *(file.read_bytes() for file in files))
    return cached("agents", key, build) / f"{name}.so"


def loading(library: Path, *arguments: str) -> list[str]:
    return ["-plugin", ",".join([str(library).replace(",", ",,"), *arguments])]


def guard_against_stale_code(qemu: Path) -> list[str]:
    """Options for an emulated x86 guest with several CPUs, if this QEMU takes vm/qemu/stale.c."""
    try:
        return loading(built_plugin(qemu, "stale", "patching live code"))
    except MissingFeature:
        return []
