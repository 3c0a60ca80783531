"""From a request to a bootable kernel."""

from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.debian import DEB_MAGIC, debian_kernel, package_kernel
from zcbed.kernel.model import Kernel, KernelRequest, Progress
from zcbed.kernel.prebuilt import find_image, host_image, load_kernel


def resolve(request: KernelRequest, progress: Progress) -> Kernel:
    """Find, fetch or build the kernel. `progress` hears of every step that takes time."""
    try:
        if request != KernelRequest(request.spec):
            raise ZcbedError(f"{request.spec} is already built; name a source to change it")
        return _prebuilt(request.spec, progress)
    except OSError as error:
        raise ZcbedError(f"cannot use the kernel {request.spec}: {error}") from error


def _prebuilt(spec: str, progress: Progress) -> Kernel:
    scheme, _, series = spec.lower().partition(":")
    if scheme == "debian" and series:
        return debian_kernel(series, progress)
    if spec == "host":
        return load_kernel(host_image())
    path = Path(spec).expanduser().absolute()
    if path.is_dir():
        if image := find_image(path):
            return load_kernel(image)
        raise ZcbedError(f"{path} holds no kernel image")
    if not path.is_file():
        raise ZcbedError(f"no such kernel: {spec}")
    with path.open("rb") as file:
        is_package = file.read(len(DEB_MAGIC)) == DEB_MAGIC
    return package_kernel(path, progress) if is_package else load_kernel(path)
