"""What a call's arguments point to, as C writes it."""

import re
import socket
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from zcbed.export import literals
from zcbed.export.literals import number, string
from zcbed.export.tape import TAPE
from zcbed.guest.arguments import Out, Pointer, Struct
from zcbed.guest.process import Call
from zcbed.guest.sockets import MMSGHDR, parse_control

RAMP_PERIOD = 211
"""Of fill() in helpers.c. It is prime, and keeps below the poison."""
SCRATCH_SIZE = 1 << 20
_RUN = 8
_TYPES = {"b": "char", "h": "short", "i": "int", "q": "long"}
_TYPES |= {code.upper(): f"unsigned {name}" for code, name in _TYPES.items()}
_TYPES |= {"N": "size_t", "P": "const void *"}
_ADDRESS_TYPES: dict[tuple[int, int], str] = {
    (socket.AF_UNSPEC, 16): "sockaddr",
    (socket.AF_INET, 16): "sockaddr_in",
    (socket.AF_INET6, 28): "sockaddr_in6",
    (socket.AF_PACKET, 20): "sockaddr_ll",
    (socket.AF_VSOCK, 16): "sockaddr_vm",
}


class Shape(NamedTuple):
    """A field's name may end in :fd or :address, and is _ for one that stays 0."""

    type: str
    layout: str
    fields: str

    def literal(self, given: bytes | Struct) -> str:
        values = given.fields if isinstance(given, Struct) else struct.unpack(self.layout, given)
        pairs = (name.partition(":")[::2] for name in self.fields.split())
        return f"&({self.type}){initializer(dict(zip(pairs, values, strict=True)))}"

    def fits(self, given: object) -> bool:
        size = given.size if isinstance(given, Struct) else isinstance(given, bytes) and len(given)
        return size == struct.calcsize(self.layout)


def initializer(fields: dict[tuple[str, str], Any]) -> str:
    """By name and kind. Those that are 0 are left out."""
    texts = {name: _field(kind, value) for (name, kind), value in fields.items() if name != "_"}
    words = [f".{name} = {text}" for name, text in texts.items() if text not in ("0", "NULL")]
    return f"{{ {', '.join(words)} }}" if words else "{}"


def _field(kind: str, given: Any) -> str:
    if kind == "fd":
        return TAPE.fd(given)
    text = given if kind == "text" else value(given.target if isinstance(given, Pointer) else given)
    if kind == "address" and not re.fullmatch(r"NULL|[\dx]+", text):
        return f"(long)({text})" if " + " in text and text[0] == "@" else f"(long){text}"
    return str(text)


def value(argument: Any) -> str:
    if argument is None:
        return "NULL"
    if isinstance(argument, Call):
        return TAPE.fd(argument)
    if isinstance(argument, str | bytes):
        return string(argument)
    if isinstance(argument, Out):
        if argument.counted:
            return "scratch"
        TAPE.names[argument] = TAPE.define("out", f"calloc(1, {argument.size})", type="void *")
        return TAPE.names[argument]
    if isinstance(argument, Struct):
        return _structure(argument)
    plain = int(argument)
    return (plain > 0 and TAPE.pointer(plain)) or number(plain)


def _structure(given: Struct) -> str:
    if re.fullmatch("(PN)+", given.layout):
        return vector(list(zip(given.fields[::2], given.fields[1::2], strict=True)))
    if re.fullmatch(f"({MMSGHDR})+", given.layout):
        headers = (message(given.fields[at : at + 7]) for at in range(0, len(given.fields), 8))
        return f"(struct mmsghdr[]){{ {', '.join(f'{{ .msg_hdr = {h} }}' for h in headers)} }}"
    if given.layout == MMSGHDR.removesuffix("I0P"):
        return f"&(struct msghdr){message(given.fields)}"
    values = [_field("", field) for field in given.fields]
    members: list[str] = []
    for count, code in re.findall(r"(\d*)(\D)", given.layout):
        if code in "sx":
            values[len(members) : len(members)] = ['""'] if code == "x" else []
            members.append(f"char f{len(members)}[{count or 1}];")
        elif code in _TYPES:
            members += [f"{_TYPES[code]} f{len(members) + n};" for n in range(int(count or 1))]
    if given.layout in _TYPES:
        return f"&({_TYPES[given.layout]}){{ {values[0]} }}"
    return f"&(struct {{ {' '.join(members)} }}){{ {', '.join(values)} }}"


def vector(parts: list[tuple[Any, int]]) -> str:
    pieces = (f"{{ {_field('', base)}, {size} }}" for base, size in parts)
    return f"(struct iovec[]){{ {', '.join(pieces)} }}"


