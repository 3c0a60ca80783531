"""Device-memory TCP transmit, from a udmabuf. No device that QEMU emulates accepts one."""

import fcntl
import os
import re
import struct

from zcbed.errors import MissingFeature
from zcbed.guest import netlink
from zcbed.guest.checks import Checks
from zcbed.guest.process import GuestError, errno_name
from zcbed.guest.sockets import Descriptor
from zcbed.zerocopy.trial import Trial

_UDMABUF_CREATE = 0x40187542
_BIND_TX, _IFINDEX, _FD = 15, 1, 3


class DeviceMemory(Descriptor):
    """A dma-buf of one page, and a netlink socket in the sender's namespace that may bind it."""

    def __init__(self, trial: Trial) -> None:
        self._guest = guest = trial.guest
        guest.require("NET_DEVMEM", "UDMABUF")
        self._netdev = trial.keep(netlink.GenericFamily(trial.path.sender, "netdev"))
        # An older kernel may have a backport, and a newer one has no excuse.
        if guest.kernel.version < (6, 16) and self.try_bind(None, None) == "EOPNOTSUPP":
            raise MissingFeature("the kernel lacks device-memory TCP transmit (6.16)")
        agent = guest.agent
        with (
            Descriptor(agent, agent.call("memfd_create", "", os.MFD_ALLOW_SEALING)) as pages,
            Descriptor(agent, agent.open("/dev/udmabuf", os.O_RDWR)) as device,
        ):
            agent.post("ftruncate", pages.fd, guest.page_size)
            agent.post("fcntl", pages.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            request = struct.pack("IIQQ", pages.fd, 0, 0, guest.page_size)
            super().__init__(agent, agent.call("ioctl", device.fd, _UDMABUF_CREATE, request))
        self._own_references = self._references()
        trial.audited(self)

    def try_bind(self, ifindex: int | None, fd: int | None) -> str:
        """Ask for bind-tx, without what is None. Return "bound" or the name of the errno."""
        given = {_IFINDEX: ifindex, _FD: fd}
        attributes = {key: struct.pack("I", n) for key, n in given.items() if n is not None}
        try:
            self._netdev.request(_BIND_TX, attributes)
        except GuestError as error:
            return errno_name(error.errno or 0)
        return "bound"

    def audit(self, check: Checks) -> None:
        """A binding ends with its netlink socket, so nothing may refer to the dma-buf then."""
        self._netdev.close()
        self._guest.patience.until(
            lambda: self._references() == self._own_references,
            lambda: f"the dma-buf has {self._references()} references, not {self._own_references}",
        )

    dispose = Descriptor.close

    def _references(self) -> int:
        [count] = re.findall(r"count:\s*(\d+)", self._guest.read(f"/proc/self/fdinfo/{self.fd}"))
        return int(count)
