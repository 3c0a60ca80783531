"""A topology file: a network path, and what zerocopy must do on it. See docs/topologies.md."""

import itertools
import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from zcbed.errors import ZcbedError, unknown_name
from zcbed.kernel.model import Kernel
from zcbed.machine.chips import CHIPS, VIRTIO_NET
from zcbed.machine.fabric import NicModel
from zcbed.resources import data_path
from zcbed.schema import (
    AnyCase,
    FirstVersion,
    KconfigOption,
    KernelRange,
    OneOrMany,
    Table,
    Text,
    in_range,
    load_toml,
)

Protocol = Literal["tcp", "udp"]
Family = Literal["ipv4", "ipv6"]
Segments = Literal["one", "many"]
PROTOCOLS: tuple[Protocol, ...] = get_args(Protocol)
FAMILIES: tuple[Family, ...] = get_args(Family)
SEGMENTS: tuple[Segments, ...] = get_args(Segments)
CORE_TOPOLOGIES = (
    *("virtio", "virtio-no-sg", "virtio-no-csum", "virtio-no-offload"),
    *("ipsec-transport", "ipsec-tunnel", "veth", "loopback"),
)


def _command_line(line: str) -> str:
    shlex.split(line)
    if len(line.split()) < 2:
        raise ValueError(f"'{line}' is not a command with arguments")
    return " ".join(line.split())


def _chip_name(typed: str) -> str:
    for chip in CHIPS.values():
        if typed.replace("_", "-") in (chip.name, chip.qemu_device):
            return chip.name
    raise ValueError(f"unknown NIC model {typed!r}; choose from {', '.join(CHIPS)}")


_Word = Annotated[str, StringConstraints(pattern=r"^[\w.-]+$")]
_Lines = Annotated[tuple[Annotated[str, AfterValidator(_command_line)], ...], OneOrMany]
_Options = Annotated[tuple[KconfigOption, ...], OneOrMany]


class Expectation(Table):
    protocol: Annotated[Protocol | None, AnyCase] = None
    family: Annotated[Family | None, AnyCase] = None
    segments: Annotated[Segments | None, AnyCase] = None
    kernels: Annotated[tuple[KernelRange, ...], OneOrMany] = ()
    built_in: KconfigOption | None = None
    result: Annotated[Literal["zerocopy", "copied", "refused"], AnyCase]
    rewrite: Annotated[Literal["visible", "frozen"] | None, AnyCase] = None
    completes: Annotated[Literal["on-release", "early"], AnyCase] = "on-release"
    reason: Text

    @property
    def completes_early(self) -> bool:
        """Whether the id is reported while the packet is still held."""
        return self.completes == "early"

    @property
    def copied(self) -> bool:
        return self.result == "copied"

    @property
    def shares_pages(self) -> bool:
        """Whether a write during a hold reaches the peer."""
        return self.rewrite == "visible" if self.rewrite else self.result == "zerocopy"

    def covers(self, protocol: Protocol, family: Family, segments: Segments) -> bool:
        return (
            self.protocol in (None, protocol)
            and self.family in (None, family)
            and self.segments in (None, segments)
        )

    def holds_for(self, kernel: Kernel | None) -> bool:
        if kernel is None:
            return not self.kernels and not self.built_in
        return (not self.kernels or in_range(kernel.version, *self.kernels)) and (
            not self.built_in or (kernel.config or {}).get(self.built_in) == "y"
        )


class Offloads(Table):
    sg: bool | None = None
    tx: bool | None = None
    tso: bool | None = None
    gso: bool | None = None
    gro: bool | None = None


