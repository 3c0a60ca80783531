"""What an exported program is about."""

from dataclasses import dataclass

from zcbed.net.topology import NicSettings, Topology


@dataclass(frozen=True)
class Subject:
    test: str
    promise: str
    complaint: str
    release: str
    boot_arguments: tuple[str, ...]
    """Those that the test asks for."""
    modules: tuple[str, ...]
    namespaces: tuple[str, ...]
    topology: Topology | None

    @property
    def nic(self) -> NicSettings | None:
        return self.topology.file.nic if self.topology else None
