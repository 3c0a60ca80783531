"""The guest's NICs. Each path binds the driver anew, so none inherits another's settings."""

import errno

from zcbed.errors import MissingFeature, ZcbedError, unknown_name
from zcbed.guest.guest import Guest
from zcbed.guest.process import GuestError
from zcbed.kernel.model import Kernel
from zcbed.machine.chips import VIRTIO_NET, properties
from zcbed.machine.fabric import Nic
from zcbed.machine.virtme import qemu_name
from zcbed.net.device import Device
from zcbed.net.topology import NicSettings, Topology

_NAPI_TX = "/sys/module/virtio_net/parameters/napi_tx"
_AUTOPROBE = "/sys/bus/pci/drivers_autoprobe"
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


def lack_of_nic(kernel: Kernel, topology: Topology) -> MissingFeature | None:
    """Why a topology must be skipped. An option that its NIC lacks is refused instead."""
    if topology.file.nic is None:
        return None
    model = topology.file.nic.hardware
    chip = model.chip
    if chip == VIRTIO_NET and not model.options:
        return None
    if not (offered := properties(qemu_name(kernel), chip) - set(_OWN_OPTIONS)):
        return MissingFeature(f"this QEMU lacks the NIC model {chip.name}")
    for name, _ in model.options:
        if name not in offered:
            raise ZcbedError(f"{topology.source}: {unknown_name('NIC option', name, offered)}")
    if kernel.config is not None and chip.driver_feature not in kernel.config:
        return MissingFeature(f"the kernel lacks CONFIG_{chip.driver_feature}")
    return None


def bind(guest: Guest, nic: Nic, napi_tx: bool | None = None) -> None:
    """Make the NIC the next free `ethN` of the initial namespace."""
    if not guest.exists(_driver(nic)):
        _load_driver(guest, nic)
    if napi_tx is not None:
        if nic.model.chip != VIRTIO_NET:
            raise MissingFeature("napi_tx needs virtio-net on a tap, and this host gives none")
        default = guest.read(_NAPI_TX)
        guest.write(_NAPI_TX, "Y" if napi_tx else "N")
    guest.fabric.plug(nic, True)
    guest.write(f"{_driver(nic)}/bind", nic.pci_address)
    if napi_tx is not None:
        guest.write(_NAPI_TX, default)


def unbind(guest: Guest, nic: Nic) -> None:
    try:
        guest.write(f"{_driver(nic)}/unbind", nic.pci_address)
    except GuestError as error:
        if error.errno != errno.ENODEV:  # A test may have removed it.
            raise
    guest.fabric.plug(nic, False)


def prepare_nics(guest: Guest) -> None:
    """Leave every NIC unbound."""
    for nic in guest.fabric.nics:
        if guest.exists(_driver(nic)):
            unbind(guest, nic)
    if guest.fabric.plain.chip == VIRTIO_NET:  # What binds to its PCI device is only the transport.
        guest.require(VIRTIO_NET.driver_feature)


def apply_settings(guest: Guest, nic: Nic, device: Device, settings: NicSettings) -> None:
    """Bring the NIC to what the topology states, and verify all of it."""
    offloads = settings.offloads.model_dump(exclude_none=True)
    if changes := {name: on for name, on in offloads.items() if device.offload(name) != on}:
        device.set_offloads(**changes)
    if settings.queues > 1:
        device.namespace.run("ethtool", "-L", device.name, "combined", str(settings.queues))
        # The end of an earlier hold has not reached the tap's queues that were then out of use.
        guest.fabric.stall(nic, False)
    if settings.tx_ring:
        resize_ring(guest, nic, device, settings.tx_ring)

    found: dict[str, tuple[object, object]] = {
        f"offload {name}": (device.offload(name), on) for name, on in offloads.items()
    }
    if settings.queues > 1:
        found["queues"] = (device.channels(), settings.queues)
    if ring := settings.tx_ring or settings.options.get("tx_queue_size"):
        found["TX ring size"] = (device.tx_ring_size(), int(ring))
    for name, value in nic.model.options:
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


def resize_ring(guest: Guest, nic: Nic, device: Device, size: int) -> None:
    if nic.model.chip == VIRTIO_NET and _features(guest, device)[40] != "1":
        raise MissingFeature("resizing a ring needs VIRTIO_F_RING_RESET (Linux 6.0, QEMU 7.2)")
    if size != device.tx_ring_size():
        device.namespace.run("ethtool", "-G", device.name, "tx", str(size))


def _driver(nic: Nic) -> str:
    return f"/sys/bus/pci/drivers/{nic.model.chip.pci_driver}"


def _load_driver(guest: Guest, nic: Nic) -> None:
    """Without letting it take every NIC of its kind."""
    guest.write(_AUTOPROBE, "0")
    try:
        guest.require(nic.model.chip.driver_feature)
    finally:
        guest.write(_AUTOPROBE, "1")
    if not guest.exists(_driver(nic)):  # Of a kernel without a config, nothing was known.
        raise MissingFeature(f"the kernel lacks CONFIG_{nic.model.chip.driver_feature}")


def _features(guest: Guest, device: Device) -> str:
    return guest.read(f"{device.sysfs}/device/features")