def message(fields: tuple[Any, ...]) -> str:
    targets: list[Any] = [each.target if isinstance(each, Pointer) else each for each in fields]
    name, name_size, parts, count, control, control_size, _ = targets
    words = [f".msg_name = {address(name)}", f".msg_namelen = {size_of(name, name_size)}"]
    words = [*(words if name else []), f".msg_iov = {value(parts)}", f".msg_iovlen = {count}"]
    if control:
        raw = f".msg_control = {value(control)}, .msg_controllen = {control_size}"
        words.append((isinstance(control, bytes) and _control(control)) or raw)
    return f"{{ {', '.join(words)} }}"


def _control(packed: bytes) -> str | None:
    messages = parse_control(packed)
    code = {2: "H", 4: "I", 8: "Q"}.get(len(messages[0].data)) if len(messages) == 1 else None
    if not code or len(packed) != socket.CMSG_SPACE(len(messages[0].data)):
        return None
    level, kind, data = messages[0]
    names = literals.named(level, literals.LEVELS), option_name(level, kind)
    return f"CONTROL({', '.join(names)}, {_TYPES[code]}, {struct.unpack(code, data)[0]})"


def option_name(level: int, name: int) -> str:
    return literals.named(name, literals.OPTIONS.get(level, {}))


def _family(packed: object) -> tuple[int, int] | None:
    return (
        (int.from_bytes(packed[:2], "little"), len(packed)) if isinstance(packed, bytes) else None
    )


def address(packed: Any) -> str:
    for out, variable in TAPE.names.items():
        if isinstance(out, Out) and out.data is packed:
            return variable
    match _family(packed):
        case socket.AF_INET, 16:
            return f'inet4("{socket.inet_ntoa(packed[4:8])}", {int.from_bytes(packed[2:4])})'
        case socket.AF_INET6, 28:
            host = socket.inet_ntop(socket.AF_INET6, packed[8:24])
            return f'inet6("{host}", {int.from_bytes(packed[2:4])})'
        case socket.AF_UNSPEC, 16:
            return "&(struct sockaddr){ .sa_family = AF_UNSPEC }"
        case socket.AF_PACKET, 20:
            protocol, index = struct.unpack_from("2xHi", packed)
            device = f"if_nametoindex({string(TAPE.devices[index])})" if index else "0"
            fields = f".sll_protocol = htons({socket.ntohs(protocol):#x}), .sll_ifindex = {device}"
            return f"(void *)&(struct sockaddr_ll){{ .sll_family = AF_PACKET, {fields} }}"
        case socket.AF_VSOCK, 16:
            port, cid = struct.unpack_from("4xii", packed)
            fields = f".svm_port = {'VMADDR_PORT_ANY' if port == -1 else port}, .svm_cid = {cid}"
            return f"(void *)&(struct sockaddr_vm){{ .svm_family = AF_VSOCK, {fields} }}"
    return f"(void *){value(packed)}" if packed else "NULL"


def size_of(packed: object, size: int) -> str:
    family = _family(packed)
    name = _ADDRESS_TYPES.get(family) if family and family[1] == size else None
    return f"sizeof(struct {name})" if name else str(size)


def ramp(size: int, first: int) -> bytes:
    first %= RAMP_PERIOD
    return (bytes(range(RAMP_PERIOD)) * (size // RAMP_PERIOD + 2))[first : first + size]


def runs(data: bytes) -> Iterator[tuple[int, str, bytes]]:
    """Cut data into what `memset`, `fill` and `memcpy` can write, each with its offset."""
    start = at = 0
    while at < len(data):
        ahead = data[at : at + _RUN]
        whole = len(ahead) == min(_RUN, len(data))
        if whole and ahead == ahead[:1] * len(ahead):
            function, expected = "memset", ahead[:1] * (len(data) - at)
        elif whole and ahead == ramp(len(ahead), ahead[0]):
            function, expected = "fill", ramp(len(data) - at, ahead[0])
        else:
            at += 1
            continue
        if start < at:
            yield start, "memcpy", data[start:at]
        differing = int.from_bytes(data[at:]) ^ int.from_bytes(expected)
        start = len(data) - (differing.bit_length() + 7) // 8
        yield at, function, data[at:start]
        at = start
    if start < len(data):
        yield start, "memcpy", data[start:]


def write(start: int, data: bytes) -> None:
    """Record a write to the test's own memory."""
    for offset, function, part in runs(data):
        if (target := TAPE.pointer(start + offset)) is None:
            TAPE.obstacle("writes to memory that zcbed itself had mapped")
        elif function == "fill":
            TAPE.add(f"fill({target}, {len(part)}, {part[0]})", role="payload")
        elif function == "memset":
            byte = f"'{part[:1].decode()}'" if part[:1].isalnum() else str(part[0])
            TAPE.add(f"memset({target}, {byte}, {len(part)})", role="payload")
        else:
            TAPE.add(f"memcpy({target}, {string(part)}, {len(part)})")
