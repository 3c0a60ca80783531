"""The kernel's fault injection, aimed at one call or at atomic page allocations."""

import contextlib
import os
from collections.abc import Iterator

from zcbed.errors import KernelFailure
from zcbed.guest.arguments import Argument, Out
from zcbed.guest.guest import Guest
from zcbed.guest.process import Call
from zcbed.guest.sockets import Descriptor

_DEBUGFS = "/sys/kernel/debug"
_COUNTDOWN, _MARK = "/proc/thread-self/fail-nth", "/proc/thread-self/make-it-fail"
_BEYOND_ANY_ORDER = 64


class Injection(Descriptor):
    def __init__(self, guest: Guest) -> None:
        guest.require("FAULT_INJECTION_DEBUG_FS", "FAILSLAB", "FAIL_PAGE_ALLOC")
        super().__init__(guest.agent, guest.agent.open(_COUNTDOWN, os.O_RDWR).result())
        if not guest.exists(f"{_DEBUGFS}/failslab"):
            self.process.call("mount", "debugfs", _DEBUGFS, "debugfs", 0, None)
        self._set("failslab", {"verbose": 0, "ignore-gfp-wait": 0})
        self._set("fail_page_alloc", {"verbose": 0, "min-order": 0, "ignore-gfp-wait": 0})
        if guest.has("FAULT_INJECTION_USERCOPY"):
            self._set("fail_usercopy", {"verbose": 0})

    def fail_nth(self, nth: int, name: str, *arguments: Argument) -> tuple[Call, bool]:
        """Make a call whose nth allocation fails. Also return whether it had that many."""
        agent, text, left = self.process, str(nth).encode(), Out(16, counted=True)
        # One small batch, so that the agent does nothing of its own while the count runs.
        agent.sync()
        agent.post("write", self.fd, text, len(text))
        call = agent.submit(name, *arguments)
        reading = agent.submit("pread64", self.fd, left, left.size, 0)
        disarming = [agent.submit("write", self.fd, b"0", 1) for _ in range(2)]
        disarming[-1].result()
        # The count may also run out in the copy that the read makes.
        return call, reading.status() > 0 and int(left.data) == 0

    def spare_pages(self) -> None:
        """Let fail_nth() count no pages: a slab cache that refills would shift the count."""
        self._set("fail_page_alloc", {"min-order": _BEYOND_ANY_ORDER})

    def fail_all(self, name: str, *arguments: Argument) -> Call:
        """Make a call in which every slab allocation fails, and so each fallback too."""
        agent = self.process
        with Descriptor(agent, agent.open(_MARK, os.O_WRONLY).result()) as mark:
            self._set("failslab", {"task-filter": 1, "times": -1, "probability": 100})
            agent.sync()  # One small batch, as above.
            agent.post("write", mark.fd, b"1", 1)
            call = agent.submit(name, *arguments)
            agent.call("write", mark.fd, b"0", 1)
        self._set("failslab", {"probability": 0, "task-filter": 0})
        return call

    def fail_copies(self, after: int, count: int, name: str, *arguments: Argument) -> Call:
        """Make a call in which, `after` so many copies from or to user space, `count` fail."""
        agent = self.process
        with Descriptor(agent, agent.open(_MARK, os.O_WRONLY).result()) as mark:
            settings = {"task-filter": 1, "space": after + 1, "times": count, "probability": 100}
            self._set("fail_usercopy", settings)
            agent.sync()  # One small batch, as above.
            agent.post("write", mark.fd, b"1", 1)
            call = agent.submit(name, *arguments)
            # These make a copy too, and so use up the failures that are left.
            disarming = [agent.submit("write", mark.fd, b"0", 1) for _ in range(count + 1)]
            disarming[-1].result()
        self._set("fail_usercopy", {"probability": 0, "task-filter": 0, "space": 0, "times": -1})
        return call

    @contextlib.contextmanager
    def no_atomic_pages(self, min_order: int = 0) -> Iterator[None]:
        """Fail every allocation of pages that cannot wait, which is how skb_copy_ubufs() asks."""
        before = self._get("fail_page_alloc", "min-order")
        self._set("fail_page_alloc", {"min-order": min_order, "ignore-gfp-wait": 1})
        self._set("fail_page_alloc", {"times": -1, "probability": 100})
        try:
            yield
        finally:
            self._set("fail_page_alloc", {"probability": 0, "ignore-gfp-wait": 0})
            self._set("fail_page_alloc", {"min-order": before})

    @contextlib.contextmanager
    def one_slab_failure(self, thread: int) -> Iterator[None]:
        """Fail the next slab allocation of another thread, which has to make one."""
        self.process.write_file(f"/proc/{thread}/make-it-fail", "1")
        self._set("failslab", {"task-filter": 1, "times": 1, "probability": 100})
        try:
            yield
            if self._get("failslab", "times"):
                raise KernelFailure("the thread made no allocation that could fail")
        finally:
            self._set("failslab", {"probability": 0, "task-filter": 0, "times": -1})

    def _get(self, kind: str, name: str) -> int:
        return int(self.process.read_file(f"{_DEBUGFS}/{kind}/{name}"))

    def _set(self, kind: str, settings: dict[str, int]) -> None:
        for name, value in settings.items():
            self.process.write_file(f"{_DEBUGFS}/{kind}/{name}", str(value))
