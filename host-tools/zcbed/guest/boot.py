"""Boot or restore a guest, with KVM only where KVM is seen to work."""

import contextlib
import os
import platform
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.guest.arguments import timespec
from zcbed.guest.channel import Channel, GuestLost
from zcbed.guest.guest import Guest, KernelBug
from zcbed.guest.patience import Patience
from zcbed.guest.process import GuestError
from zcbed.guest.syscalls import call_numbers
from zcbed.kernel.arch import X86_64
from zcbed.kernel.model import Kernel
from zcbed.machine.fabric import Fabric, NicModel, make_fabric
from zcbed.machine.hold_plugin import HOLD_ARGUMENT, HoldPlugin
from zcbed.machine.qemu import Qemu
from zcbed.machine.root import AGENT, CPU_FEATURES, staged_root
from zcbed.machine.snapshot import Snapshot
from zcbed.machine.splats import find_splat, last_lines
from zcbed.machine.tcg_plugins import guard_against_stale_code
from zcbed.machine.virtme import corrupts_flags, qemu_command, qemu_name, qemu_version
from zcbed.resources import cache_dir
from zcbed.tools import find_tool

_BOOT_ARGUMENTS = (
    *("loglevel=5", "oops=panic", "printk.time=1", "net.ifnames=0"),
    # Devices that nobody asked for, in every namespace.
    *("dummy.numdummies=0", "sysctl.net.core.fb_tunnels_only_for_init_net=2"),
    # Time that an emulated CPU would spend on things that no test is about.
    *("mitigations=off", "cryptomgr.notests", "norandmaps", "rcupdate.rcu_expedited=1"),
    *("audit=0", "lsm=capability", "init_on_alloc=0", "pty.legacy_count=0"),
    # A busy host must not look like broken timer hardware.
    *("no_timer_check", "tsc=reliable", "nowatchdog=1"),
)
# QEMU's _PRT is a long AML loop, run for each PCI device that is enabled: half of a boot, and
# with KASAN more than ACPI's timeout. The MP table routes interrupts as well.
_PC_ARGUMENTS = ("acpi=noirq",)
_X86_FEATURE_CX16 = "141"  # Linux 5.10 knows a feature only by its number.
_KVM_DEADLINE = 20.0


@dataclass(frozen=True)
class MachineSpec:
    accel: str = "auto"
    boot_arguments: tuple[str, ...] = ()
    nics: tuple[NicModel, ...] = ()
    cpus: int = 1
    memory_mib: int = 512
    qemu_arguments: tuple[str, ...] = ()
    restorable: bool = False
    """Whether a saved guest may stand in for a boot."""


class BootFailure(KernelBug):
    """The kernel panicked before the agent spoke."""


