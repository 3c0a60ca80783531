"""Find a function in the BTF of a running kernel."""

import struct

from zcbed.guest.arguments import Out
from zcbed.guest.guest import Guest

_FILE = "/sys/kernel/btf/vmlinux"
_HEADER, _TYPE = struct.Struct("4x5I"), struct.Struct("IHxBI")
_FUNCTION = 12
_TRAILER = {1: 4, 3: 12, 14: 4, 17: 4}
"""By kind, the bytes after a btf_type: INT, ARRAY, VAR and DECL_TAG."""
_MEMBER = {4: 12, 5: 12, 6: 8, 13: 8, 15: 12, 19: 12}
"""By kind, the bytes for each member: STRUCT, UNION, ENUM, FUNC_PROTO, DATASEC and ENUM64."""


def function_id(guest: Guest, name: str) -> int | None:
    if not guest.exists(_FILE):
        return None
    header, types_at, types_size, names_at, names_size = _HEADER.unpack(_read(guest, 0, 24))
    names = _read(guest, header + names_at, names_size)
    if not (wanted := names.find(f"\0{name}\0".encode()) + 1):
        return None
    types, offset, number = _read(guest, header + types_at, types_size), 0, 1
    while offset < len(types):
        name_at, members, kind, _ = _TYPE.unpack_from(types, offset)
        kind &= 0x1F
        if (name_at, kind) == (wanted, _FUNCTION):
            return number
        offset += _TYPE.size + _TRAILER.get(kind, 0) + members * _MEMBER.get(kind, 0)
        number += 1
    return None


def _read(guest: Guest, start: int, size: int) -> bytes:
    """sysfs gives a page at a time, so all reads go in one batch."""
    agent, page = guest.agent, guest.page_size
    file = agent.open(_FILE).result()
    parts = {offset: Out(page, counted=True) for offset in range(start, start + size, page)}
    for offset, part in parts.items():
        agent.post("pread64", file, part, page, offset)
    agent.call("close", file)
    return b"".join(part.data for part in parts.values())[:size]
