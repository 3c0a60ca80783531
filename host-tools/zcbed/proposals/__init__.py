"""What the tests and benchmarks of the experimental series in vm/patches/ share."""

from zcbed.errors import KernelFailure, MissingFeature
from zcbed.guest.guest import Guest


def lacking(guest: Guest, feature: str, option: str, series: str) -> Exception:
    """What a failed probe means. If the config has `option`, that is the kernel's fault."""
    if option in (guest.kernel.config or {}):
        return KernelFailure(f"CONFIG_{option} is on, but the probe fails")
    return MissingFeature(f"the kernel lacks {feature}; --patch {series} adds it")
