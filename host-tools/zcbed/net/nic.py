"""The guest's NICs. Each path binds the driver anew, so none inherits another's settings."""

import errno

from zcbed.errors import MissingFeature, ZcbedError, unknown_name
from zcbed.guest.guest import Guest
from zcbed.guest.process import GuestError
from zcbed.machine.fabric import Nic
from zcbed.net.device import Device
from zcbed.net.topology import NicSettings, Topology
from zcbed.tools import run_tool

_NAPI_TX = "/sys/module/virtio_net/parameters/napi_tx"
_FEATURE_BITS = {
    "csum": 0,
    "guest_csum": 1,
    "host_tso4": 11,
    "host_tso6": 12,
    "mrg_rxbuf": 15,
    "indirect_desc": 28,
    "event_idx": 29,
    "packed": 34,
}
_OWN_OPTIONS = ("driver", "id", "netdev", "addr", "bus", "romfile", "mq", "vectors")


def check_nic_options(qemu: str, topologies: list[Topology]) -> None:
    """Refuse an option that this QEMU's virtio-net lacks, before anything boots."""
    wanted = {
        name: topology
        for topology in topologies
        if topology.file.nic
        for name, _ in topology.file.nic.model.options
    }
    listing = run_tool([qemu, "-device", "virtio-net-pci,help"]) if wanted else ""
    offered = {line.split("=")[0].strip() for line in listing.splitlines() if "=" in line}
    offered -= set(_OWN_OPTIONS)
    for name, topology in wanted.items():
        if name not in offered:
            raise ZcbedError(f"{topology.source}: {unknown_name('NIC option', name, offered)}")


def bind(guest: Guest, nic: Nic, napi_tx: bool | None = None) -> None:
    """Make the NIC the next free `ethN` of the initial namespace."""
    if napi_tx is not None:
        if guest.fabric.driver_feature != "VIRTIO_NET":
            raise MissingFeature("napi_tx needs virtio-net on a tap, and this host gives none")
        default = guest.read(_NAPI_TX)
        guest.write(_NAPI_TX, "Y" if napi_tx else "N")
    guest.fabric.plug(nic, True)
    guest.write(f"/sys/bus/pci/drivers/{guest.fabric.pci_driver}/bind", nic.pci_address)
    if napi_tx is not None:
        guest.write(_NAPI_TX, default)


def unbind(guest: Guest, nic: Nic) -> None:
    try:
        guest.write(f"/sys/bus/pci/drivers/{guest.fabric.pci_driver}/unbind", nic.pci_address)
    except GuestError as error:
        if error.errno != errno.ENODEV:  # A test may have removed it.
            raise
    guest.fabric.plug(nic, False)


def prepare_nics(guest: Guest) -> None:
    """Load the driver, and leave every NIC unbound."""
    built_in = guest.exists(f"/sys/bus/pci/drivers/{guest.fabric.pci_driver}")
    if not built_in:
        guest.require(guest.fabric.driver_feature)
    for nic in guest.fabric.nics:
        unbind(guest, nic)
    guest.require(guest.fabric.driver_feature)


def apply_settings(guest: Guest, device: Device, settings: NicSettings) -> None:
    """Bring the NIC to what the topology states, and verify all of it."""
    offloads = settings.offloads.model_dump(exclude_none=True)
    if changes := {name: on for name, on in offloads.items() if device.offload(name) != on}:
        device.set_offloads(**changes)
    if settings.queues > 1:
        device.namespace.run("ethtool", "-L", device.name, "combined", str(settings.queues))
    if settings.tx_ring:
        resize_ring(guest, device, settings.tx_ring)

    found: dict[str, tuple[object, object]] = {
        f"offload {name}": (device.offload(name), on) for name, on in offloads.items()
    }
    if settings.queues > 1:
        found["queues"] = (device.channels(), settings.queues)
    if ring := settings.tx_ring or settings.options.get("tx_queue_size"):
        found["TX ring size"] = (device.tx_ring_size(), int(ring))
    for name, value in settings.model.options:
        if name in _FEATURE_BITS:
            negotiated = _features(guest, device)[_FEATURE_BITS[name]] == "1"
            found[f"feature {name}"] = (negotiated, value in ("on", "true", "yes"))
    for what, (actual, wanted) in found.items():
        if actual != wanted:
            raise ZcbedError(f"the NIC's {what} should be {wanted}, but is {actual}")


def reap_ring(device: Device) -> None:
    """Free what a NIC without napi_tx has sent. 6.11 and 6.12 corrupt it if the ring goes first."""
    link = f"ip link set {device.name}"
    device.namespace.configure(
        [f"{link} down", f"ethtool -C {device.name} tx-frames 1", f"{link} up"]
    )


def resize_ring(guest: Guest, device: Device, size: int) -> None:
    if guest.fabric.driver_feature != "VIRTIO_NET" or _features(guest, device)[40] != "1":
        raise MissingFeature("resizing a ring needs VIRTIO_F_RING_RESET (Linux 6.0, QEMU 7.2)")
    if size != device.tx_ring_size():
        device.namespace.run("ethtool", "-G", device.name, "tx", str(size))


def _features(guest: Guest, device: Device) -> str:
    return guest.read(f"{device.sysfs}/device/features")
