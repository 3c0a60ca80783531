"""Who is who on every path. The addresses are from the ranges kept for documentation."""

import socket
from typing import NamedTuple

from zcbed.net.topology import Family

ADDRESS_FAMILIES: dict[Family, int] = {"ipv4": socket.AF_INET, "ipv6": socket.AF_INET6}


class Station(NamedTuple):
    mac: str
    ipv4: str
    ipv6: str

    def address(self, family: Family) -> str:
        return self.ipv4 if family == "ipv4" else self.ipv6


SENDER = Station("02:00:00:00:00:01", "192.0.2.1", "2001:db8::1")
PEER = Station("02:00:00:00:00:02", "192.0.2.2", "2001:db8::2")
SCRIPTED_PEER = Station("02:00:00:00:00:03", "192.0.2.3", "2001:db8::3")
"""Played by the host, on the wire."""
HASTY_PEER = Station("02:00:00:00:00:03", "192.0.2.4", "2001:db8::4")
"""The same, on a route whose retransmission timer is short."""
LOCALHOST = Station("00:00:00:00:00:00", "127.0.0.1", "::1")
