"""Two threads of the agent, each on a CPU of its own."""

import contextlib
import weakref

from zcbed.errors import MissingFeature
from zcbed.guest.checks import Checks
from zcbed.guest.guest import Guest
from zcbed.guest.process import BackgroundCall, Call, GuestError
from zcbed.machine.hold_plugin import HELD_CPU, HOLD_ARGUMENT, OTHER_CPU
from zcbed.net.lab import SLAB_CHECKS
from zcbed.race.operation import Operation

TWO_CPUS = (
    *("nr_cpus=2", HOLD_ARGUMENT, "nokaslr"),
    # Nothing runs on the CPU that is held but what a test puts there.
    *(f"isolcpus={HELD_CPU}", f"irqaffinity={OTHER_CPU}"),
    # vhost's counters and workers, and sockets, are what a lost race frees too early.
    f"{SLAB_CHECKS},kmalloc-64,kmalloc-96,kmalloc-cg-96,UDP*",
    # One guest serves every race.
    "vhost_net.experimental_zcopytx=1",
)
"""The kernel arguments of a guest in which races run."""

_EARLY_THREADS = 64
_prepared: weakref.WeakSet[Guest] = weakref.WeakSet()


class Cpus:
    """The agent's main thread on CPU 0, and a partner with the same credentials on CPU 1."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self._partner: BackgroundCall | None = None
        if guest not in _prepared:
            if guest.cpus == 1:
                raise MissingFeature("the kernel brought up only one of two CPUs")
            self.guest.pin(0, OTHER_CPU)
            self._hurry_softirqs()
            _prepared.add(guest)

    def run(self, first: Operation, second: Operation, *, ordered: bool = False) -> Call:
        """Queue `first` on CPU 1 and `second` on CPU 0. If `ordered`, the plugin has a say."""
        agent = self.guest.agent
        if self._partner is None:
            self._partner = agent.start("partner")
            self.guest.pin(self._partner.thread, HELD_CPU)
        for operation, cpu in ((first, HELD_CPU), (second, OTHER_CPU)):
            for thread in operation.threads:
                self.guest.pin(thread, cpu)
        call = agent.submit("race", first.pack(agent), second.pack(agent), ordered)
        call.name = f"the race of {first.name} and {second.name}"
        first.await_in(call)
        second.await_in(call)
        return call

    def charge_to_new_user(self) -> None:
        """A user belongs to a thread, so the partner is replaced too."""
        self.dispose()
        self.guest.charge_to_new_user()

    def audit(self, check: Checks) -> None:
        """The threads are owed nothing."""

    def dispose(self) -> None:
        partner, self._partner = self._partner, None
        if partner and not self.guest.agent.channel.lost:
            self.guest.agent.post("race", None, None, False)
            partner.finish()

    def _hurry_softirqs(self) -> None:
        """So an operation includes the softirqs that it raises, and its return is a barrier."""
        # A thread that is held uses up its share, where the scheduler still throttles. Elsewhere
        # the sysctl is left alone: with isolcpus and no cpusets it makes 7.3's lockdep warn.
        if self.guest.kernel.version < (6, 12) or self.guest.has("RT_GROUP_SCHED"):
            self.guest.write("/proc/sys/kernel/sched_rt_runtime_us", "-1")
        missing = {f"ksoftirqd/{cpu}" for cpu in (HELD_CPU, OTHER_CPU)}
        for thread in range(2, _EARLY_THREADS):
            with contextlib.suppress(GuestError):
                if missing and (name := self.guest.read(f"/proc/{thread}/comm").strip()) in missing:
                    missing.remove(name)
                    self.guest.hurry(thread)
