"""The guest and the path that tests share, for as long as both are sound."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from zcbed.errors import KernelFailure, MissingFeature, ZcbedError
from zcbed.guest.boot import Boot, MachineSpec, boot_command
from zcbed.guest.guest import Guest
from zcbed.guest.patience import Patience
from zcbed.guest.process import GuestError
from zcbed.kernel.model import Kernel
from zcbed.machine.hold_plugin import HOLD_ARGUMENT, plugin_library
from zcbed.machine.splats import find_splats
from zcbed.net.nic import lack_of_nic, prepare_nics
from zcbed.net.path import NetworkPath
from zcbed.net.topology import Topology
from zcbed.net.wire import Wire, load_scapy
from zcbed.options import SuiteOptions

# Sanitizers and lock checking slow an emulated kernel down several times.
_SLOW_OPTIONS = ("KASAN", "KCSAN", "PROVE_LOCKING")
# Poison makes a use after free crash any kernel, and /proc/slabinfo counts these caches exactly.
SLAB_CHECKS = "slub_debug=FP,skbuff_*,uid_cache,io_kiocb,vhost*"

GUEST_TROUBLE = (KernelFailure, GuestError, ZcbedError)


def checked_machine(options: SuiteOptions) -> MachineSpec:
    """For whatever judges a kernel, rather than measures it."""
    arguments = (SLAB_CHECKS, *options.append)
    return MachineSpec(options.accel, arguments, restorable=not options.fresh_boot)


class Lab:
    def __init__(
        self,
        kernel: Kernel,
        spec: MachineSpec,
        topologies: Iterable[Topology] = (),
        log_directory: Path | None = None,
        log_prefix: str = "console",
    ) -> None:
        """`topologies` are all that `path` may be asked for, since their NICs exist from boot."""
        topologies = list(topologies)
        self._unusable: dict[Topology, ZcbedError | MissingFeature] = {
            topology: lack for topology in topologies if (lack := lack_of_nic(kernel, topology))
        }
        settings = (t.file.nic for t in topologies if t not in self._unusable)
        models = dict.fromkeys(nic.hardware for nic in settings if nic)
        slow = any(option in (kernel.config or {}) for option in _SLOW_OPTIONS)
        memory = max(spec.memory_mib, 1024) if slow else spec.memory_mib
        self.kernel = kernel
        self.spec = dataclasses.replace(spec, nics=tuple(models), memory_mib=memory)
        self.patience = Patience(4 if slow else 1)
        self.accel: str | None = None
        self.network: str | None = None
        self.notes: list[str] = []
        self.console_logs: list[Path] = []
        self.boot_failed = False
        self.after_boot: list[Callable[[], None]] = []
        self.before_discard: list[Callable[[Guest], None]] = []
        """Called with each guest before it ends. The guest may be dead already."""
        self.current_guest: Guest | None = None
        self.current_path: NetworkPath | None = None
        self.wire: Wire | None = None
        self._log_directory = log_directory
        self._log_prefix = log_prefix
        self._arguments: tuple[str, ...] = ()
        self._nics_prepared = False
        self._lasting_modules: set[str] = set()

    def check_bootable(self) -> None:
        """Raise now what the host would otherwise raise in the first test."""
        boot_command(self.kernel, self.spec)

    def guest(self, boot_arguments: Sequence[str] = ()) -> Guest:
        """Return the running guest, or boot one if there is none with these extra arguments."""
        if HOLD_ARGUMENT in boot_arguments:
            plugin_library(self.kernel)  # Its lack is a skip, and must not pass for a failed boot.
        if self._arguments != tuple(boot_arguments):
            self.discard_guest()
        if self.current_guest is None:
            self._arguments = tuple(boot_arguments)
            self.boot_failed = True
            self.current_guest = self._boot()
            self.boot_failed = False
            for callback in self.after_boot:
                callback()
        return self.current_guest

    def path(self, topology: Topology, boot_arguments: Sequence[str] = ()) -> NetworkPath:
        if topology in self._unusable:
            raise self._unusable[topology].with_traceback(None)
        if self._lasting_modules - set(topology.file.loads):
            self.discard_guest()
        guest = self.guest(boot_arguments)
        self._lasting_modules = set(topology.file.loads)
        path = self.current_path
        if path and (path.spoiled or path.topology is not topology):
            self.discard_path()
        if self.current_path is None:
            assert self.wire
            try:
                if topology.file.nic and not self._nics_prepared:
                    prepare_nics(guest)
                    self._nics_prepared = True
                self.current_path = NetworkPath(guest, topology, self.wire)
            except (ZcbedError, MissingFeature) as error:
                self._unusable[topology] = error
                raise
        return self.current_path

    @contextlib.contextmanager
    def watching_health(self) -> Iterator[None]:
        """Raise KernelBug if the kernel crashes or warns, which says more than what then fails."""
        try:
            yield
        except (*GUEST_TROUBLE, MissingFeature):
            self.check_health()
            raise
        self.check_health()

    def check_health(self) -> None:
        if self.current_guest:
            self.current_guest.check_health()

    def discard_path(self) -> None:
        path, self.current_path = self.current_path, None
        if path:
            path.close()

    def discard_guest(self) -> None:
        if self.wire:
            self.wire.close()
        if self.current_guest:
            try:
                for callback in self.before_discard:
                    callback(self.current_guest)
            finally:
                self.current_guest.close()
        self.current_guest = self.current_path = self.wire = None
        self._nics_prepared = False
        self._lasting_modules = set()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard_guest()

    def _boot(self) -> Guest:
        log = None
        if self._log_directory:
            log = self._log_directory / f"{self._log_prefix}-{len(self.console_logs) + 1}.log"
            self.console_logs.append(log)
        arguments = (*self.spec.boot_arguments, *self._arguments)
        spec = dataclasses.replace(self.spec, boot_arguments=arguments)
        boot = Boot(self.kernel, spec, self.patience, log)
        try:
            if spec.nics and not boot.restoring:
                load_scapy()  # While the guest boots, it costs nothing.
        except BaseException:
            boot.abandon()
            raise
        guest = boot.finish()
        self.accel, self.network = boot.accel, guest.fabric.description
        self.wire = Wire(guest.fabric, self.patience)
        if guest.fabric.driver_feature != "VIRTIO_NET":
            self.note(f"the NICs are {guest.fabric.description}")
        if complaint := guest.boot_complaint:
            for report in find_splats(complaint) or [complaint]:
                self.note(f"during boot the kernel reported: {report.splitlines()[0]}")
        return guest
