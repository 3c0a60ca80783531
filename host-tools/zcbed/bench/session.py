"""A guest that measures."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from zcbed.bench import catalog
from zcbed.bench.closed import ClosedPath
from zcbed.bench.local import LocalPath
from zcbed.bench.loop import (
    CYCLES_AND_CACHE_MISSES,
    NO_COUNTERS,
    Connection,
    cheapest,
    measure,
    message_count,
)
from zcbed.bench.model import Case, Measurement, Meter, Row
from zcbed.bench.profile import Profiler
from zcbed.errors import MissingFeature, ZcbedError
from zcbed.guest.boot import MachineSpec
from zcbed.guest.checks import Checks
from zcbed.kernel.model import Kernel
from zcbed.machine.virtme import qemu_version
from zcbed.net.lab import Lab
from zcbed.net.topology import load_topology
from zcbed.options import SuiteOptions
from zcbed.proposals.zc_notification import require_zc_notification
from zcbed.report.model import KernelInfo, MachineInfo
from zcbed.zerocopy.trial import Trial

# One instruction advances the guest's clock by one nanosecond.
_COUNTING = ("-icount", "shift=0")
# KASLR and the allocator's shuffling would make two boots differ.
_STEADY = ("nokaslr", "randomize_kstack_offset=off", "page_alloc.shuffle=0")
# In large slabs, few loops straddle two and take the slow path each time.
_LARGE_SLABS = "slub_min_order=4"
_ROUNDS = 4
_OPTION_MEMORY = 1 << 20
_UNOBSERVED = contextlib.nullcontext()


def _group(case: Case) -> tuple[str, str]:
    """The path, and a name for the rows on it that need the same of the kernel."""
    if case.path in catalog.LOCAL_PATHS:
        return case.path, case.method.removesuffix("+poll")
    return case.path, case.path if case.channel == "errqueue" else "SCM_ZC_NOTIFICATION"


class Session:
    def __init__(self, kernel: Kernel, options: SuiteOptions, meter: Meter) -> None:
        self._options, self._meter = options, meter
        self._counting = meter == "instructions"
        if self._counting and options.accel == "kvm":
            raise ZcbedError("only emulation counts instructions; with KVM, use --meter time")
        spec = MachineSpec(
            accel="tcg" if self._counting else options.accel,
            boot_arguments=(*_STEADY, _LARGE_SLABS, *options.append),
            cpus=1 if self._counting else min(len(os.sched_getaffinity(0)), catalog.THREADS[-1]),
            qemu_arguments=_COUNTING if self._counting else (),
        )
        self._nic = load_topology(catalog.NIC)
        self.lab = Lab(kernel, spec, [self._nic])

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.lab.discard_guest()

    def run(
        self, benchmark: catalog.Benchmark, *, gated_only: bool = False, functions: bool = False
    ) -> Measurement:
        started, rows, notes = datetime.now(UTC), list[Row](), []
        cases = [case for case in benchmark.cases if not (gated_only and case.path == catalog.NIC)]
        with self.lab.watching_health():
            self.lab.guest()
            for (path, name), group in itertools.groupby(cases, _group):
                try:
                    rows += self._group_rows(path, list(group))
                except MissingFeature as missing:
                    notes.append(f"the {name} rows are left out: {missing}")
            if not rows:
                raise MissingFeature(notes[0])
            top = dict(self._top_functions()) if functions else {}
        lab = self.lab
        return Measurement(
            benchmark=benchmark.name,
            meter=self._meter,
            started=started,
            kernel=KernelInfo.of(self._options.kernel, lab.kernel),
            machine=MachineInfo(
                qemu=qemu_version(lab.kernel),
                accel=lab.accel,
                network=lab.network,
                append=" ".join(self._options.append),
            ),
            rows=rows,
            notes=[*dict.fromkeys(notes), *lab.notes],
            functions=top,
        )

    def _group_rows(self, path: str, cases: Sequence[Case]) -> list[Row]:
        if cases[0].channel != "errqueue":
            require_zc_notification(self.lab.guest())
        if path not in catalog.LOCAL_PATHS:
            return self._nic_rows(cases) if path == catalog.NIC else self._rows(cases)
        cpus, counting = self.lab.spec.cpus, self._counting
        with LocalPath.built(self.lab.guest(), bridged=path == catalog.BRIDGED) as local:
            return [local.measure(case, cpus, counting_instructions=counting) for case in cases]

    def _rows(self, cases: Sequence[Case]) -> list[Row]:
        name = "loopback" if cases[0].path == catalog.THREADED_LOOPBACK else cases[0].path
        with ClosedPath.built(self.lab.guest(), name) as path:
            first = [self._round(path, case) for case in cases]
            gated = {row.case: [row] for row in first if row.gated}
            # Row after row, so that each round meets the allocators in another state.
            for _, case in itertools.product(range(_ROUNDS - 1), gated):
                gated[case].append(self._round(path, case))
        return [cheapest(gated[row.case]) if row.gated else row for row in first]

    def _round(self, path: ClosedPath, case: Case) -> Row:
        size, blocking = case.size * message_count(case), case.path == catalog.THREADED_LOOPBACK
        with Trial(self.lab.guest()) as trial, path.carrying(size * case.threads):
            trial.guest.limit_locked_memory(1 << 30)
            ends = [path.connect(trial, case, blocking=blocking) for _ in range(case.threads)]
            return self._measure(case, ends)

    def _nic_rows(self, cases: Sequence[Case]) -> list[Row]:
        path, rows = self.lab.path(self._nic), []
        for case in cases:
            with Trial(path.guest, path) as trial:
                trial.limit_option_memory(_OPTION_MEMORY)
                # The kernel's defaults, which the suite's paths turn off.
                trial.set_sysctl(path.sender, "net.ipv4.tcp_pacing_ss_ratio", 200)
                trial.set_sysctl(path.sender, "net.ipv4.tcp_pacing_ca_ratio", 120)
                flow = trial.flow(case.protocol, case.family)
                rows.append(self._measure(case, [Connection(flow, flow.receiver, blocking=True)]))
        self.lab.discard_path()
        return rows

    def _measure(
        self,
        case: Case,
        ends: Sequence[Connection],
        observer: contextlib.AbstractContextManager[object] = _UNOBSERVED,
    ) -> Row:
        # An emulated CPU may offer counters too, but they count nothing real.
        counters = CYCLES_AND_CACHE_MISSES if self.lab.accel == "kvm" else NO_COUNTERS
        row = measure(case, ends, counters, observer, counting_instructions=self._counting)
        # Another CPU's batches may refer to a page for as long as that CPU idles.
        check = Checks()
        ends[0].sender.memory.release(check if self.lab.spec.cpus == 1 else None)
        check.raise_first()
        return row

    def _top_functions(self) -> Iterator[tuple[str, dict[str, float]]]:
        guest = self.lab.guest()
        profiler = Profiler(guest)
        with ClosedPath.built(guest, "closed") as path:
            for method in catalog.BOTH:
                case, shares = Case(method=method, size=catalog.TCP_SIZES[-1]), dict[str, float]()
                with Trial(guest) as trial:
                    end = path.connect(trial, case, blocking=False)
                    self._measure(case, [end], profiler.sampling(trial.memory, shares))
                yield method, shares