class NicSettings(Table):
    model: Annotated[str, AnyCase, AfterValidator(_chip_name)] = VIRTIO_NET.name
    namespace: Annotated[Literal["sender", "router"], AnyCase] = "sender"
    options: dict[_Word, bool | int | _Word] = Field(default_factory=dict)
    queues: int = Field(default=1, ge=1, le=8)
    tx_ring: int | None = Field(default=None, ge=32, le=4096)
    napi_tx: bool | None = None
    offloads: Offloads = Offloads()

    @model_validator(mode="after")
    def _check_model_has_it(self) -> Self:
        if self.napi_tx is not None and self.model != VIRTIO_NET.name:
            raise ValueError(f"`napi_tx` is a parameter of virtio-net, not of {self.model}")
        if self.queues > 1 and not CHIPS[self.model].multiqueue:
            raise ValueError(f"{self.model} has only one queue")
        return self

    @property
    def hardware(self) -> NicModel:
        options = (
            (name.lower(), ("off", "on")[value] if isinstance(value, bool) else str(value).lower())
            for name, value in self.options.items()
        )
        return NicModel(tuple(sorted(options)), self.queues, CHIPS[self.model])


class Host(Table):
    device: _Word = "eth0"
    path_mtu: int | None = Field(default=None, ge=1280, le=65535)
    setup: _Lines = ()


class Router(Table):
    setup: _Lines = ()


class TopologyFile(Table):
    version: FirstVersion = 1
    description: Text
    needs: _Options = ()
    loads: _Options = ()
    encrypted: bool = False
    relay: Annotated[Literal["tun", "nfqueue", "openvswitch"] | None, AnyCase] = None
    nic: NicSettings | None = None
    sender: Host = Host()
    router: Router | None = None
    peer: Host = Host()
    expect: tuple[Expectation, ...]

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        for case in itertools.product(PROTOCOLS, FAMILIES, SEGMENTS):
            if not any(rule.covers(*case) and rule.holds_for(None) for rule in self.expect):
                protocol, family, segments = case
                raise ValueError(
                    f"no [[expect]] covers {protocol} over {family} "
                    f"with segments = '{segments}' on every kernel"
                )
        if self.nic and self.nic.namespace == "router" and not self.router:
            raise ValueError("the NIC is in the router's namespace, but there is no [router]")
        if self.relay == "tun" and self.nic:
            raise ValueError("`relay = 'tun'` makes eth0 a tap, so there can be no [nic]")
        if self.encrypted and not self.nic:
            raise ValueError("`encrypted` is checked on the wire, which needs a [nic]")
        return self


@dataclass(frozen=True, eq=False)
class Topology:
    name: str
    source: str
    """What to give to `--topology` to get it again."""
    file: TopologyFile

    def expectation(
        self, kernel: Kernel, protocol: Protocol, family: Family, segments: Segments
    ) -> Expectation:
        return next(
            rule
            for rule in self.file.expect
            if rule.covers(protocol, family, segments) and rule.holds_for(kernel)
        )


def shipped_names() -> list[str]:
    """Those of a run that names none. The ones in nics/ take seconds to set up."""
    return sorted(path.stem for path in data_path("topologies").glob("*.toml"))


def shipped_files() -> dict[str, Path]:
    """Every topology that has a name."""
    return {path.stem: path for path in sorted(data_path("topologies").rglob("*.toml"))}


def load_topology(name_or_file: str) -> Topology:
    name, shipped = name_or_file.strip().lower(), shipped_files()
    if name in shipped:
        return Topology(name, name, load_toml(shipped[name], TopologyFile))
    path = Path(os.path.expanduser(name_or_file))
    if "/" not in name and not name.endswith(".toml") and not os.path.isfile(path):
        raise unknown_name("topology", name_or_file, shipped)
    # The name becomes part of test ids.
    name = re.sub(r"[^\w.+-]+", "_", path.stem, flags=re.ASCII)
    return Topology(name, str(path.absolute()), load_toml(path, TopologyFile))


def load_topologies(names_or_files: Iterable[str]) -> dict[str, Topology]:
    loaded: dict[str, Topology] = {}
    for topology in map(load_topology, names_or_files):
        first = loaded.setdefault(topology.name, topology)
        if first.source != topology.source:
            raise ZcbedError(f"{first.source} and {topology.source} have the same name")
    return loaded
