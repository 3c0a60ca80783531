"""An io_uring instance in the guest: its two queues, as liburing would drive them."""

import functools
import mmap
import os
import select
import struct
from typing import NamedTuple

from zcbed.guest.arguments import Argument, Layout, Pointer, Struct, iovecs, timespec
from zcbed.guest.process import BackgroundCall, Call, Process
from zcbed.guest.sockets import Socket

ENTRIES = 256

_SUBMIT_ALL = 1 << 7
_GETEVENTS, _EXT_ARG = 0x1, 0x8
_OFF_SQES = 0x1000_0000
_UNREGISTER_BUFFERS, _REGISTER_FILES, _PROBE, _REGISTER_BUFFERS2, _BUFFERS_UPDATE = 1, 2, 8, 15, 16
_SPARSE = 0x1
_I386_SETUP, _MAP_32BIT = 425, 0x40
_BUFFER_SLOTS = 256
_ARENA_SIZE = 1 << 20
_SQE = struct.Struct("BBHiQQIIQHHHHQQ")
_CQE = struct.Struct("QiI")


class Sqe(NamedTuple):
    opcode: int
    flags: int = 0
    ioprio: int = 0
    fd: int = -1
    addr2: int = 0
    addr: int = 0
    len: int = 0
    msg_flags: int = 0
    user_data: int = 0
    buf_index: int = 0
    personality: int = 0
    addr_len: int = 0
    pad3: int = 0
    addr3: int = 0
    pad2: int = 0


class Cqe(NamedTuple):
    user_data: int
    res: int
    flags: int


@functools.lru_cache(maxsize=1)
def last_opcode(process: Process) -> int:
    # In a worker, since the end of a ring interrupts a system call of its owner.
    with process.fork() as worker:
        probe, ring = Struct("B15x", 0), worker.post("io_uring_setup", 1, bytes(120))
        worker.call("io_uring_register", ring, _PROBE, probe, 0)
    return int(probe.values[0])


def waiting_arguments(count: int, seconds: float) -> tuple[Argument, ...]:
    """The last four of an io_uring_enter that waits for so many unread CQEs."""
    timeout = Struct("QIIP", 0, 0, 0, Pointer(timespec(seconds)))
    return count, _GETEVENTS | _EXT_ARG, timeout, timeout.size


class Queues:
    def __init__(self, process: Process, flags: int = 0, *, compat: bool = False) -> None:
        """A ring that is set up as `compat` takes the structures of i386, from below 4 GiB."""
        self.process = process
        self._mappings: list[tuple[int, int]] = []
        private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_32BIT * compat
        self._arena, self._arena_used = self._map(_ARENA_SIZE, private, -1, 0), 0
        parameters = Struct("30I", 0, 0, flags | _SUBMIT_ALL, *[0] * 27)
        if compat:
            address = self.place(parameters)
            self._fd = process.call("i386_call", _I386_SETUP, ENTRIES, address)
            parameters.data = process.peek(address, parameters.size)
        else:
            self._fd = process.call("io_uring_setup", ENTRIES, parameters)
        fields = parameters.values
        self._cq_entries, self._sq_tail_at, array_at = fields[1], fields[11], fields[16]
        self._cq_head_at, self._cq_tail_at, self._cqes_at = fields[20], fields[21], fields[25]
        self._rings = self._map(array_at + 4 * ENTRIES, mmap.MAP_SHARED, self._fd, 0)
        self._sqes = self._map(_SQE.size * ENTRIES, mmap.MAP_SHARED, self._fd, _OFF_SQES)
        process.poke(self._rings + array_at, struct.pack(f"{ENTRIES}I", *range(ENTRIES)))
        self._sq_head = self._sq_tail = self._cq_head = 0
        self.has_buffers = False

        # The kernel drops registered files last, so this pipe hangs up when the ring is gone.
        ends = Struct("ii", 0, 0)
        process.call("pipe2", ends, os.O_CLOEXEC)
        self._lifeline = Socket(process, ends.values[0])
        process.post("io_uring_register", self._fd, _REGISTER_FILES, ends.data[4:], 1)
        process.post("close", ends.values[1])

    def place(self, argument: Argument) -> int:
        """Put what an SQE points to where it outlasts the submission, and return its address."""
        if self._arena_used > _ARENA_SIZE // 2:
            self._arena_used = 0
        address = self._arena + self._arena_used
        layout = Layout([argument], address)
        self._arena_used += layout.size
        if layout.data:
            self.process.poke(address, bytes(layout.data))
        return layout.word(argument)

    def push(self, sqe: Sqe) -> None:
        self.process.poke(self._sqes + self._sq_tail % ENTRIES * _SQE.size, _SQE.pack(*sqe))
        self._sq_tail += 1

    def publish(self) -> tuple[int, int]:
        """Show the kernel what was pushed. Return the first two arguments of io_uring_enter."""
        count, self._sq_head = self._sq_tail - self._sq_head, self._sq_tail
        if count:
            self.process.poke(self._rings + self._sq_tail_at, struct.pack("I", self._sq_tail))
        return self._fd, count

    def queue_enter(self, wait_for: int = 0, seconds: float = 0) -> Call:
        """Submit what was pushed, and wait up to `seconds` for so many unread CQEs."""
        arguments = (*self.publish(), *waiting_arguments(wait_for, seconds))
        return self.process.submit("io_uring_enter", *arguments)

    def take_completions(self) -> list[Cqe]:
        ring = self.process.peek(self._rings, self._cqes_at + self._cq_entries * _CQE.size)
        (tail,) = struct.unpack_from("I", ring, self._cq_tail_at)
        slots = [index % self._cq_entries for index in range(self._cq_head, tail)]
        if slots:
            self._cq_head = tail
            self.process.poke(self._rings + self._cq_head_at, struct.pack("I", tail))
        return [Cqe(*_CQE.unpack_from(ring, self._cqes_at + slot * _CQE.size)) for slot in slots]

    def set_buffer(self, index: int, address: int, size: int, tag: int = 0) -> None:
        """Fill or empty a slot. A CQE with `tag` will tell when the kernel has let go of it."""
        if not self.has_buffers:
            self.has_buffers = True
            table = struct.pack("IIQQQ", _BUFFER_SLOTS, _SPARSE, 0, 0, 0)
            self.process.post("io_uring_register", self._fd, _REGISTER_BUFFERS2, table, len(table))
        vector, tags = iovecs([(address, size)]), struct.pack("Q", tag)
        update = Struct("IIPPII", index, 0, Pointer(vector), Pointer(tags), 1, 0)
        self.process.post("io_uring_register", self._fd, _BUFFERS_UPDATE, update, update.size)

    def unregister_buffers(self) -> BackgroundCall:
        """Before 6.13 this blocks for as long as a request refers to any of them."""
        self.has_buffers = False
        return self.process.start("io_uring_register", self._fd, _UNREGISTER_BUFFERS, None, 0)

    def close(self) -> None:
        self.process.call("close", self.unmap())

    def unmap(self) -> int:
        """Return the descriptor, which alone then keeps the ring."""
        for address, size in self._mappings:
            self.process.post("munmap", address, size)
        return self._fd

    def gone(self, seconds: float = 0) -> bool:
        """After `close`, wait up to `seconds` until the kernel has freed the ring."""
        if not self._lifeline.closed and self._lifeline.poll(select.POLLHUP, seconds):
            self._lifeline.close()
        return self._lifeline.closed

    def _map(self, size: int, flags: int, fd: int, offset: int) -> int:
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        address = self.process.call("mmap", None, size, protection, flags, fd, offset)
        self._mappings.append((address, size))
        return address
