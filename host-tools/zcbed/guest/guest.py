"""A booted guest."""

import contextlib
import functools
import itertools
import os
import re
import resource
import struct
from collections.abc import Iterator

from zcbed.errors import KernelFailure, MissingFeature, ZcbedError
from zcbed.guest.arguments import Struct
from zcbed.guest.channel import Channel, GuestLost
from zcbed.guest.health import Health
from zcbed.guest.namespace import Namespace
from zcbed.guest.patience import Patience
from zcbed.guest.process import AT_FDCWD, GuestError, Process
from zcbed.kernel.model import Kernel
from zcbed.machine.fabric import Fabric
from zcbed.machine.features import FEATURE_MODULES
from zcbed.machine.hold_plugin import HoldPlugin
from zcbed.machine.modules import missing_module
from zcbed.machine.qemu import Qemu
from zcbed.machine.root import MODULES
from zcbed.machine.splats import COMPLAINT, find_splat, last_lines
from zcbed.machine.virtme import MOUNT_OPTIONS, ROOT_TAG

LOCKED_MEMORY_LIMIT = 128 << 20
_CAP_IPC_LOCK = 14
_AT_EACCESS = 0x200
_MS_RDONLY, _MS_BIND = 0x1, 0x1000


class KernelBug(KernelFailure):
    """The kernel crashed, hung or reported a bug in itself. Its guest is not used again."""

    def __init__(self, what: str, log: str) -> None:
        super().__init__(f"{what}:\n{log}")
        self.what = what
        self.log = log


