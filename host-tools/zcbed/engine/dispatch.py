"""Deal the tests of some plans to workers, and keep what they report."""

import base64
import collections
import contextlib
import json
import pickle
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from zcbed.engine.hosts import Host, Link
from zcbed.engine.plan import Plan
from zcbed.kernel.model import Kernel
from zcbed.report.journal import Entry, Journal
from zcbed.report.model import Result

_TESTS_WORTH_A_GUEST = 100


@dataclass(eq=False)
class Job:
    """A plan on its way to results."""

    plan: Plan
    obtain: Callable[[], Kernel] | None
    """Called once the plan is seen to select something. With None, the tests are only listed."""
    watch: Callable[["Job", Entry], None] = lambda job, entry: None
    fetch_files: bool = False
    """Have logs and captures sent to `files`, rather than written to the plan's directory."""
    tests: list[Result] = field(default_factory=list)
    """As collected."""
    journal: Journal | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    refusal: str | None = None
    stopped: str | None = None
    """Why no more tests are dealt."""
    losses: list[tuple[str | None, str]] = field(default_factory=list)
    """For each worker that went before its time: the test that it was in, and how it ended."""
    stretches: list[collections.deque[str]] = field(default_factory=list)
    """The tests that are left. The first is nobody's yet, and each other is one worker's."""

    @property
    def sized_by_its_tests(self) -> bool:
        return self.plan.narrowed and not self.plan.jobs

    def has_work_for(self, seat: int) -> bool:
        if self.stopped or self.refusal or (self.tests and not any(self.stretches)):
            return False
        # A user's own tests may depend on one another.
        shipped = all(test.id.startswith("guest-tests/") for test in self.tests)
        worth = len(self.tests) // _TESTS_WORTH_A_GUEST if shipped else 0
        return not self.sized_by_its_tests or seat < max(worth, 1)

    def next_test(self, own: collections.deque[str]) -> str | None:
        """Neighbours share a guest and a path, so an idle worker takes half of a stretch."""
        if not own:
            longest = max(self.stretches, key=len)
            unowned = longest is self.stretches[0]
            for _ in range(len(longest) if unowned else len(longest) // 2):
                own.appendleft(longest.pop())
        return own.popleft() if own and not self.stopped else None


class _Session:
    """One worker's part in a job."""

    def __init__(self, job: Job, host: Host, link: Link) -> None:
        self.job, self.host, self.link = job, host, link
        self._stretch = collections.deque[str]()
        self._unfinished = collections.deque[str]()
        self._done = False

    def hear(self, message: dict[str, Any]) -> None:
        job = self.job
        if "refused" in message:
            job.refusal, self._done = job.refusal or message["refused"], True
        elif "collected" in message:
            self._hear_of_tests(message["collected"])
        elif "entry" in message:
            self._enter(Entry.model_validate(message["entry"]), message["appended"])
        elif "done" in message:
            self._done = True
        else:
            assert job.journal
            if "ready" in message and not job.journal.machine.qemu:
                job.journal.open(message["ready"])
            if test := job.next_test(self._stretch):
                self._unfinished.append(test)
            self.order(test)

    def order(self, content: object) -> None:
        with contextlib.suppress(OSError):  # Its end is on the way.
            self.link.send(pickle.dumps(content))

    def end(self) -> None:
        if not self._done:
            test = self._unfinished.popleft() if self._unfinished else None
            self.job.losses.append((test, self.link.ending()))
        if self.job.stretches:
            self.job.stretches[0] += (*self._unfinished, *self._stretch)
            self._stretch.clear()

    def _hear_of_tests(self, tests: list[dict[str, Any]]) -> None:
        job = self.job
        if not job.tests:
            job.tests = list(map(Result.model_validate, tests))
            job.stretches = [collections.deque(test.id for test in job.tests)]
        job.stretches.append(self._stretch)
        if job.obtain and not job.journal:
            assert job.plan.faults
            job.journal = Journal(job.plan.options, job.obtain(), job.plan.faults)
            job.journal.selected = [test.id for test in job.tests]
        self._done = not job.journal
        self.order(job.journal and self.host.locate(job.journal.kernel))

    def _enter(self, entry: Entry, appended: dict[str, str]) -> None:
        job = self.job
        assert job.journal
        self._unfinished.popleft()
        job.journal.enter(entry)
        for name, part in appended.items():
            job.files[name] = job.files.get(name, b"") + base64.b64decode(part)
        first = job.plan.stop_at_failure and entry.result.outcome in ("fail", "error")
        job.stopped = job.stopped or entry.stop or ("a test failed" if first else None)
        job.watch(job, entry)


def dispatch(jobs: Sequence[Job], hosts: Sequence[Host]) -> None:
    """Each host runs one worker at a time. However this ends, the jobs keep what they have."""
    seats = collections.deque((job, seat) for job in jobs for seat in range(job.plan.guests))
    idle, running = list(hosts), dict[_Session, contextlib.ExitStack]()
    messages = queue.SimpleQueue[tuple[_Session, bytes | None]]()

    def listen(session: _Session) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                messages.put((session, session.link.receive()))
        messages.put((session, None))

    def seat_worker(job: Job, seat: int, host: Host) -> None:
        stack = workers.enter_context(contextlib.ExitStack())
        try:
            session = _Session(job, host, stack.enter_context(host.start()))
        except (EOFError, OSError) as error:
            job.losses.append((None, f"could not start: {error}"))
            return
        running[session] = stack
        threading.Thread(target=listen, args=[session], daemon=True).start()
        named = seat or (job.plan.guests > 1 and not job.sized_by_its_tests)
        session.order((job.plan, f"gw{seat}" if named else None, job.fetch_files))

    def must_wait(job: Job, seat: int) -> bool:
        return bool(running and seat and job.sized_by_its_tests and not job.tests)

    with contextlib.ExitStack() as workers:
        while running or (seats and idle):
            if seats and idle and not must_wait(*seats[0]):
                job, seat = seats.popleft()
                if job.has_work_for(seat):
                    seat_worker(job, seat, idle.pop(0))
                continue
            session, message = messages.get()
            if message is not None:
                session.hear(json.loads(message))
                continue
            session.end()
            running.pop(session).close()
            idle.append(session.host)
