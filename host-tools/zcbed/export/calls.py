"""Any system call as a C statement. The other translators cover what takes many calls."""

import errno
import functools
import mmap
import os
import struct
from collections.abc import Callable
from typing import Any

from zcbed.export import literals, structures
from zcbed.export.literals import flags, named
from zcbed.export.script import Check, Claim
from zcbed.export.structures import SCRATCH_SIZE, Shape, value
from zcbed.export.tape import TAPE, leave_out, name_of, quietly, translates
from zcbed.export.values import Number, Outcome, flag
from zcbed.guest import process as processes
from zcbed.guest.arguments import Out, Struct
from zcbed.guest.process import BackgroundCall, Call, GuestError, Process, errno_name
from zcbed.guest.syscalls import NATIVE_CALLS
from zcbed.zerocopy import memory as memories
from zcbed.zerocopy.memory import Buffer, Memory

_MAP_FIXED = 0x10
_KINDS: dict[str, Callable[[Any], str]] = {
    "fd": TAPE.fd,
    "address": structures.address,
    "size": lambda size: literals.number(int(size)),
    "family": functools.partial(named, names=literals.FAMILIES),
    "type": lambda kind: named(kind & ~os.O_CLOEXEC, literals.SOCKET_TYPES),
    "protocol": functools.partial(named, names=literals.PROTOCOLS),
    "message": functools.partial(flags, names=literals.MESSAGE_FLAGS),
    "open": lambda how: flags(how & ~os.O_CLOEXEC, literals.OPEN_FLAGS),
    "access": functools.partial(flags, names=literals.PROTECTIONS),
    "mapping": functools.partial(flags, names=literals.MAP_FLAGS),
    "advice": functools.partial(named, names=literals.ADVICE),
    "how": functools.partial(named, names=literals.SHUTDOWNS),
    "level": functools.partial(named, names=literals.LEVELS),
    "request": functools.partial(named, names=literals.IOCTLS),
    "room": lambda size: f"&(socklen_t){{ {size.fields[0]} }}" if size else "NULL",
    "any": value,
}
_SIGNATURES = {
    "socket": "family type protocol",
    "bind": "fd address length",
    "connect": "fd address length",
    "listen": "fd size",
    "accept": "fd any room",
    "shutdown": "fd how",
    "getsockname": "fd any room",
    "setsockopt": "fd level option any size",
    "getsockopt": "fd level option any room",
    "send": "fd any size message",
    "sendto": "fd any size message address length",
    "sendmsg": "fd any message",
    "sendmmsg": "fd any size message",
    "recv": "fd any size message",
    "recvmsg": "fd any message",
    "read": "fd any size",
    "write": "fd any size",
    "pwrite": "fd any size size",
    "close": "fd",
    "ioctl": "fd request any",
    "fcntl": "fd size size",
    "open": "any open",
    "eventfd": "size size",
    "eventfd_write": "fd size",
    "pipe": "any",
    "memfd_create": "any size",
    "ftruncate": "fd size",
    "splice": "fd any fd any size size",
    "vmsplice": "fd any size size",
    "sendfile": "fd fd any size",
    "mmap": "any size access mapping fd size",
    "munmap": "any size",
    "mprotect": "any size access",
    "madvise": "any size advice",
    "io_uring_register": "fd register any size",
}
_OPENERS = ("socket", "accept", "open", "eventfd", "memfd_create")
_READS = ("recv", "read", "recvmsg")
_WITHOUT_EFFECT = ("nothing", "getuid", "faccessat2", "sched_yield", "ppoll", "pread64", "fill")
_DEVICE_NODES = ("/dev/vhost-net", "/dev/net/tun", "/dev/null", "/dev/zero")
_REGISTRATIONS = {1: "UNREGISTER_BUFFERS", 15: "REGISTER_BUFFERS2", 16: "REGISTER_BUFFERS_UPDATE"}
_VRING_FILE = Shape("struct vhost_vring_file", "Ii", "index fd:fd")
_SHAPES = {
    "SO_LINGER": Shape("struct linger", "ii", "l_onoff l_linger"),
    "SO_SNDTIMEO": Shape("struct timeval", "qq", "tv_sec tv_usec"),
    "SO_RCVTIMEO": Shape("struct timeval", "qq", "tv_sec tv_usec"),
    "SO_VM_SOCKETS_CONNECT_TIMEOUT": Shape("struct timeval", "qq", "tv_sec tv_usec"),
    "TCP_REPAIR_WINDOW": Shape(
        "struct tcp_repair_window", "5I", "snd_wl1 snd_wnd max_window rcv_wnd rcv_wup"
    ),
    "VHOST_NET_SET_BACKEND": _VRING_FILE,
    "VHOST_SET_VRING_KICK": _VRING_FILE,
    "IORING_REGISTER_BUFFERS2": Shape("struct io_uring_rsrc_register", "IIQQQ", "nr flags _ _ _"),
    "IORING_REGISTER_BUFFERS_UPDATE": Shape(
        "struct io_uring_rsrc_update2", "IIPPII", "offset _ data:address tags:address nr _"
    ),
}