class Guest:
    def __init__(
        self,
        kernel: Kernel,
        qemu: Qemu,
        fabric: Fabric,
        channel: Channel,
        patience: Patience,
        greeting: bytes,
    ) -> None:
        self.kernel = kernel
        self.qemu = qemu
        self.fabric = fabric
        self.patience = patience
        pid, scratch, scratch_size, page_size = struct.unpack("4Q", greeting)
        self.page_size: int = page_size
        self.agent = Process(channel, patience, pid, range(scratch, scratch + scratch_size))
        self.initial_namespace = Namespace(self.agent)
        self.timeline: list[str] = []
        """What the current test has done and seen, for the report of a failure."""
        self.hold_plugin: HoldPlugin | None = None
        self._loaded: set[str] = set()
        self._uids = itertools.count(10000)
        self._health = Health(self.agent)
        self._prepare()
        self.boot_complaint = self._health.complaint()
        self._console_at_boot = len(qemu.console)

    def run(self, *argv: str, stdin: str = "") -> str:
        """Run a program in the initial namespace, and return its output."""
        return self.initial_namespace.run(*argv, stdin=stdin)

    def read(self, path: str) -> str:
        return self.agent.read_file(path)

    def write(self, path: str, content: str | bytes) -> None:
        self.agent.write_file(path, content)
        self.agent.sync()

    def exists(self, path: str) -> bool:
        # As root: the real user is the one that pinned pages are charged to.
        return self.agent.submit("faccessat2", AT_FDCWD, path, os.F_OK, _AT_EACCESS).status() == 0

    def has(self, option: str) -> bool:
        """Whether a Kconfig option is on. A kernel of unknown config is taken to have it."""
        return self.kernel.config is None or option in self.kernel.config

    @property
    def max_skb_frags(self) -> int:
        fallback = max(16, 65536 // self.page_size + 1)  # Before it became an option.
        return int((self.kernel.config or {}).get("MAX_SKB_FRAGS", fallback))

    @functools.cached_property
    def cpus(self) -> int:
        return int(self.read("/sys/devices/system/cpu/online").split("-")[-1]) + 1

    def pin(self, thread: int, cpu: int) -> None:
        """Queue a thread's move to one CPU. Thread 0 is the agent's own."""
        self.agent.post("sched_setaffinity", thread, 8, struct.pack("Q", 1 << cpu))

    def hurry(self, thread: int) -> None:
        """Have a thread, once woken, run before any of the agent's leaves the kernel."""
        self.agent.post("sched_setscheduler", thread, os.SCHED_FIFO, struct.pack("i", 1))

    def on_each_cpu(self) -> Iterator[int]:
        """Move the agent to each CPU in turn, and then back."""
        if self.cpus == 1:
            yield 0
            return
        allowed = Struct("1024s", b"")
        self.agent.call("sched_getaffinity", 0, allowed.size, allowed)
        try:
            for cpu in range(self.cpus):
                self.pin(0, cpu)
                yield cpu
        finally:
            self.agent.post("sched_setaffinity", 0, allowed.size, allowed.data)

    def require(self, *options: str) -> None:
        """Load what provides these Kconfig options, or raise MissingFeature."""
        for option in options:
            if not self.has(option):
                raise MissingFeature(f"the kernel lacks CONFIG_{option}")
        modules = []
        for option in options:
            module = FEATURE_MODULES.get(option, "")
            if module in self.kernel.modules:
                modules.append(module)
            elif module and (self.kernel.config or {}).get(option) == "m":
                raise missing_module(self.kernel, option, module)
        if absent := [module for module in modules if module not in self._loaded]:
            self.run("modprobe", "-a", *absent)
            self._loaded.update(absent)

    def slab_objects(self, *caches: str) -> dict[str, int]:
        """The objects in use in each cache. Only `slub_debug` keeps a cache apart and exact."""
        self.require("SLUB_DEBUG")
        for name in caches if "KASAN" in (self.kernel.config or {}) else ():
            # KASAN's quarantine keeps freed objects counted, until their cache is shrunk.
            self.write(f"/sys/kernel/slab/{name}/shrink", "1")
        rows = map(str.split, self.read("/proc/slabinfo").splitlines()[2:])
        counts = {name: int(active) for name, active, *_ in rows if name in caches}
        if merged := set(caches) - set(counts):
            raise MissingFeature(f"/proc/slabinfo does not list {', '.join(sorted(merged))}")
        return counts

    def mount_host(self, tag: str, directory: str, *, cached: bool = True) -> None:
        options = f"{MOUNT_OPTIONS},cache=loose" if cached else MOUNT_OPTIONS
        self.agent.post("mount", tag, directory, "9p", _MS_RDONLY, options)

    def pages_accounted_for(self) -> int:
        """Free, slab and anonymous pages, give or take each CPU's batch. A packet's are neither."""
        counts = r"(?:nr_free_pages|count:|nr_slab_\w+|nr_anon_pages) +(\d+)"
        return sum(map(int, re.findall(counts, self.read("/proc/zoneinfo"))))

    def new_uid(self) -> int:
        """Return a user that nothing has been charged to yet."""
        return next(self._uids)

    def charge_to_new_user(self) -> None:
        """Change the agent's real user, against whom the kernel counts pinned pages."""
        self.agent.post("setresuid", self.new_uid(), 0, 0)

    def limit_locked_memory(self, size: int | None, process: Process | None = None) -> None:
        """Set RLIMIT_MEMLOCK; None lifts it."""
        limits = struct.pack("qq", -1 if size is None else size, -1)
        (process or self.agent).post("prlimit64", 0, resource.RLIMIT_MEMLOCK, limits, None)

    def set_lock_capability(self, capable: bool, process: Process | None = None) -> None:
        """Raise or drop CAP_IPC_LOCK, which exempts from that limit."""
        process = process or self.agent
        header, capabilities = struct.pack("Ii", 0x20080522, 0), Struct("6I", *[0] * 6)
        process.call("capget", header, capabilities)
        effective, *others = capabilities.values
        effective = effective & ~(1 << _CAP_IPC_LOCK) | capable << _CAP_IPC_LOCK
        process.call("capset", header, Struct("6I", effective, *others))

    @contextlib.contextmanager
    def namespace(self, name: str) -> Iterator[Namespace]:
        """A new, empty network namespace."""
        namespace = Namespace(self.agent, name)
        try:
            yield namespace
        finally:
            self.initial_namespace.enter()
            namespace.close()

    def check_health(self) -> None:
        """Raise KernelBug if the kernel died, hangs, or complained since the last check."""
        try:
            # A queued call that failed was the test's own affair.
            with contextlib.suppress(GuestError):
                self.agent.sync()
            complaint = self._health.complaint()
        except GuestLost as loss:
            self.qemu.wait_for_exit(1 if "hangs" in str(loss) else self.patience.hang_seconds)
            if disturbance := self.qemu.disturbance():
                raise ZcbedError(disturbance) from None
            console = self.qemu.console[self._console_at_boot :]
            raise KernelBug(str(loss), find_splat(console) or last_lines(console)) from None
        if complaint:
            raise KernelBug(COMPLAINT, complaint)

    def close(self) -> None:
        self.qemu.close()
        self.fabric.close()

    def _prepare(self) -> None:
        agent = self.agent
        self.mount_host(ROOT_TAG, "/mnt")
        agent.post("mount", f"/mnt/{MODULES}", f"/{MODULES}", None, _MS_BIND, None)
        agent.post("mkdirat", AT_FDCWD, "/run/netns", 0o755)

        # The default since 6.8. Before, 20 KiB left room for only two dozen sends in flight.
        agent.write_file("/proc/sys/net/core/optmem_max", str(128 << 10))
        # Root would be exempt from the accounting of pinned pages, which every flow checks.
        self.limit_locked_memory(LOCKED_MEMORY_LIMIT)
        agent.post("prlimit64", 0, resource.RLIMIT_NOFILE, struct.pack("QQ", 8192, 8192), None)
        self.set_lock_capability(False)
