"""From a request to a bootable kernel."""

from zcbed.errors import ZcbedError
from zcbed.kernel.arch import LARGE_PAGES
from zcbed.kernel.debian import debian_kernel
from zcbed.kernel.model import Kernel, KernelRequest, Progress
from zcbed.kernel.package import package_kernel
from zcbed.kernel.prebuilt import load_kernel, newer_source
from zcbed.kernel.spec import DebianKernel, ImageFile, PackageFile, parse_spec


def resolve(request: KernelRequest, progress: Progress) -> Kernel:
    """Find, fetch or build the kernel. `progress` hears of every step that takes time."""
    kernel = _obtain(request, progress)
    large_pages = "ARM64_64K_PAGES" in (kernel.config or {})
    if request.arch and kernel.architecture is not request.architecture:
        raise ZcbedError(f"{request.spec} is a kernel for {kernel.arch}, not for {request.arch}")
    if request.arch == LARGE_PAGES and not large_pages:
        raise ZcbedError(f"{request.spec} was not built with CONFIG_ARM64_64K_PAGES")
    return kernel


def _obtain(request: KernelRequest, progress: Progress) -> Kernel:
    try:
        match parse_spec(request):
            case DebianKernel(series):
                return debian_kernel(series, progress, request.architecture)
            case PackageFile(path):
                return package_kernel(path, progress)
            case ImageFile(path):
                kernel = load_kernel(path)
                if edited := newer_source(kernel):
                    progress(f"warning: {edited} is newer than {kernel.image}; run make first?")
                return kernel
            case source:
                from zcbed.kernel.build import build_kernel  # Most runs build nothing.

                return build_kernel(source, request, progress)
    except OSError as error:
        raise ZcbedError(f"cannot use the kernel {request.spec}: {error}") from error
