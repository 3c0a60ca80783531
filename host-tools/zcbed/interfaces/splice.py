"""sendfile and vmsplice: they share pages with the socket, and never say for how long."""

import mmap
import os

from zcbed.errors import KernelFailure
from zcbed.guest.arguments import Struct, iovecs
from zcbed.zerocopy.flow import Flow
from zcbed.zerocopy.memory import Buffer


def sendfile(flow: Flow, size: int) -> Buffer:
    """Send a new file, and return a shared mapping of its page cache."""
    agent = flow.guest.agent
    file = agent.call("memfd_create", "sendfile", os.MFD_CLOEXEC)
    agent.post("ftruncate", file, size)
    buffer = flow.memory.map(size, flags=mmap.MAP_SHARED, fd=file)[:size]
    buffer.write(flow.memory.generate(size))
    call = agent.submit("sendfile", flow.socket.fd, file, None, size)
    agent.post("close", file)
    return _record(flow, "sendfile", buffer, call.result())


def vmsplice(flow: Flow, size: int, flags: int = 0) -> Buffer:
    """Send new anonymous memory through a pipe, and return it."""
    agent, buffer, ends = flow.guest.agent, flow.buffer(size), Struct("ii", 0, 0)
    agent.call("pipe2", ends, os.O_CLOEXEC | os.O_NONBLOCK)
    agent.post("vmsplice", ends.values[1], iovecs([(buffer.address, size)]), 1, flags)
    call = agent.submit("splice", ends.values[0], None, flow.socket.fd, None, size, 0)
    for end in ends.values:
        agent.post("close", end)
    return _record(flow, "vmsplice", buffer, call.result())


def _record(flow: Flow, name: str, buffer: Buffer, taken: int) -> Buffer:
    if taken != len(buffer):
        raise KernelFailure(f"{name} took {taken} of {len(buffer)} bytes")
    flow.sent.append(buffer.data)
    flow.guest.timeline.append(f"{name} {taken} bytes")
    return buffer