def _simplified(name: str, *given: Any) -> tuple[str, tuple[Any, ...]]:
    """The call that a person would write."""
    match name, given:
        case "sendmsg", (fd, Struct(fields=(to, size, parts, 1, _, 0, _)), how) if size >= 0:
            base, length = parts.target.fields
            return _simplified("sendto", fd, base.target, length, how, to.target, size)
        case "sendto", (*first, None, 0):
            return "send", tuple(first)
        case "recvmsg", (fd, Struct(fields=(0, 0, parts, 1, *_)), how):
            return _simplified("recvfrom", fd, parts.target.fields[0].target, None, how)
        case (("recvfrom" | "read"), (fd, Out(size=size) as out, _, *rest)):
            return "recv" if rest else "read", (fd, out, min(size, SCRATCH_SIZE), *rest[:1])
        case "write", (fd, bytes(count), 8) if TAPE.fd(fd).startswith("@event"):
            return "eventfd_write", (fd, struct.unpack("Q", count)[0])
        case "openat", (_, path, how, _):
            return "open", (path, how)
        case "mmap", (start, size, access, how, *rest) if not TAPE.pointer(start or 0):
            return name, (None, size, access, how & ~_MAP_FIXED, *rest)
    lengths = {"accept4": 3, "eventfd2": 2, "pipe2": 1, "pwrite64": 4}
    if name == "eventfd2":
        given = 0, 0
    return (name.rstrip("246"), given[: lengths[name]]) if name in lengths else (name, given)


def _words(name: str, given: tuple[Any, ...]) -> list[str]:
    words: list[str] = []
    for at, (kind, each) in enumerate(zip(_SIGNATURES[name].split(), given, strict=False)):
        shape = _SHAPES.get(words[-1]) if words else None
        if shape and shape.fits(each):
            words.append(shape.literal(each))
        elif kind == "any" and isinstance(each, bytes) and len(each) in (4, 8) and at > 1:
            words.append(value(Struct("i" if len(each) == 4 else "q", _signed(each))))
        elif kind == "length":
            words.append(structures.size_of(given[at - 1], each))
        elif kind == "option":
            words.append(structures.option_name(given[at - 1], each))
        elif kind == "register":
            words.append(f"IORING_{_REGISTRATIONS[each]}" if each in _REGISTRATIONS else str(each))
        else:
            words.append(_KINDS[kind](each))
    return words


