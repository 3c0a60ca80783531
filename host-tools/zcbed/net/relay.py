"""User space as a part of a path: the agent's loops in vm/agent/relay.c, or a switch's daemon."""

import contextlib
import os
import struct
from collections.abc import Iterator

from zcbed.guest.guest import Guest
from zcbed.guest.namespace import Namespace
from zcbed.guest.sockets import Descriptor
from zcbed.net.device import Device
from zcbed.net.nfqueue import NetfilterQueue
from zcbed.net.openvswitch import Switch

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TAP_WITH_VIRTIO_HEADER, _CHECKSUM_AND_TSO = 0x5002, 0x7


@contextlib.contextmanager
def _tap_file(guest: Guest, namespace: Namespace, name: str) -> Iterator[int]:
    """Make a tap with checksum and TSO offloads, which lasts as long as its file."""
    guest.require("TUN")
    agent = namespace.enter()
    request = struct.pack("16sH22x", name.encode(), _TAP_WITH_VIRTIO_HEADER)
    with Descriptor(agent, agent.open("/dev/net/tun", os.O_RDWR)) as tap:
        agent.post("ioctl", tap.fd, _TUNSETIFF, request)
        agent.post("ioctl", tap.fd, _TUNSETOFFLOAD, _CHECKSUM_AND_TSO)
        yield int(tap.fd)


@contextlib.contextmanager
def relayed_taps(guest: Guest, near: Namespace, far: Namespace) -> Iterator[list[int]]:
    """Give each namespace a tap `eth0`, and pass the frames between the two."""
    with (
        _tap_file(guest, near, "eth0") as first,
        _tap_file(guest, far, "eth0") as second,
        _looping(guest, "relay", first, second),
        _looping(guest, "relay", second, first),
    ):
        yield [first, second]


@contextlib.contextmanager
def accepting_queue(guest: Guest, namespace: Namespace) -> Iterator[None]:
    """Accept all that a rule sends to the namespace's netfilter queue 0."""
    with (
        NetfilterQueue(guest, namespace, gso=True) as queue,
        _looping(guest, "accept_queued", int(queue.socket.fd)),
    ):
        yield


@contextlib.contextmanager
def switched_device(guest: Guest, device: Device) -> Iterator[Switch]:
    """Make `device`, as the own port of a switch that forwards to and from `eth0`."""
    with Switch(guest, device, "eth0") as switch:
        switch.act("output")
        yield switch


@contextlib.contextmanager
def _looping(guest: Guest, name: str, *descriptors: int) -> Iterator[None]:
    agent = guest.agent
    stop = agent.call("eventfd2", 0, os.O_CLOEXEC)
    loop = agent.start(name, *descriptors, stop)
    try:
        yield
    finally:
        agent.post("write", stop, struct.pack("Q", 1), 8)
        loop.finish()
        agent.post("close", stop)
