"""BTF: the functions of a running kernel, and the maps of a compiled program."""

import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

from zcbed.guest.arguments import Out
from zcbed.guest.guest import Guest

_FILE = "/sys/kernel/btf/vmlinux"
_HEADER, _TYPE = struct.Struct("<4x5I"), struct.Struct("<IHxBI")
_STRUCT, _FUNCTION, _VARIABLE = 4, 12, 14
_TRAILER = {1: 4, 3: 12, 14: 4, 17: 4}
"""By kind, the bytes after a btf_type: INT, ARRAY, VAR and DECL_TAG."""
_MEMBER = {4: 12, 5: 12, 6: 8, 13: 8, 15: 12, 19: 12}
"""By kind, the bytes for each member: STRUCT, UNION, ENUM, FUNC_PROTO, DATASEC and ENUM64."""


class _Type(NamedTuple):
    name_at: int
    kind: int
    target: int
    rest: bytes


def string_at(table: bytes, offset: int) -> str:
    return table[offset : table.index(0, offset)].decode()


def function_ids(guest: Guest, wanted: Collection[str]) -> dict[str, int]:
    """Of those that the kernel has."""
    if not guest.exists(_FILE):
        return {}
    header, types_at, types_size, names_at, names_size = _HEADER.unpack(_read(guest, 0, 24))
    names = _read(guest, header + names_at, names_size)
    places = {at: name for name in wanted if (at := names.find(f"\0{name}\0".encode()) + 1)}
    types = _types(_read(guest, header + types_at, types_size) if places else b"")
    return {
        places[each.name_at]: number
        for number, each in enumerate(types, 1)
        if each.kind == _FUNCTION and each.name_at in places
    }


def map_definitions(section: bytes) -> dict[str, dict[str, int]]:
    """Each map's attributes. `__uint(name, N)` declares a pointer to an array of N elements."""
    header, types_at, types_size, names_at, _ = _HEADER.unpack_from(section)
    names = section[header + names_at :]
    types = dict(enumerate(_types(section[header + types_at :][:types_size]), 1))
    return {
        string_at(names, variable.name_at): {
            string_at(names, name_at): struct.unpack("<8xI", types[types[pointer].target].rest)[0]
            for name_at, pointer in struct.iter_unpack("<II4x", types[variable.target].rest)
        }
        for variable in types.values()
        if variable.kind == _VARIABLE and types[variable.target].kind == _STRUCT
    }


def _types(data: bytes) -> Iterator[_Type]:
    end = 0
    while end < len(data):
        name_at, members, kind, target = _TYPE.unpack_from(data, end)
        kind, start = kind & 0x1F, end + _TYPE.size
        end = start + _TRAILER.get(kind, 0) + members * _MEMBER.get(kind, 0)
        yield _Type(name_at, kind, target, data[start:end])


def _read(guest: Guest, start: int, size: int) -> bytes:
    """sysfs gives a page at a time, so all reads go in one batch."""
    agent, page = guest.agent, guest.page_size
    file = agent.open(_FILE).result()
    parts = {offset: Out(page, counted=True) for offset in range(start, start + size, page)}
    for offset, part in parts.items():
        agent.post("pread64", file, part, page, offset)
    agent.call("close", file)
    return b"".join(part.data for part in parts.values())[:size]
