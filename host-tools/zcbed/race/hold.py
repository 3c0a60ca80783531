"""The CPU hold: a test's body runs once for each point at which an operation can be stopped."""

import contextlib
import difflib
import functools
import itertools
import re
import shlex
import weakref
from collections.abc import Container, Generator, Iterator, Sequence
from types import TracebackType
from typing import Self

from zcbed.errors import WAITED, KernelFailure, MissingFeature, RaceFailure, ZcbedError
from zcbed.guest.checks import Checks
from zcbed.guest.process import Call
from zcbed.kernel.decode import decode_splat
from zcbed.kernel.gcov import zerocopy_functions
from zcbed.machine.hold_plugin import HoldPlugin, Interleaving, Kind, Point
from zcbed.machine.splats import find_splat
from zcbed.options import RaceOptions, Replay
from zcbed.race.cpus import Cpus
from zcbed.race.operation import Operation
from zcbed.race.search import Tally, conflicting_instructions, search
from zcbed.race.symbols import Symbols, guest_symbols
from zcbed.report.reach import Reach

# These are trusted to be atomic. All CPUs meet in them, whatever they are called for.
_OPAQUE = re.compile(
    r"""
      __sysvec_\w+ | __(common|spurious)_interrupt | handle_(edge|fasteoi)_irq | irq_enter_rcu
    | tick_\w+ | _*hrtimer_\w+ | clockevents_program_event | native_apic_\w+
    | fill_page_cache_func
    | do_idle | schedule_idle | (raw_spin_rq|task_rq)_lock\w*
    | kv?free | _*kmem_cache_(alloc|free)\w* | _+kmalloc\w* | kmalloc_(node_)?trace
    | _*alloc_(frozen_)?pages\w* | _*free_(unref_|frozen_)?pages? | __(folio_put|put_page)
    | ___slab_alloc | (alloc|free)_debug_processing | free_to_partial_list | check_object
    | check_bytes_and_report | check_slab | on_freelist | init_object | memchr_inv
    | (kvfree_)?call_rcu | __call_rcu\w* | rcu_core(_si)? | rcu_all_qs | rcu_note_context_switch
    | run_timer_softirq | run_rebalance_domains | sched_balance_softirq
    | _*mod_timer | ktime_get\w*
    | lock_(acquire|release|is_held_type) | lockdep_\w+ | __[at]san_\w+ | _*kasan_\w+
    | _?printk | vprintk\w*
    """,
    re.VERBOSE,
)
_SPECIAL = {
    "__schedule": Kind.SWITCH,
    "try_to_wake_up": Kind.WAKE,
    "handle_softirqs": Kind.SOFTIRQ,
    "__do_softirq": Kind.SOFTIRQ,
}
# gcov's counters lie among the kernel's variables, and every branch writes one.
_STATIC_DATA = range(0xFFFF_FFFF_8000_0000, 1 << 64)
_SURVEYS, _VAIN_WAITS, _FINDINGS_KEPT = 5, 2, 20
_CALLERS_SHOWN = 6
_QUEUE_AND_WAKE = (
    *("sock_queue_err_skb", "sock_dequeue_err_skb", "skb_errqueue_purge", "sock_omalloc"),
    *("sock_ofree", "sock_def_error_report", "datagram_poll", "tcp_poll", "ep_poll_callback"),
    *("skb_release_data", "vhost_poll_queue", "__io_req_task_work_add", "tun_get_user"),
)
# Their functions have no names until they are loaded.
_MODULAR = ("VHOST_NET", "TUN", "MACVTAP", "BRIDGE", "VETH", "DUMMY", "IPV6")

_opaque_ranges: weakref.WeakKeyDictionary[HoldPlugin, list[tuple[int, int]]]
_opaque_ranges = weakref.WeakKeyDictionary()


