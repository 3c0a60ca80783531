"""The places that a frame can go to. Its destination address chooses one at the bridge."""

import zlib
from dataclasses import dataclass

SENDER_ADDRESSES = {4: "192.0.2.1", 6: "2001:db8::1"}
LOCAL_ADDRESSES = {4: "192.0.2.2", 6: "2001:db8::2"}
BEYOND = "192.0.2.3"
"""A neighbour on the wire, for what the kernel routes."""

LARGE_MTU = 4 << 20
TAP_MTU = 65521


@dataclass(frozen=True, repr=False)
class Route:
    name: str
    """Also the name of its bridge port, if it has one."""
    setup: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    port: bool = True
    intact_on_wire: bool = False
    """Whether each frame comes out on the wire once, with nothing changed."""
    counted: bool = False
    """Whether it ends in a dummy device, whose counters have to show each frame."""

    @property
    def mac(self) -> bytes:
        return b"\x02\x00" + zlib.crc32(self.name.encode()).to_bytes(4, "big")

    def __repr__(self) -> str:
        return self.name


def _dummy(name: str) -> str:
    return f"ip link add {name} mtu {LARGE_MTU} type dummy"


def _vlan(name: str, number: int, *without: str, intact: bool = True) -> Route:
    """A device above the wire, so that a hold comes after the work that it leaves to software."""
    setup = [f"ip link add {name} link wire type vlan id {number}"]
    if without:
        setup.append(f"ethtool -K {name} " + " ".join(f"{offload} off" for offload in without))
    return Route(name, tuple(setup), ("VLAN_8021Q",), intact_on_wire=intact)


def _veth(name: str, *more: str) -> tuple[str, ...]:
    pair = f"ip link add {name} mtu {TAP_MTU} type veth peer name {name}-peer mtu {TAP_MTU}"
    return pair, f"ip link set {name}-peer arp off up", *more


def _to_wire(device: str, hook: str, action: str) -> tuple[str, ...]:
    return (
        f"tc qdisc add dev {device} clsact",
        f"tc filter add dev {device} {hook} matchall action mirred egress {action} dev wire",
    )


def redirect_to_wire(device: str) -> tuple[str, ...]:
    return _to_wire(device, "ingress", "redirect")


MIRRED = ("NET_SCH_INGRESS", "NET_CLS_MATCHALL", "NET_ACT_MIRRED")

WIRE = Route("wire", intact_on_wire=True)
"""A tap that the test reads. It copies a frame after its qdisc, which vhost counts as an error."""
SINK = Route("sink", (_dummy("sink"),), counted=True)
"""Frees a frame uncopied, as a NIC does."""
SECOND_SINK = Route("second-sink", (_dummy("second-sink"),), counted=True)
LOCAL = Route("local", port=False)
"""The host's own stack."""
NOWHERE = Route("nowhere", port=False)
"""For a backend that is not on the bridge, or a device that a test gives this address."""

FLOOD = Route(
    "flood",
    (_dummy("flooded"), "ip link set flooded master bridge0 up"),
    port=False,
    intact_on_wire=True,
)
"""An address that the bridge does not know, so that the wire and one more port get the frame."""
MIRROR = Route(
    "mirror",
    (_dummy("mirror"), *_to_wire("mirror", "egress", "mirror")),
    MIRRED,
    intact_on_wire=True,
)
VETH = Route(
    "veth", _veth("veth", *redirect_to_wire("veth-peer")), ("VETH", *MIRRED), intact_on_wire=True
)
CONTAINER = Route(
    "inner",
    _veth("inner", f"ip link set inner-peer address {Route('inner').mac.hex(':')}"),
    ("VETH",),
)
"""The host's own stack, behind a device at which frames can be held."""
VLAN = _vlan("vlan", 1)
VXLAN = Route(
    "vxlan",
    (f"ip link add vxlan type vxlan id 1 remote {BEYOND} dstport 4789 noudpcsum nolearning",),
    ("VXLAN",),
)
NO_SG = _vlan("no-sg", 2, "sg")
NO_CHECKSUM = _vlan("no-checksum", 3, "tx", intact=False)
NO_TSO = _vlan("no-tso", 4, "tso", intact=False)
SWITCH = Route(
    "switch",
    (f"ip link set switch mtu {TAP_MTU}",),
    intact_on_wire=True,
)
"""The own port of `Network.switch`."""
BEHIND_SWITCH = Route(
    "switched", ("ip link add switched link wire up type vlan id 5",), ("VLAN_8021Q",), port=False
)
QUEUE = Route(
    "queued",
    (
        *_vlan("queued", 6).setup,
        "nft 'table bridge queued { chain out { type filter hook postrouting priority 0; "
        "oifname queued queue; }; }'",
    ),
    ("VLAN_8021Q", "NF_TABLES", "NF_TABLES_BRIDGE", "NFT_QUEUE"),
    intact_on_wire=True,
)
"""The bridge gives these frames to netfilter's queue 0."""
