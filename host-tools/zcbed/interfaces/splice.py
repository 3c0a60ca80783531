"""sendfile and vmsplice: they share pages with the socket, and never say for how long."""

import mmap
import os

from zcbed.errors import KernelFailure, unknown_name
from zcbed.guest.arguments import Struct, iovecs
from zcbed.zerocopy.memory import Buffer
from zcbed.zerocopy.sender import Sender

SHARING_WAYS = ("zerocopy", "sendfile", "vmsplice")


def share(way: str, flow: Sender, content: bytes | int) -> Buffer:
    """Send new pages in one of the SHARING_WAYS, and return their buffer."""
    if way not in SHARING_WAYS:
        raise unknown_name("way to share pages", way, SHARING_WAYS)
    if way != "zerocopy":
        return (sendfile if way == "sendfile" else vmsplice)(flow, content)
    flow.send(buffer := flow.buffer(content))
    return buffer


def sendfile(flow: Sender, size: bytes | int) -> Buffer:
    """Send a new file of this size or content, and return a shared mapping of its page cache."""
    agent, data = flow.guest.agent, flow.memory.generate(size) if isinstance(size, int) else size
    file = agent.call("memfd_create", "sendfile", os.MFD_CLOEXEC)
    agent.post("ftruncate", file, len(data))
    buffer = flow.memory.map(len(data), flags=mmap.MAP_SHARED, fd=file)[: len(data)]
    buffer.write(data)
    call = agent.submit("sendfile", flow.socket.fd, file, None, len(data))
    agent.post("close", file)
    return _record(flow, "sendfile", buffer, call.result())


def vmsplice(flow: Sender, size: bytes | int, flags: int = 0) -> Buffer:
    """Send new anonymous memory of this size or content through a pipe, and return it."""
    agent, buffer, ends = flow.guest.agent, flow.buffer(size), Struct("ii", 0, 0)
    agent.call("pipe2", ends, os.O_CLOEXEC | os.O_NONBLOCK)
    agent.post("vmsplice", ends.values[1], iovecs([(buffer.address, len(buffer))]), 1, flags)
    call = agent.submit("splice", ends.values[0], None, flow.socket.fd, None, len(buffer), 0)
    for end in ends.values:
        agent.post("close", end)
    return _record(flow, "vmsplice", buffer, call.result())


def _record(flow: Sender, name: str, buffer: Buffer, taken: int) -> Buffer:
    buffer.mapping.spliced = True
    if taken != len(buffer):
        raise KernelFailure(f"{name} took {taken} of {len(buffer)} bytes")
    flow.sent.append(buffer.data)
    flow.guest.timeline.append(f"{name} {taken} bytes")
    return buffer