class Boot:
    """A guest on its way up. The host is free to do other things until `finish`."""

    def __init__(
        self, kernel: Kernel, spec: MachineSpec, patience: Patience, console_log: Path | None
    ) -> None:
        self._kernel = kernel
        self._spec = spec
        self._patience = patience
        self._console_log = console_log
        self.accel = spec.accel
        self._hold_plugin = HoldPlugin(kernel) if HOLD_ARGUMENT in spec.boot_arguments else None
        if self._hold_plugin:
            self._spec = spec = replace(spec, accel="tcg")
            self.accel = "tcg"
        if spec.accel == "kvm" and kernel.architecture.cross_prefix:
            raise ZcbedError(f"{kvm_obstacle(kernel.arch)}; use --accel tcg")
        if spec.accel == "auto":
            doubtful = kvm_obstacle(kernel.arch) or _kvm_verdict(kernel).exists()
            self.accel = "tcg" if doubtful else "kvm"
        self._boot_seconds = 4 * patience.hang_seconds
        self._start(restore=spec.restorable)

    def finish(self) -> Guest:
        try:
            if self.restoring:
                if guest := self._await_restored():
                    return guest
                self.abandon()
                self._snapshot.discard()
                self._start()
            if self._spec.accel == "kvm" and self._kvm_stops(self._boot_seconds):
                raise ZcbedError("KVM does not run a guest on this host; use --accel tcg")
            if self._spec.accel == "auto" and self.accel == "kvm" and (mark := self._kvm_failure()):
                self.abandon()
                self.accel = "tcg"
                self._start(keep_log=True)
                guest = self._await_agent()
                mark.touch()
                return guest
            return self._await_agent()
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        self._qemu.close()
        self._fabric.close()

    def _start(self, *, restore: bool = False, keep_log: bool = False) -> None:
        spec = replace(self._spec, accel=self.accel)
        command = [*boot_command(self._kernel, spec), *_hardware(self._kernel, spec)]
        if self._console_log and not keep_log:
            self._console_log.write_bytes(b"")
        self._fabric = make_fabric(spec.nics)
        # The command names the kernel, the root and QEMU by content or date. The guest has
        # measured its clock against this host's.
        self._snapshot = Snapshot(*command, repr(spec), repr(self._fabric.nics), _host_boot())
        printed = self._snapshot.console() if restore else None
        self.restoring = printed is not None
        command += [*self._fabric.qemu_arguments(), *spec.qemu_arguments]
        command += self._snapshot.qemu_arguments() if self.restoring else ()
        descriptors = list(self._fabric.qemu_descriptors)
        if self._hold_plugin:
            command += self._hold_plugin.qemu_arguments()
            descriptors.append(self._hold_plugin.descriptor)
        try:
            self._qemu = Qemu(
                command, descriptors, self._console_log, printed_before=printed or b""
            )
        except BaseException:
            self._fabric.close()
            raise
        self._channel = Channel(self._qemu.agent_port, call_numbers(self._kernel.architecture))
        self._deadline = time.monotonic() + self._boot_seconds

    def _kvm_failure(self) -> Path | None:
        """/dev/kvm can open on a host where the guest then stops, or never gets going.

        Return the file that is to remember this. A kernel that has spoken runs, and its panic or
        hang is its own.
        """
        if self._kvm_stops(_KVM_DEADLINE):
            return _kvm_verdict()
        try:
            if self._channel.arrived(0):
                return None
        except GuestLost:
            self._qemu.wait_for_exit(1)
        if re.search(r"(?m)^(\[ *\d+\.\d+\]|PANIC: early)|Kernel panic", self._qemu.console):
            # A KVM that crawls comes late to the instruction that it cannot emulate.
            return _kvm_verdict() if self._kvm_stops(self._deadline - time.monotonic()) else None
        # Silence may be this kernel's fault, and says nothing about others.
        return _kvm_verdict() if self._qemu.disturbance() else _kvm_verdict(self._kernel)

    def _kvm_stops(self, seconds: float) -> bool:
        """Watch until the agent speaks, QEMU exits or the time is up."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(GuestLost, ZcbedError):
            while not self._channel.arrived(0, 0.5) and time.monotonic() < deadline:
                if self._qemu.command("query-status")["status"] == "internal-error":
                    return True
        return False

    def _await_restored(self) -> Guest | None:
        """Whatever goes wrong here is for a real boot to show again."""
        with contextlib.suppress(GuestLost, GuestError, ZcbedError):
            if greeting := self._snapshot.greeting():
                self._qemu.resume()
                guest = self._guest(greeting)
                guest.agent.post("clock_settime", time.CLOCK_REALTIME, timespec(time.time()))
                return guest
        return None

    def _guest(self, greeting: bytes) -> Guest:
        parts = (self._kernel, self._qemu, self._fabric, self._channel, self._patience)
        guest = Guest(*parts, greeting)
        guest.hold_plugin = self._hold_plugin
        return guest

    def _await_agent(self) -> Guest:
        try:
            if greeting := self._channel.greeting(self._deadline - time.monotonic()):
                # A complaint may have come by chance, and must not return with every run.
                if self._spec.restorable and not find_splat(self._qemu.console):
                    self._snapshot.save(self._qemu, greeting)
                return self._guest(greeting)
            what = f"the guest did not boot in {self._boot_seconds:.0f} s"
        except GuestLost as loss:
            what = str(loss) if "hangs" in str(loss) else "QEMU exited before the guest was up"
        except GuestError as error:
            what = f"the guest could not be set up: {error}"
        self._qemu.wait_for_exit(1)
        console = self._qemu.console
        if re.search(r"Kernel panic .*Too many boot", console):
            raise ZcbedError("--append has too many arguments that this kernel does not know")
        if "Kernel panic" in console:
            before = last_lines(console[: console.index("Kernel panic")].rpartition("\n")[0], 5)
            splat = find_splat(console) or ""
            log = f"{before}\n{splat}" if splat.startswith("Kernel panic") else splat
            raise BootFailure("the kernel panicked during boot", log)
        accel = "kvm; try --accel tcg" if self.accel == "kvm" else self.accel
        raise ZcbedError(f"{what} ({accel}); the console ends with:\n{last_lines(console)}")


def run_without_agent(
    kernel: Kernel,
    spec: MachineSpec,
    script: Callable[[Fabric], str],
    last_word: str,
    seconds: float,
) -> str:
    """Boot to a shell command, and return the console once that has printed its last word."""
    with contextlib.closing(make_fabric(spec.nics)) as fabric:
        command = boot_command(kernel, spec, script(fabric))
        command += [*_hardware(kernel, spec), *fabric.qemu_arguments(), *spec.qemu_arguments]
        with contextlib.closing(Qemu(command, fabric.qemu_descriptors, None)) as qemu:
            deadline = time.monotonic() + seconds
            while last_word not in qemu.console and time.monotonic() < deadline:
                if qemu.wait_for_exit(0.05):
                    break
                fabric.read_frames()  # A hub stops when one of its ports is full.
            return qemu.console


def boot_command(kernel: Kernel, spec: MachineSpec, script: str = AGENT) -> list[str]:
    # A kernel that cannot read the MP table would be left with one CPU.
    reads_table = "X86_MPPARSE" in kernel.config if kernel.config else _cpus(spec) == 1
    ours = _PC_ARGUMENTS if kernel.architecture is X86_64 and reads_table else ()
    arguments = [*_BOOT_ARGUMENTS, *ours, *spec.boot_arguments]
    if spec.accel != "kvm" and corrupts_flags(kernel.arch, qemu_version(kernel)):
        # Unlike a CPU without it, this leaves x86-64-v2 to user space. Only the last one counts.
        cleared = re.findall(r"(?<!\S)clearcpuid=(\S+)", " ".join(arguments))[-1:]
        arguments.append("clearcpuid=" + ",".join([_X86_FEATURE_CX16, *cleared]))
    return qemu_command(kernel, staged_root(kernel), arguments, script)


def kvm_obstacle(arch: str) -> str | None:
    """Why KVM is not worth trying, if it is not."""
    if arch != platform.machine():
        return f"KVM on {platform.machine()} cannot run {arch}"
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "/dev/kvm cannot be opened" if os.path.exists("/dev/kvm") else "there is no /dev/kvm"
    return "/dev/kvm opens, but a guest did not start on it" if _kvm_verdict().exists() else None


def _kvm_verdict(kernel: Kernel | None = None) -> Path:
    """A file that exists if KVM has failed where emulation worked, since the host booted."""
    return cache_dir("hosts") / f"{_host_boot()}{f'-{kernel.fingerprint}' if kernel else ''}.no-kvm"


def _host_boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _cpus(spec: MachineSpec) -> int:
    """Whoever tells the kernel how many CPUs to use wants them there."""
    asked = re.findall(r"(?<!\S)nr_cpus=([1-8])(?!\S)", " ".join(spec.boot_arguments))
    return int(asked[-1]) if asked else spec.cpus


def _memory(spec: MachineSpec) -> str:
    """The same goes for memory."""
    asked = re.findall(r"(?<!\S)mem=(\d+[MmGg])(?!\S)", " ".join(spec.boot_arguments))
    return str(asked[-1] if asked else spec.memory_mib)


def _hardware(kernel: Kernel, spec: MachineSpec) -> Sequence[str]:
    # Unlike q35, `pc` can unplug a device from its root bus. Without pointer authentication
    # and SVE, an arm64 CPU is quick to emulate.
    x86 = kernel.architecture is X86_64
    machine, cpu = ("pc", "qemu64,+svm,+npt") if x86 else ("virt", "cortex-a72")
    cpu += (staged_root(kernel) / CPU_FEATURES).read_text()
    threaded = x86 and spec.accel != "kvm" and _cpus(spec) > 1
    return (
        *("-machine", machine, "-smp", str(_cpus(spec)), "-m", _memory(spec)),
        *("-accel", "kvm" if spec.accel == "kvm" else "tcg,tb-size=256"),
        *("-cpu", "host" if spec.accel == "kvm" else cpu),
        *(guard_against_stale_code(find_tool(qemu_name(kernel))) if threaded else ()),
    )
