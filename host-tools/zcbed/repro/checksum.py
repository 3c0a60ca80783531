"""Writes before and after a software checksum."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from zcbed.guest.arguments import Pointer, Struct
from zcbed.net.device import Device
from zcbed.net.topology import Protocol, Segments
from zcbed.repro.scenario import Case, Scenario
from zcbed.repro.take import Take
from zcbed.zerocopy.abi import MSG_ZEROCOPY, PLAIN
from zcbed.zerocopy.flow import Flow

_SIOCETHTOOL, _ETHTOOL_STXCSUM = 0x8946, 0x17


def checksum_is_valid(segment: Any) -> bool:
    """Judge a TCP or UDP layer of a scapy packet."""
    from scapy.layers.inet import in4_chksum
    from scapy.layers.inet6 import in6_chksum

    header = segment.underlayer
    total = in4_chksum if header.version == 4 else in6_chksum
    size = header.len - 4 * header.ihl if header.version == 4 else header.plen
    return bool(total(6 if segment.name == "TCP" else 17, header, bytes(segment)[:size]) == 0)


@contextlib.contextmanager
def _software_checksums(take: Take) -> Iterator[None]:
    _set_checksum_offload(take.path.device, False)
    take.note("offload", f"{take.path.device.name} computes checksums in software from now on")
    try:
        yield
    finally:
        _set_checksum_offload(take.path.device, True)


def _set_checksum_offload(device: Device, on: bool) -> None:
    """As `ethtool -K DEVICE tx`, without the time that a process takes."""
    setting = Pointer(Struct("II", _ETHTOOL_STXCSUM, on))
    with device.namespace.socket() as sock:
        sock.ioctl(_SIOCETHTOOL, Struct("16sP16x", device.name.encode(), setting))


def _write_around_checksum(
    take: Take, protocol: Protocol, flags: int, segments: Segments = "one", *, late: bool = False
) -> bool:
    """If `late`, the offload goes after send(), where UDP decides whether to share its pages."""
    flow = take.flow(protocol)
    if not late:
        take.keep(_software_checksums(take))
    with take.held(take.path.nic_device) as behind_checksum:
        with take.held():
            buffer = take.send(flow, flags, segments)
            take.write(buffer, "new")
            if late:
                take.keep(_software_checksums(take))
        take.await_packet(behind_checksum)
        take.write(buffer, "late")
    return _look_at_wire(take, flow, flags)


def _edit_after_checksum(take: Take) -> bool:
    """Shows that a wrong checksum would be seen, and that nothing on the way repairs it."""
    take.guest.require("NET_SCH_INGRESS", "NET_CLS_MATCHALL", "NET_ACT_PEDIT")
    flow, device = take.flow("udp"), f"dev {take.path.nic_device.name}"
    take.keep(_software_checksums(take))
    edit = "matchall action pedit munge offset 500 u32 set 0x3f3f3f3f"
    rules = [f"tc qdisc add {device} clsact", f"tc filter add {device} egress {edit}"]
    take.path.sender.configure(rules)
    take.note("tc pedit", "overwrites 4 bytes of each packet in front of the NIC")
    take.send(flow, PLAIN)
    bad = _look_at_wire(take, flow, PLAIN)
    take.path.sender.configure([f"tc qdisc delete {device} clsact"])
    return bad


def _look_at_wire(take: Take, flow: Flow, flags: int) -> bool:
    assert take.path.wire
    take.observe_payload("wire", flow.on_wire(), flow)
    valid = all(map(checksum_is_valid, take.path.wire.segments(flow.protocol, flow.port)))
    take.observe("checksum", "valid" if valid else "bad")
    if not valid:
        flow.socket.reset_on_close()  # The peer will never acknowledge it.
        flow.close()
        return True
    take.observe_payload("peer", flow.received(), flow)
    if flags:
        take.observe_ee_code(flow)
    return False


_tcp = partial(_write_around_checksum, protocol="tcp", flags=MSG_ZEROCOPY)
_udp = partial(_write_around_checksum, protocol="udp", flags=MSG_ZEROCOPY)

CHECKSUM = Scenario(
    "tocttou-checksum",
    "Whether a write around software checksumming gives a bad checksum",
    (
        Case("experiment", "TCP", _tcp),
        Case("experiment", "TCP, two segments", partial(_tcp, segments="many")),
        Case("experiment", "UDP", _udp),
        Case("experiment", "UDP, offload lost", partial(_udp, late=True)),
        Case("experiment", "UDP_SEGMENT, offload lost", partial(_udp, segments="many", late=True)),
        Case("control", "plain TCP", partial(_tcp, flags=PLAIN)),
        Case("positive control", "edited after the checksum", _edit_after_checksum),
    ),
    ("bridge",),
)