def _signed(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _expression(name: str, given: tuple[Any, ...]) -> str:
    words = _words(name, given)
    if name == "setsockopt" and isinstance(given[3], bytes) and len(given[3]) == given[4] == 4:
        name, words = "set_option", [*words[:3], literals.number(_signed(given[3]))]
    elif name == "io_uring_register":
        name, words = "syscall", [f"SYS_{name}", *words]
    return f"{name}({', '.join(words)})"


def _obstacle_in(process: Process, name: str, given: tuple[Any, ...]) -> str | None:
    if isinstance(process, processes.Worker) or name == "fork_worker":
        return "needs a second process"
    if name in NATIVE_CALLS:
        return f"needs the agent's own loop `{name}`"
    if name == "open" and given[0] not in _DEVICE_NODES:
        return f"uses {given[0]}, which is outside its namespaces"
    return None if name in _SIGNATURES else f"calls {name}(), which export cannot write"


@translates(Process, "submit")
def _submit(make: Callable[[], Call], process: Process, system_name: str, *arguments: Any) -> Call:
    call = make()
    if system_name in _WITHOUT_EFFECT:
        return call
    name, given = _simplified(system_name, *arguments)
    if obstacle := _obstacle_in(process, name, given):
        TAPE.obstacle(obstacle)
        return call
    if name == "pipe":
        return _pipe(call, given[0])
    code, namespace = _expression(name, given), name_of(process.namespace)
    where = namespace if name == "socket" or "if_nametoindex" in code else None
    try:
        status = call.status()
    except BaseException:
        TAPE.add(f"must({code})", namespace=where)
        raise
    if status >= 0 and name == "mmap":
        mapping = TAPE.define("area", f"(char *)must({code})", type="char *", otherwise=code)
        TAPE.mappings[range(status, status + given[1])] = mapping
    elif status >= 0 and name in _OPENERS:
        stem = {
            "socket": namespace if namespace in ("sender", "peer") else "sock",
            "accept": "accepted",
        }
        stem |= {
            "open": "vhost" if given[0] == "/dev/vhost-net" else "file",
            "memfd_create": "file",
        }
        stem |= {"eventfd": "event"}
        effect = None if name == "eventfd" else f"must({code})"
        TAPE.descriptors[status] = TAPE.define(
            stem.get(name, name), f"must({code})", namespace=where, otherwise=effect
        )
    elif status >= 0 and name in _READS:
        TAPE.add(f"await({code} >= 0)")
    elif status == -errno.EAGAIN and name in _READS:
        call.returned = TAPE.look("ret", f"or_errno({code})", status)
    else:
        error = errno_name(-status) if -status in errno.errorcode else -status
        effect = f"must({code})" if status >= 0 else f"must_fail({code}, {error})"
        variable = TAPE.define("ret", f"or_errno({code})", namespace=where, otherwise=effect)
        call.returned = Number(status, variable)
        TAPE.last_result = variable
    if name == "close":
        TAPE.descriptors.pop(int(given[0]), None)
    return call


def _pipe(call: Call, ends: Struct) -> Call:
    call.result()
    pair = TAPE.define("ends", "(int[2]){}", type="int *")
    TAPE.add(f"must(pipe({pair}))")
    TAPE.descriptors |= {fd: f"{pair}[{index}]" for index, fd in enumerate(ends.values)}
    return call


@translates(Call, "result")
def _result(result: Callable[[], int], call: Call, *_: object) -> int:
    try:
        return result()
    except GuestError as error:
        if isinstance(call.returned, Number) and error.filename == call.name:
            vars(error)["check"] = Check((Claim(call.returned.expression, ">=", "0"),))
        raise


@translates(Call, "__index__", always=True)
def _as_argument(index: Callable[[], int], _: Call) -> int:
    return int(index())


@translates(processes, "outcome_of")
def _outcome(outcome: Callable[[], str], status: int) -> str:
    word = quietly(outcome)
    return Outcome(word, status.expression) if isinstance(status, Number) else word


@translates(Process, "start")
def _start(start: Callable[[], Call], process: Process, system_name: str, *given: Any) -> Call:
    name = "recv" if system_name == "recvfrom" else system_name
    if obstacle := _obstacle_in(process, name, given):
        TAPE.obstacle(obstacle)
        return quietly(start)
    words = [f"SYS_{system_name}", *map(_as_long, _words(name, given))]
    code = f"start(&(struct call){{ .words = {{ {', '.join(words)} }} }})"
    call = quietly(start)
    TAPE.names[call] = TAPE.define("call", code, type="struct call *", otherwise=code)
    TAPE.settle()
    return call


def _as_long(word: str) -> str:
    pointer = word.startswith(("@buf", "@area", "@out", "&", '"', "(", "inet", "scratch", "NULL"))
    return f"(long)({word})" if pointer else word


def returned(call: Call) -> Claim:
    return TAPE.claim(f"{TAPE.names.get(call)}->done", "==", 1)


@translates(BackgroundCall, "done", "blocks")
def _done(look: "functools.partial[bool]", call: BackgroundCall) -> bool:
    answer = quietly(look)
    TAPE.settle()
    return flag(answer, ~returned(call) if look.func.__name__ == "blocks" else returned(call))


@translates(BackgroundCall, "finish")
def _finish(finish: Callable[[], int], call: BackgroundCall) -> int:
    try:
        TAPE.waiting(finish, returned(call))
    except GuestError:
        TAPE.wait(returned(call))
    call.returned = TAPE.look("ret", f"{TAPE.names.get(call)}->result", call.status())
    return call.result()


@translates(Process, "poke")
def _poke(poke: Callable[[], None], _: Process, address: int, data: bytes) -> None:
    poke()
    structures.write(address, data)


@translates(Memory, "map", always=True)
def _map(make: Callable[[], Buffer], _: Memory, size: int, **options: Any) -> Buffer:
    ordinary = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    if options.get("flags", ordinary) != ordinary or options.get("alignment"):
        return make()
    buffer = quietly(make)
    variable = TAPE.define("buf", f"map({literals.number(len(buffer))})", type="char *")
    # The hole behind it is there to be pointed at.
    TAPE.mappings[range(buffer.address, buffer.address + len(buffer) + mmap.PAGESIZE)] = variable
    return buffer


@translates(memories, "pattern", always=True)
def _pattern(_: object, size: int, seed: int) -> bytes:
    """Data that a line of C can write."""
    return structures.ramp(size, 50 * seed)


leave_out(Process, "read_bytes", "sync")
leave_out(Buffer, "check_untouched")
leave_out(Memory, "release")
