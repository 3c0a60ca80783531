"""Runs without a guest, for the logic that comes after them."""

import contextlib
from datetime import UTC, datetime

from zcbed.engine.local import Enough
from zcbed.kernel.resolve import resolve
from zcbed.report.directory import make_directory, write_run
from zcbed.report.journal import Entry
from zcbed.report.model import KernelInfo, MachineInfo, Result, Run
from zcbed.verdict.suite import Suite

KERNEL = KernelInfo(
    spec="x", release="6.12.3", version="6.12.3", arch="x86_64", image="x", fingerprint="x"
)
BOOT_PANIC = "the kernel panicked during boot"


def result(test_id, outcome, **fields):
    """`known:NAME` and `fail:NAME` name a known fault."""
    outcome, _, fault = outcome.partition(":")
    fields.setdefault("message", "" if outcome == "pass" else f"symptom {fault}")
    return Result(id=test_id, outcome=outcome, known_fault=fault or None, **fields)


def run_of(*results, kernel=KERNEL, selected=None, **fields):
    now = datetime.now(UTC)
    return Run(
        started=now,
        finished=now,
        kernel=kernel,
        machine=MachineInfo(qemu="QEMU emulator version 7.2.0 (Debian)", accel="tcg"),
        selected=selected or len(results),
        tests=list(results),
        **fields,
    )


def stored(directory, run):
    make_directory(directory)
    write_run(directory, run)
    return str(directory)


class SymbolSuite(Suite):
    """Builds the kernel for real. Its symbols then say how test_a and test_b end."""

    def check_selection(self):
        return []

    def run_both(self, before, after, progress):
        return [self.run(subject, progress) for subject in (before, after)]

    def run(self, subject, progress, watch=lambda entry: None):
        kernel = resolve(subject.request, progress)
        symbols, tests = kernel.vmlinux.read_bytes(), sorted(self.plan.only or ("test_a", "test_b"))
        results = []
        with contextlib.suppress(Enough):
            for test in tests:
                results.append(self.outcome(test, tests, symbols, subject.directory.name))
                watch(Entry(result=results[-1]))
        info = KernelInfo.of(subject.request, kernel)
        run = run_of(*results, kernel=info, selected=len(tests))
        stored(subject.directory, run)
        return run

    def outcome(self, test, tests, symbols, directory):
        if b"panics" in symbols:
            return result(test, "fail", message=BOOT_PANIC)
        fails = f"breaks_{test}".encode() in symbols
        fails |= test == "test_b" and b"once" in symbols and not directory.endswith("-repeat")
        fails |= test == "test_b" and b"after_a" in symbols and "test_a" in tests
        return result(test, "fail" if fails else "pass")
