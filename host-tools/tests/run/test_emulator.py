"""A fault of the emulator must not become a crash of the kernel under test."""

import re
import subprocess
from pathlib import Path

import pytest

from zcbed.guest.boot import MachineSpec
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve
from zcbed.net.lab import Lab
from zcbed.race.cpus import TWO_CPUS

# Exits with 1 if CMPXCHG16B lets the operand of a comparison set the direction flag.
PROBE = """
    .globl _start
_start:
    pushf
    popf                # QEMU now keeps the flags as they are, not as operands.
    cmp $0x400, %rax
    cmpxchg16b (%rsp)
    pushf
    pop %rdi
    shr $10, %edi
    and $1, %edi
    mov $60, %eax
    syscall
"""
PER_CPU_CMPXCHG16B = re.compile(rb"\x65[\x48-\x4b]\x0f\xc7[\x08-\x0f\x48-\x4f]")


def corrupts_flags(guest):
    build = ["gcc", "-nostdlib", "-static", "-x", "assembler", "-o", "probe", "-"]
    subprocess.run(build, input=PROBE, text=True, check=True)
    guest.write("/tmp/probe", Path("probe").read_bytes())
    guest.agent.call("fchmodat", 0, "/tmp/probe", 0o755)
    probe = guest.initial_namespace.start("/tmp/probe")
    probe.wait(check=False)
    assert probe.status in (0, 1), "user space must keep the instruction"
    return bool(probe.status)


def kernel_text(guest):
    (found,) = re.findall(r"(\w+)-(\w+) : Kernel code", guest.read("/proc/iomem"))
    first, last = (int(address, 16) for address in found)
    file = Path("text").absolute()
    guest.qemu.command("pmemsave", val=first, size=last + 1 - first, filename=str(file))
    return file.read_bytes()


@pytest.mark.parametrize(
    ("series", "append"),
    [
        ("6.12", ()),
        ("5.10", ("clearcpuid=128",)),
        pytest.param("6.1", (), marks=pytest.mark.slow),
        pytest.param("latest", (), marks=pytest.mark.slow),
    ],
)
def test_kernel_uses_cmpxchg16b_only_where_it_is_emulated_correctly(series, append):
    kernel = resolve(KernelRequest(f"debian:{series}"), print)
    with Lab(kernel, MachineSpec(accel="tcg", boot_arguments=append)) as lab:
        guest = lab.guest()
        faulty, features = corrupts_flags(guest), guest.read("/proc/cpuinfo").split()
        assert ("cx16" in features) != faulty
        assert not (faulty and PER_CPU_CMPXCHG16B.findall(kernel_text(guest)))
        assert ("pni" in features) != bool(append), "the user's own clearcpuid must still count"
        assert not guest.boot_complaint


@pytest.mark.parametrize(
    "spec",
    [
        pytest.param(MachineSpec(boot_arguments=TWO_CPUS), id="races"),
        pytest.param(MachineSpec(accel="tcg", cpus=2), id="bench", marks=pytest.mark.slow),
    ],
)
def test_kernel_patches_code_that_another_cpu_runs(spec):
    """Without vm/qemu/stale.c, QEMU 7.2 ends this within 100 flips in `Oops: int3`."""
    with Lab(resolve(KernelRequest(), print), spec) as lab:
        guest = lab.guest()
        guest.pin(0, 1)
        guest.initial_namespace.start("sh", "-c", "cat /dev/zero | dd bs=1 of=/dev/null")
        guest.pin(0, 0)
        for flip in range(400):
            guest.write("/proc/sys/kernel/sched_schedstats", str(flip % 2))
        guest.check_health()
        [switches] = re.findall(r"(?m)^cpu1 \d+ \d+ (\d+)", guest.read("/proc/schedstat"))
        assert int(switches) > 0, "CPU 1 must have run the code behind the static key"
