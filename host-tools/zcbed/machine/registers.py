"""The registers of an Intel NIC, which the host changes unknown to the driver.

Unlike virtio-net, QEMU's Intel chips copy a frame that their tap refuses, and report it as sent.
So to hold their ring, the host switches the transmitter off.
"""

import socket
from collections.abc import Iterator
from typing import Any

from zcbed.errors import ZcbedError
from zcbed.kernel.arch import X86_64
from zcbed.machine.chips import E1000, ICS, IGB
from zcbed.machine.fabric import QTEST_CHARDEV, Nic
from zcbed.machine.qemu import Qemu

_RCTL, _TCTL, _ENABLE = 0x100, 0x400, 0x2
_ICR, _LINK_CHANGE = 0xC0, 1 << 24 | 1 << 2
_IGB_TAILS = range(0xE018, 0xE218, 0x40)
_UNMAPPED = -1


class Registers:
    def __init__(self, qemu: Qemu, qtest: socket.socket, nic: Nic, arch: str) -> None:
        self._qemu = qemu
        self._qtest = qtest
        self._nic = nic
        # The monitor reaches only a PC's ports, and QEMU's e1000 has nothing behind its own.
        self._has_ports = arch == X86_64.name and nic.model.chip != E1000

    def stop_transmitter(self) -> None:
        self._register(_TCTL, self._register(_TCTL) & ~_ENABLE)

    def resume_transmitter(self) -> None:
        # A driver that has closed the device meanwhile has freed what the ring points to.
        if self._register(_RCTL) & _ENABLE:
            self._register(_TCTL, self._register(_TCTL) | _ENABLE)
            if self._nic.model.chip == IGB:
                self._touch_tails()

    def interrupt(self) -> None:
        """Have the driver look for buffers to free, though the device has finished none."""
        if cause := self._nic.model.chip.transmit_interrupt:
            self._register(*cause)

    def announce_link(self) -> None:
        """QEMU 7.2's e1000e never clears this cause, and so interrupts for it only once."""
        self._register(_ICR, _LINK_CHANGE)
        self._register(ICS, _LINK_CHANGE)

    def _touch_tails(self) -> None:
        """QEMU's igb looks at a ring only then. The driver must not move a tail meanwhile."""
        self._qemu.command("stop")
        try:
            for tail in _IGB_TAILS:
                self._register(tail, self._register(tail))
        finally:
            self._qemu.command("cont")

    def _register(self, offset: int, value: int | None = None) -> int:
        """Read or write one. Those of a NIC that is gone read as 0."""
        regions = [region for region in self._regions() if region["address"] != _UNMAPPED]
        ports = [region["address"] for region in regions if region["type"] == "io"]
        if ports and self._has_ports:
            return self._by_ports(ports[0], offset, value)
        memory = [region["address"] for region in regions if region["bar"] == 0]
        return self._by_qtest(memory[0] + offset, value) if memory else 0

    def _regions(self) -> Iterator[dict[str, Any]]:
        for device in self._qemu.command("query-pci")[0]["devices"]:
            if device["qdev_id"] == self._nic.name:
                yield from device["regions"]

    def _by_ports(self, port: int, offset: int, value: int | None) -> int:
        """The first port selects a register, and the next one is that register."""
        access = f"i/w {port + 4}" if value is None else f"o/w {port + 4} {value}"
        for line in (f"o/w {port} {offset}", access):
            answer = self._qemu.command("human-monitor-command", **{"command-line": line})
        return int(answer.rpartition("=")[2], 0) if value is None else 0

    def _by_qtest(self, address: int, value: int | None) -> int:
        """The last resort: with qtest, QEMU no longer says which signal ends it.

        It stays attached, since QEMU crashes if it is attached a second time.
        """
        if all(
            child["name"] != "qtest" for child in self._qemu.command("qom-list", path="/objects")
        ):
            kind = {"qom-type": "qtest"}
            self._qemu.command("object-add", id="qtest", chardev=QTEST_CHARDEV, log="none", **kind)
        line = f"readl {address}" if value is None else f"writel {address} {value}"
        try:
            self._qtest.sendall(f"{line}\n".encode())
            status, _, result = self._qtest.recv(256).decode().strip().partition(" ")
        except OSError as error:
            status, result = "", str(error)
        if status != "OK":
            raise ZcbedError(f"QEMU gives no access to the NIC's registers: {result}")
        return int(result or "0", 0)
