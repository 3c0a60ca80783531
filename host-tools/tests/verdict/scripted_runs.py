"""Runs without a guest, for the logic that comes after them."""

from datetime import UTC, datetime

from zcbed.kernel.resolve import resolve
from zcbed.report.directory import make_directory, write_run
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
        pass

    def run(self, subject, progress):
        kernel = resolve(subject.request, progress)
        symbols, tests = kernel.vmlinux.read_bytes(), sorted(self.plan.only or ("test_a", "test_b"))
        repeat = subject.directory.name.endswith("-repeat")

        def outcome(test):
            if b"panics" in symbols:
                return result(test, "fail", message=BOOT_PANIC)
            fails = f"breaks_{test}".encode() in symbols
            fails |= test == "test_b" and b"once" in symbols and not repeat
            fails |= test == "test_b" and b"after_a" in symbols and "test_a" in tests
            return result(test, "fail" if fails else "pass")

        run = run_of(*map(outcome, tests), kernel=KernelInfo.of(subject.request, kernel))
        stored(subject.directory, run)
        return run
