"""Say what this machine lacks, and how to get it. Exit with 2 if `zcbed run` cannot work."""

import argparse
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from zcbed.errors import ZcbedError
from zcbed.guest.boot import kvm_obstacle
from zcbed.kernel.apt import mirrors
from zcbed.kernel.arch import X86_64
from zcbed.machine.fabric import HubFabric, make_fabric
from zcbed.machine.refusals import tap_remedy
from zcbed.machine.virtme import usable_version
from zcbed.resources import cache_dir
from zcbed.tools import find_tool, install_command, missing_packages

_ROOM_TO_RUN, _ROOM_TO_BUILD = 1 << 30, 6 << 30


class Finding(NamedTuple):
    state: Literal["ok", "limited", "MISSING"]
    text: str
    remedy: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are no options."""


def execute(args: argparse.Namespace) -> int:
    ready = True
    for subject, (state, text, remedy) in _findings():
        print(f"{state:9}{subject:13}{text}")
        if remedy:
            print(f"{'':22}fix: {remedy}")
        ready &= state != "MISSING"
    print("zcbed can run" if ready else "zcbed cannot run until what is MISSING is fixed")
    return 0 if ready else 2


def _findings() -> Iterator[tuple[str, Finding]]:
    checks: dict[str, Callable[[], Finding]] = {
        "host": _host,
        "programs": lambda: _packages("run", "MISSING"),
        "QEMU": _qemu,
        "cache": _cache,
        "kernels": _mirror,
        "taps": _taps,
        "KVM": _kvm,
        "build tools": lambda: _packages("build"),
        "LLVM=1": lambda: _packages("llvm"),
        "splice-pair": lambda: _packages("bpf"),
        "other inputs": lambda: _packages("inputs"),
        "arm64": lambda: _packages("arm64"),
    }
    for subject, check in checks.items():
        try:
            yield subject, check()
        except (ZcbedError, OSError) as error:
            yield subject, Finding("limited", f"cannot be checked: {error}")


def _host() -> Finding:
    text = f"{platform.machine()}, Python {platform.python_version()}"
    if platform.machine() != X86_64.name:
        return Finding(
            "MISSING", f"{text}; guests borrow the host's programs", "use an x86_64 host"
        )
    return Finding("ok", text)


def _packages(purpose: str, severity: Literal["limited", "MISSING"] = "limited") -> Finding:
    if missing := missing_packages(purpose):
        probes = " ".join(package.probe.rpartition(":")[2] for package in missing)
        return Finding(severity, f"not installed: {probes}", install_command(missing))
    return Finding("ok", "all packages are installed")


def _qemu() -> Finding:
    try:
        return Finding("ok", usable_version(find_tool(f"qemu-system-{X86_64.name}")))
    except ZcbedError as error:
        return Finding("MISSING", str(error).partition(". `zcbed doctor`")[0])


def _cache() -> Finding:
    remedy = "point XDG_CACHE_HOME at a writable directory with room, or run `zcbed cache prune`"
    try:
        directory = cache_dir("")
        tempfile.TemporaryFile(dir=directory).close()
    except (ZcbedError, OSError) as error:
        return Finding("MISSING", str(error), remedy)
    free = shutil.disk_usage(directory).free
    text = f"{directory}, {free / 2**30:.1f} GiB free"
    if free < _ROOM_TO_BUILD:
        too_little = "a kernel build" if free >= _ROOM_TO_RUN else "fetching a kernel"
        return Finding("limited", f"{text}: little for {too_little}", remedy)
    return Finding("ok", text)


def _mirror() -> Finding:
    try:
        mirrors()
    except ZcbedError as error:
        return Finding("limited", f"no debian:SERIES: {error}")
    return Finding("ok", "apt names a Debian mirror to fetch debian:SERIES from")


def _taps() -> Finding:
    fabric = make_fabric([])
    fabric.close()
    if not isinstance(fabric, HubFabric):
        return Finding("ok", fabric.description)
    text = f"{fabric.description}; tests of virtio-net are skipped"
    return Finding("limited", text, tap_remedy(fabric.description))


def _kvm() -> Finding:
    obstacle = kvm_obstacle(X86_64.name)
    if obstacle is None:
        return Finding("ok", "/dev/kvm opens; it is used unless a guest fails to start on it")
    locked_out = os.path.exists("/dev/kvm") and not os.access("/dev/kvm", os.R_OK | os.W_OK)
    remedy = "sudo usermod -aG kvm $USER, and log in again" if locked_out else ""
    return Finding("limited", f"{obstacle}; guests are emulated, which is slower", remedy)