class Turn:
    """One interleaving. Its `with` block records each failure as this interleaving's."""

    def __init__(self, hold: "CpuHold", point: Point | None, swapped: bool) -> None:
        self.point = point
        self.names = ("", "")
        """Of the operation that is held, and of the other."""
        self.interleaving: Interleaving | None = None
        self._hold = hold
        self._swapped = swapped
        self._call: Call | None = None
        self._earlier_failures = len(hold.check.failures)

    def run(self, first: Operation, second: Operation) -> None:
        """Queue the race. Asking a step for its result waits for it."""
        if self._call:
            raise ZcbedError("a turn has room for one race")
        held, other = (second, first) if self._swapped else (first, second)
        self.names = held.name, other.name
        self._hold.plugin.arm(self.point)
        self._call = self._hold.cpus.run(held, other, ordered=True)

    def played(self) -> Interleaving:
        if self.interleaving is None:
            raise ZcbedError("each turn must call `run` inside `with turn:`")
        return self.interleaving

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not self._call:
            return False
        try:
            if error and not self._hold.check.__exit__(kind, error, trace):
                raise error
            self._call.status()
        except KernelFailure:
            self.interleaving = self._hold.plugin.interleaving()
            self._hold.blame(self)
            raise
        self.interleaving = self._hold.plugin.interleaving()
        failures = self._hold.check.failures
        own = failures[self._earlier_failures :]
        del failures[self._earlier_failures :]
        self._hold.judge(self, own)
        return True


