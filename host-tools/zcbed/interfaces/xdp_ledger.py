"""The account of a UMEM: the address of each descriptor comes back exactly once."""

from collections.abc import Sequence
from typing import NamedTuple

from zcbed.errors import KernelFailure
from zcbed.zerocopy.memory import Buffer

CHUNK_SIZE = 2048


class XdpDescriptor(NamedTuple):
    address: int
    size: int
    options: int
    payload: Buffer
    """Its bytes but for the Ethernet header, without which a late frame would get nowhere."""


class XdpLedger:
    def __init__(self, *, returns_refused: bool) -> None:
        self.pending: dict[int, XdpDescriptor] = {}
        self.written_off: set[int] = set()
        """Addresses that a failure has told of. Nobody waits for them, but they may still come."""
        self._refused: set[int] = set()
        self._returns_refused = returns_refused

    def issue(self, packet: Sequence[XdpDescriptor], *, refused: bool = False) -> None:
        for descriptor in packet:
            if descriptor.address in self.pending:
                raise ValueError(f"the address {descriptor.address:#x} is in use")
            self.pending[descriptor.address] = descriptor
            if refused:
                self._refused.add(descriptor.address)

    def owed(self) -> list[int]:
        """The addresses of valid packets that are still out."""
        excused = self._refused | self.written_off
        return [address for address in self.pending if address not in excused]

    def read(self, address: int) -> Buffer:
        """Judge an entry of the completion ring. Overwrite and return the bytes that it frees."""
        nearby = (other for other in self.pending if other // CHUNK_SIZE == address // CHUNK_SIZE)
        posted = address if address in self.pending else next(nearby, None)
        if posted is None:
            raise KernelFailure(f"{address:#x} is completed twice, or was never posted")
        payload = self.pending.pop(posted).payload
        payload.check_untouched()
        payload.poison()
        self._returns_refused |= posted in self._refused
        self._refused.discard(posted)
        if posted != address:
            raise KernelFailure(f"the descriptor {posted:#x} is completed as {address:#x}")
        return payload

    def check_refused(self) -> None:
        """Older kernels keep all refused descriptors. One that returns any must return each."""
        if self._returns_refused and self._refused:
            raise KernelFailure(f"{len(self._refused)} refused descriptors never come back")
