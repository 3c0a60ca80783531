"""Bring kernels to remote workers: each once, by its content."""

import dataclasses
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import execnet

from zcbed.engine.hosts import RemoteHost
from zcbed.errors import ZcbedError
from zcbed.kernel.model import Kernel, Progress
from zcbed.kernel.record import FORMAT, save_kernel
from zcbed.machine.modules import needed_modules
from zcbed.matrix.plan import suite_digest
from zcbed.resources import cached, digest

_CHUNK = 4 << 20
_RECEIVER = "from zcbed.matrix.shipping import receive; receive(channel)"


def ship(typed: str, kernels: Mapping[str, Kernel], progress: Progress) -> RemoteHost:
    """`typed` is `[USER@]HOST`, or what execnet takes. Raises ZcbedError if it cannot be used."""
    spec = typed if "=" in typed else f"ssh={typed}"
    spec = spec if "//python=" in spec else f"{spec}//python=python3"
    group = execnet.Group()
    try:
        channel = group.makegateway(spec).remote_exec(_RECEIVER)
        if channel.receive() != suite_digest():
            raise ZcbedError("its zcbed differs from this one; install the same version there")
        return RemoteHost(spec, {key: _send(channel, k, progress) for key, k in kernels.items()})
    except execnet.RemoteError as error:
        raise ZcbedError(str(error).strip().rpartition("\n")[2]) from error
    except (execnet.HostNotFound, EOFError, OSError, ValueError) as error:
        raise ZcbedError(f"cannot start Python there: {error}") from error
    finally:
        group.terminate(5)


def receive(channel: execnet.Channel) -> None:
    """Runs on the worker."""

    def fill(entry: Path) -> None:
        channel.send(None)
        for name, chunk in iter(channel.receive, None):
            with (entry / Path(name).name).open("ab") as file:
                file.write(chunk)

    channel.send(suite_digest())
    for key in channel:
        channel.send(str(cached("received", key, fill)))


def _send(channel: execnet.Channel, kernel: Kernel, progress: Progress) -> str:
    parcel = _parcel(kernel)
    channel.send((parcel / "key").read_text())
    if (place := channel.receive()) is None:
        progress(f"sending {kernel.release}")
        for file in sorted(parcel.iterdir()):
            with file.open("rb") as content:
                while chunk := content.read(_CHUNK):
                    channel.send((file.name, chunk))
        channel.send(None)
        place = channel.receive()
    return str(place)


def _parcel(kernel: Kernel) -> Path:
    """The image, its symbols, and those of its modules that a guest may need."""

    def fill(entry: Path) -> None:
        entry = entry.resolve()
        modules = {}
        for name, content in needed_modules(kernel):
            modules[name] = entry / f"{name}.ko"
            modules[name].write_bytes(content)
        image = shutil.copyfile(kernel.image, entry / "vmlinuz")
        vmlinux = kernel.vmlinux and shutil.copyfile(kernel.vmlinux, entry / "vmlinux")
        key = _content_key(entry.iterdir(), repr(kernel.config))
        (entry / "key").write_text(f"{key}-v{FORMAT}")
        files = dataclasses.replace(kernel, image=image, vmlinux=vmlinux, modules=modules)
        save_kernel(entry, dataclasses.replace(files, fingerprint=key))

    return cached("parcels", digest(kernel.fingerprint, suite_digest()), fill)


def _content_key(files: Iterable[Path], config: str) -> str:
    return digest(config, *(digest(file.name, file.read_bytes()) for file in sorted(files)))