class CpuHold:
    def __init__(self, cpus: Cpus, check: Checks, options: RaceOptions, command: str) -> None:
        """`options` overrule the test's choice of functions. `command` runs the test again."""
        assert cpus.guest.hold_plugin
        self.cpus = cpus
        self.check = check
        self.plugin = cpus.guest.hold_plugin
        self.suspect: str | None = None
        """The first interleaving after which the kernel reported a bug, or answered no more."""
        self._guest = cpus.guest
        self._options = options
        self._command = command
        self._tally = Tally()
        self._instructions: set[int] = set()
        self._reported: set[str] = set()
        self._vain_waits = 0
        self._console_size = len(self._guest.qemu.console)
        self._symbols = Symbols([])

    def __iter__(self) -> Iterator[Turn]:
        return self.within()

    def within(self, *functions: str, swap: bool = True) -> Iterator[Turn]:
        """A turn for each point in these functions and what they call; with none, anywhere.

        The first operation is held, and with `swap` then the second, unless it has the same name.
        """
        options = self._options
        self._symbols = guest_symbols(self._guest)
        if functions and not any(name in self._symbols for name in functions):
            raise self._no_such(functions[0])
        chosen = options.functions or functions
        self._describe_code(chosen)
        for swapped in (False, True):
            survey = yield from self._surveyed(swapped)
            self._instructions.update(survey.played().first.instructions)
            if options.replay:
                yield from self._replayed(options.replay, survey, swapped)
            else:
                yield from self._searched(survey.played(), swapped, bool(chosen))
            if not swap or len(set(survey.names)) == 1 or self._gives_up:
                break
        if not self._tally.held and not self._gives_up:
            if not options.narrowed:
                raise ZcbedError(f"no point was held in {', '.join(chosen) or 'either operation'}")
            if options.alone:
                raise MissingFeature("the operations do not reach what is to be held")

    def check_functions(self) -> None:
        """Refuse a name that the user gave, and that the kernel does not have."""
        if self._options.alone and self._options.functions:
            self._guest.require(*filter(self._guest.has, _MODULAR))
            self._symbols = guest_symbols(self._guest)
            for name in self._options.functions:
                if name not in self._symbols:
                    raise self._no_such(name)

    def reach(self) -> Reach:
        symbols, tally = self._symbols, self._tally
        watched = set(self._options.functions or _functions_of_interest())
        reached = watched.intersection(map(symbols.function_at, self._instructions))
        absent = {name for name in watched if name not in symbols}
        return Reach(
            points=len(tally.held),
            accesses=tally.accesses,
            missed=[symbols.place(point.instruction) for point in tally.missed],
            reached=sorted(reached),
            unreached=sorted(watched - reached - absent),
            absent=sorted(absent),
        )

    def judge(self, turn: Turn, failures: Sequence[BaseException]) -> None:
        """Record each failure once, with the first interleaving that showed it."""
        self._vain_waits += any(WAITED.search(str(failure)) for failure in failures)
        for failure in failures:
            what = f"{' and '.join(sorted(turn.names))} at once: {failure}"
            key = WAITED.sub("", what)
            if key not in self._reported and len(self._reported) < _FINDINGS_KEPT:
                self._reported.add(key)
                finding = RaceFailure(what).with_traceback(failure.__traceback__)
                finding.interleaving = self._describe(turn)
                self.check.failures.append(finding)
        console = self._guest.qemu.console
        if find_splat(console[self._console_size :]):
            self.blame(turn)
        self._console_size = len(console)

    def blame(self, turn: Turn) -> None:
        self.suspect = self.suspect or self._describe(turn)

    @property
    def _gives_up(self) -> bool:
        """Each further point of a race that loses something would cost a full wait."""
        return self._vain_waits >= _VAIN_WAITS

    def _no_such(self, name: str) -> ZcbedError:
        problem = f"the kernel has no function '{name}': it is unknown, or inlined into its callers"
        nearest = difflib.get_close_matches(name, self._symbols.functions, n=1, cutoff=0.8)
        return ZcbedError(f"{problem}; did you mean '{nearest[0]}'?" if nearest else problem)

    def _surveyed(self, swapped: bool) -> Generator[Turn, None, Turn]:
        """The first run fills caches, and any may meet another thread. So two must agree."""
        earlier = None
        for _ in range(_SURVEYS):
            yield (survey := Turn(self, None, swapped))
            conflicts = conflicting_instructions(survey.played(), self._ignored)
            settled = conflicts == earlier or self._is_beside_the_point(survey.played())
            if (settled and not survey.played().timed_out) or self._gives_up:
                break
            earlier = conflicts
        return survey

    def _is_beside_the_point(self, run: Interleaving) -> bool:
        return bool(self._options.functions) and not any((*run.first.focused, *run.second.focused))

    @property
    def _ignored(self) -> Container[int]:
        return _STATIC_DATA if self._guest.kernel.coverage else ()

    def _searched(self, survey: Interleaving, swapped: bool, focused: bool) -> Iterator[Turn]:
        points = search(survey, self._tally, focused=focused, ignored=self._ignored)
        with contextlib.suppress(StopIteration):
            point = next(points)
            while not self._gives_up:
                yield (turn := Turn(self, point, swapped))
                point = points.send(turn.played())

    def _replayed(self, replay: Replay, survey: Turn, swapped: bool) -> Iterator[Turn]:
        if survey.names[0] != replay.operation:
            return
        for start in self._symbols.addresses(replay.symbol) if replay.symbol else [0]:
            point = Point(start + replay.offset, replay.visit)
            if survey.played().first.position(point) is not None:
                yield (turn := Turn(self, point, swapped))
                if turn.played().held_after:
                    self._tally.held.append(point)
                    self._tally.accesses += 1

    def _describe_code(self, focus: Sequence[str]) -> None:
        symbols = self._symbols
        if self.plugin not in _opaque_ranges:
            names = filter(_OPAQUE.fullmatch, symbols.functions)
            _opaque_ranges[self.plugin] = [span for name in names for span in symbols.ranges(name)]
        kinds = {span: Kind.FOCUS for name in focus for span in symbols.ranges(name)}
        kinds |= dict.fromkeys(_opaque_ranges[self.plugin], Kind.OPAQUE)
        kinds |= {span: kind for name, kind in _SPECIAL.items() for span in symbols.ranges(name)}
        self._guest.agent.sync()
        self.plugin.describe_code((*span, kind) for span, kind in kinds.items())
        if not self._guest.patience.reached(self._instrumented):
            raise ZcbedError("QEMU's plugin did not start")

    def _instrumented(self) -> bool:
        """The plugin looks at the request when the CPU next goes idle."""
        if not (done := self.plugin.instrument()):
            self._guest.agent.sync()
        return done

    def _describe(self, turn: Turn) -> str:
        held, other = turn.names
        point, run, symbols = turn.point, turn.interleaving, self._symbols
        if point is None or run is None or not run.held_after:
            return f"{other} ran once {held} had ended or gone to sleep"
        # Without "RIP:", a frame would be decoded as a return address.
        addresses = (point.instruction, *run.callers[:_CALLERS_SHOWN])
        frames = "".join(f"  RIP: {symbols.frame(address)}\n" for address in addresses)
        frames = decode_splat(self._guest.kernel, frames).replace("RIP:", "from")
        place = f"{held}:{symbols.place(point.instruction)}:{point.visit}"
        return (
            f"{other} ran while {held} was held\n{frames.replace('from', 'at', 1)}"
            f"replay: {self._command} --at {shlex.quote(place)}"
        )


@functools.cache
def _functions_of_interest() -> list[str]:
    return [*itertools.chain(*zerocopy_functions().values()), *_QUEUE_AND_WAKE]
