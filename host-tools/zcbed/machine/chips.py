"""The NICs that QEMU can emulate for a guest, and what zcbed must know of each."""

import functools
from dataclasses import dataclass

from zcbed.tools import run_tool

ICS, _TXDW, _TXQ0 = 0xC8, 1 << 0, 1 << 22
_EICS, _QUEUE_VECTORS = 0x1520, 0x1FE


@dataclass(frozen=True)
class Chip:
    name: str
    qemu_device: str
    driver_feature: str
    pci_driver: str
    multiqueue: bool = False
    frees_in_order: bool = True
    """Not if its driver frees in the interrupt handler: the kernel stacks those packets up."""
    transmit_interrupt: tuple[int, int] | None = None
    """For a chip with Intel's registers: which one raises that interrupt, and with what value."""


VIRTIO_NET = Chip("virtio-net", "virtio-net-pci", "VIRTIO_NET", "virtio-pci", multiqueue=True)
E1000 = Chip("e1000", "e1000", "E1000", "e1000", transmit_interrupt=(ICS, _TXDW))
E1000E = Chip(
    "e1000e",
    "e1000e",
    "E1000E",
    "e1000e",
    frees_in_order=False,
    transmit_interrupt=(ICS, _TXQ0 | _TXDW),
)
IGB = Chip("igb", "igb", "IGB", "igb", multiqueue=True, transmit_interrupt=(_EICS, _QUEUE_VECTORS))
RTL8139 = Chip("rtl8139", "rtl8139", "8139CP", "8139cp", frees_in_order=False)
CHIPS = {chip.name: chip for chip in (VIRTIO_NET, E1000, E1000E, IGB, RTL8139)}


@functools.cache
def properties(qemu: str, chip: Chip) -> frozenset[str]:
    """Empty if this QEMU lacks the chip."""
    listing = run_tool([qemu, "-device", f"{chip.qemu_device},help"])
    return frozenset(line.split("=")[0].strip() for line in listing.splitlines() if "=" in line)
