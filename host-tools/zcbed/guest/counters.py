"""The kernel's counts of its own objects."""

from zcbed.errors import MissingFeature
from zcbed.guest.guest import Guest


def slab_objects(guest: Guest, *caches: str) -> dict[str, int]:
    """The objects in use in each cache. Only `slub_debug` keeps a cache apart and exact."""
    guest.require("SLUB_DEBUG")
    for name in caches if "KASAN" in (guest.kernel.config or {}) else ():
        # KASAN's quarantine keeps freed objects counted, until their cache is shrunk.
        guest.write(f"/sys/kernel/slab/{name}/shrink", "1")
    rows = map(str.split, guest.read("/proc/slabinfo").splitlines()[2:])
    counts = {name: int(active) for name, active, *_ in rows if name in caches}
    if merged := set(caches) - set(counts):
        raise MissingFeature(f"/proc/slabinfo does not list {', '.join(sorted(merged))}")
    return counts
