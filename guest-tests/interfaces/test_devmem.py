"""Device-memory TCP transmit. No emulated NIC can bind a dma-buf, so these are its refusals."""

import itertools
import socket
import struct

import pytest

from zcbed.testing import MSG_ZEROCOPY, PLAIN, ControlMessage, abi, ids, on
from zcbed.testing.interfaces import DeviceMemory, corked, pages_charged_for

SCM_DEVMEM_DMABUF = 79
NO_DEVICE = 1 << 30


def binding(number, layout="I"):
    return ControlMessage(socket.SOL_SOCKET, SCM_DEVMEM_DMABUF, struct.pack(layout, number))


UNBOUND = [binding(1)]
REFUSED = (
    UNBOUND,
    [binding(2**32 - 1)],
    [binding(0, "H")],
    [binding(0, "Q")],
    [*UNBOUND, binding(0, "H")],
)


@pytest.fixture
def devmem(trial, path):
    return DeviceMemory(trial)


@pytest.fixture
def known_to_tcp(guest):
    """Without this option, a send that names a binding fails in another way."""
    guest.require("NET_DEVMEM")


@on("virtio", "veth")
def test_devmem_bind_is_refused_and_keeps_nothing(path, devmem):
    """A device that cannot send unreadable pages refuses a dma-buf, as does a malformed request."""
    index, fd = path.device.index, devmem.fd
    assert devmem.try_bind(index, fd) == "EOPNOTSUPP"
    assert devmem.try_bind(NO_DEVICE, fd) == "ENODEV"
    assert devmem.try_bind(0, fd) == "ERANGE"
    assert [devmem.try_bind(index, None), devmem.try_bind(None, fd)] == ["EINVAL"] * 2


@on("virtio", "virtio-no-sg", protocol="tcp", family="ipv4")
def test_devmem_refused_send_uses_no_id(known_to_tcp, trial, flow):
    """An unknown binding or a malformed cmsg gives EINVAL, sends nothing and charges nothing."""
    buffer = flow.buffer(1000)
    for opt_in in (False, True):
        flow.opt_in(opt_in)
        for flags, control, size in itertools.product((PLAIN, MSG_ZEROCOPY), REFUSED, (0, 1000)):
            assert flow.try_send(buffer[:size], flags, control=control) == "EINVAL", control
    assert flow.completed_so_far() == []
    trial.expect_locked(0)
    flow.send(buffer)
    assert ids(flow.completions()) == [0]
    assert flow.received_so_far() == buffer.data


@on("virtio", protocol="tcp")
def test_devmem_refused_append_leaves_its_packet_alone(known_to_tcp, flow):
    """A refusal between two sends that share a packet takes no id, and completes neither."""
    with flow.path.held():
        with corked(flow):
            flow.send(100)
            for control in REFUSED:
                assert flow.try_send(100, control=control) == "EINVAL", control
            flow.send(100)
        assert flow.completed_so_far() == []
    assert ids(flow.completions()) == [0, 1]
    assert flow.received() == b"".join(flow.sent)


@on("virtio", protocol="tcp", family="ipv4")
def test_devmem_is_refused_to_io_uring(known_to_tcp, flow, uring):
    """SENDMSG_ZC cannot name a binding, and does not take the offsets for addresses instead."""
    assert uring.finish(uring.send(flow, 1000, "sendmsg", control=UNBOUND))[0].result == "EINVAL"
    assert flow.received_so_far() == b""


@on("virtio", protocol="tcp", family="ipv4")
def test_devmem_refusal_opens_no_connection(new_flow, devmem):
    """A Fast Open send that names an unknown binding is refused before its SYN."""
    flow = new_flow(connect=False)
    flow.socket.queue_option(socket.IPPROTO_TCP, abi.TCP_FASTOPEN_NO_COOKIE, 1)
    for flags in (PLAIN, MSG_ZEROCOPY):
        flags |= socket.MSG_FASTOPEN
        assert flow.try_send(100, flags, control=UNBOUND, address=flow.peer_address) == "EINVAL"
    flow.connect()
    flow.send(100)
    assert ids(flow.completions()) == [0]


@on("virtio", family="ipv4")
def test_devmem_alone_is_exempt_from_the_locked_memory_limit(trial, flow, devmem):
    """Binding 0 is none, and UDP knows of none: such a send pins pages, and is charged for them."""
    with flow.path.held():
        flow.send(1000, control=[binding(0)] if flow.protocol == "tcp" else UNBOUND)
        trial.expect_locked(pages_charged_for(flow.guest, 1000))
    assert flow.received() == flow.sent[0]
    if flow.protocol == "tcp":
        flow.guest.limit_locked_memory(0)
        assert flow.try_send(1000, control=UNBOUND) == "EINVAL", "the limit came first"


@on("virtio", protocol="tcp", family="ipv4")
def test_devmem_append_is_exempt_too(trial, flow, devmem):
    """A send that names a binding adds no charge to the packet that it was to join."""
    with flow.path.held(), corked(flow):
        flow.send(100)
        assert flow.try_send(100, control=UNBOUND) == "EINVAL"
        trial.expect_locked(pages_charged_for(flow.guest, 100))
