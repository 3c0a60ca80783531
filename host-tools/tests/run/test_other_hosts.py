"""Hosts unlike this one, made of stand-ins for their programs and settings. Nothing boots."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from commands import CHECKOUT, ONE_TEST, finish, start, with_stand_in, zcbed
from fake_kernels import bzimage, kernel, write
from scripted_runs import result, run_of

from zcbed.cli.main import main
from zcbed.errors import ZcbedError
from zcbed.guest import boot
from zcbed.guest.patience import Patience
from zcbed.machine.fabric import HubFabric
from zcbed.machine.modules import missing_module
from zcbed.machine.refusals import tap_remedy
from zcbed.machine.userland import needed_cpu_features
from zcbed.machine.virtme import known_options, qemu_version
from zcbed.report.comparison import compare_runs
from zcbed.report.comparison_text import describe_comparison
from zcbed.report.overview import Overview
from zcbed.report.runset import RunSet
from zcbed.report.text import summary


@pytest.fixture
def fake(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return kernel(write(tmp_path, {"bzImage": bzimage(config="CONFIG_SMP=y\n")}))


@pytest.fixture
def only_programs(tmp_path, monkeypatch):
    def install(**scripts):
        for name, script in scripts.items():
            with_stand_in(tmp_path / "bin", name, script)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    return install


@pytest.mark.parametrize(
    ("manager", "command", "libc"),
    [
        ("apt-get", "apt-get install", "libc6-dev"),
        ("dnf", "dnf install", "glibc-static"),
        ("pacman", "pacman -S", "glibc"),
    ],
)
def test_doctor_and_make_name_the_same_packages(only_programs, capfd, manager, command, libc):
    dirname = f'exec {shutil.which("dirname")} "$@"'
    # This gcc has its headers, and no libc.a.
    only_programs(**{manager: ""}, gcc="echo libc.a", id="echo 1000", dirname=dirname)
    assert main(["doctor"]) == 2
    named = capfd.readouterr().out.partition(f"fix: sudo {command} ")[2].splitlines()[0].split()
    assert {"qemu-system-x86", libc} <= set(named)
    assert not {"gcc", "apt", "dpkg", "debian-archive-keyring"} & set(named)
    make = subprocess.run([CHECKOUT / "host-tools/install-packages", "run"], capture_output=True)
    assert (make.returncode, make.stderr.decode().partition("packages:")[2].split()) == (2, named)


def test_host_without_apt_is_told_what_it_can_do(fake, only_programs, capfd):
    only_programs(dnf="")
    assert main(["build", "--kernel", str(fake.image)]) == 0
    assert main(["build"]) == 2
    assert "your own with --kernel, or run `sudo dnf install apt dpkg`" in capfd.readouterr().err


def test_qemu_that_is_too_old(fake, only_programs, capfd):
    only_programs(**{"qemu-system-x86_64": "echo QEMU emulator version 4.2.1"})
    with pytest.raises(ZcbedError, match=r"is QEMU 4\.2\.1, which is too old; put 6\.0 or later"):
        qemu_version(fake)
    main(["doctor"])
    assert "MISSING  QEMU" in capfd.readouterr().out


TUN = {"dev/net/tun": ""}
APPARMOR = {"proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1\n"}


@pytest.mark.parametrize(
    ("uid", "files", "complaint", "remedy"),
    [
        (1000, APPARMOR, "", "modprobe tun"),
        (1000, TUN | APPARMOR, "", "sysctl kernel.apparmor_restrict_unprivileged_userns=0"),
        (0, TUN | APPARMOR, "", "--cap-add"),
        (1000, TUN | {"proc/sys/user/max_user_namespaces": "0\n"}, "", "max_user_namespaces="),
        (0, TUN | {"proc/sys/user/max_net_namespaces": "0\n"}, "", "max_net_namespaces="),
        (1000, TUN | {"proc/sys/kernel/unprivileged_userns_clone": "0"}, "", "userns_clone=1"),
        (1000, TUN | {"proc/self/status": "Seccomp:\t2\n"}, "", "--cap-add"),
        (1000, TUN, "Error: Unknown device type.", "modprobe bridge"),
        (0, TUN, "Error: Specified qdisc kind is unknown.", "modprobe sch_tbf"),
    ],
)
def test_cause_of_refused_taps(tmp_path, monkeypatch, uid, files, complaint, remedy):
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    assert remedy in tap_remedy(complaint, write(tmp_path, files))


def test_a_directory_that_hides_the_tun_device_is_named(tmp_path):
    (write(tmp_path, TUN) / "dev/net").chmod(0)
    script = (
        "import sys, pathlib; from zcbed.machine.refusals import tap_remedy;"
        "print(tap_remedy('', pathlib.Path(sys.argv[1])))"
    )
    powerless = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
    done = finish(start(*powerless, sys.executable, "-c", script, tmp_path))
    (tmp_path / "dev/net").chmod(0o755)
    assert "chmod 755 /dev/net" in done.stdout


@pytest.mark.parametrize("taps", [True, False])
def test_last_line_says_whether_virtio_net_was_skipped(taps):
    run, hub = run_of(result("a", "pass")), HubFabric("refused")
    hub.close()
    run.machine.network = "virtio-net on bridged taps" if taps else hub.description
    overview, comparison = Overview(RunSet.of(run)), compare_runs(run, run)
    for lines in (summary(run), overview.describe().splitlines(), describe_comparison(comparison)):
        assert ("virtio-net was NOT TESTED" in lines[-1]) != taps


@pytest.mark.parametrize(
    ("under_kvm", "emulated"),
    [
        ("echo '[    0.1] Kernel panic - not syncing: only on KVM'", False),
        ("echo 'failed to initialize kvm'; exit 1", True),
        ("echo '[    0.1] slowly, and then KVM stops'; exec sleep 60", True),
    ],
)
def test_only_broken_kvm_is_followed_by_emulation(fake, tmp_path, monkeypatch, under_kvm, emulated):
    script = f'case "$*" in *"-accel kvm"*) {under_kvm};; *) echo emulating;; esac'
    monkeypatch.setattr(boot, "boot_command", lambda *_: ["sh", "-c", script])
    monkeypatch.setattr(boot, "staged_root", lambda _: write(tmp_path, {boot.CPU_FEATURES: ""}))
    monkeypatch.setattr(boot, "make_fabric", lambda _: HubFabric(""))
    monkeypatch.setattr(boot, "kvm_obstacle", lambda _: None)
    if "KVM stops" in under_kvm:
        monkeypatch.setattr(boot, "_KVM_DEADLINE", 0)
        monkeypatch.setattr(boot.Qemu, "command", lambda *_: {"status": "internal-error"})
    with pytest.raises(ZcbedError if emulated else boot.BootFailure):
        boot.Boot(fake, boot.MachineSpec(), Patience(1), Path("log")).finish()
    first, *rest = Path("log").read_text().splitlines()
    assert (first in under_kvm, rest) == (True, ["emulating"] if emulated else [])
    assert not list(tmp_path.glob("cache/zcbed/hosts/*"))


@pytest.mark.parametrize(
    ("config", "cpus", "skips_acpi"),
    [({"X86_MPPARSE": "y"}, 2, True), ({"SMP": "y"}, 2, False), (None, 2, False), (None, 1, True)],
)
def test_kernel_without_an_mp_table_keeps_acpi(fake, monkeypatch, config, cpus, skips_acpi):
    monkeypatch.setattr(boot, "staged_root", lambda _: None)
    monkeypatch.setattr(boot, "qemu_command", lambda kernel, root, arguments, script: arguments)
    spec = boot.MachineSpec("kvm", (f"nr_cpus={cpus}",))
    assert ("acpi=noirq" in boot.boot_command(replace(fake, config=config), spec)) == skips_acpi


def test_only_known_options_of_virtme_are_passed_on():
    root = "-fsdev local,id=a,path=/r,readonly=on -device virtio-9p-pci,fsdev=a,mount_tag=/dev/root"
    others = (
        "-fsdev local,id=b,path=/home -device virtio-9p-pci,fsdev=b,mount_tag=virtme.cache",
        "-fsdev local,id=c,path=/,readonly=on -virtfs local,path=/,mount_tag=c -snapshot",
        "-netdev user,id=n -device virtio-net-pci,netdev=n -net user",
    )
    words = " ".join([*others, root, "-no-reboot -net none"]).split()
    assert known_options(words) == f"{root} -no-reboot -net none".split()


@pytest.mark.parametrize(
    ("release", "config", "package"),
    [
        ("6.11.4-301.fc41.x86_64", {}, "kernel-modules-extra-6.11.4-301.fc41.x86_64"),
        ("6.8.0-31-generic", {"VERSION_SIGNATURE": "U"}, "linux-modules-extra-6.8.0-31-generic"),
        ("6.12.0", {}, "make modules"),
    ],
)
def test_missing_module_names_its_package(fake, release, config, package):
    error = missing_module(replace(fake, release=release, config=config), "X", "sch_netem")
    assert package in str(error)


def program_for(level, path, code="int main(void) { return 0; }"):
    path.parent.mkdir(parents=True, exist_ok=True)
    build = ["gcc", f"-Wl,-z,x86-64-{level}", "-x", "c", "-o", path, "-"]
    subprocess.run(build, input=code, text=True, check=True)


def test_guest_cpu_is_as_new_as_the_hosts_programs_need(tmp_path):
    write(tmp_path, {"usr/bin/script": "#!/bin/sh\n"})
    shutil.copy("/bin/true", tmp_path / "usr/bin")
    assert needed_cpu_features(tmp_path) == ""
    program_for("v2", tmp_path / "usr/lib64/new")
    assert needed_cpu_features(tmp_path) == ",+ssse3,+sse4.1,+sse4.2,+popcnt"


@pytest.mark.slow
def test_own_kernel_runs_on_a_host_without_apt_that_is_built_for_v3(tmp_path, debian):
    """glibc's loader refuses a program whose level the CPU lacks."""
    code = '#include <unistd.h>\nint main(int n, char **v) { execv("/usr/bin/nft", v); }'
    program_for("v3", tmp_path / "bin/tcpdump", code)
    for program in Path("/usr/bin").iterdir():
        if not program.name.startswith(("apt", "dpkg", "tcpdump")):
            Path("bin", program.name).symlink_to(program)
    test = "def test_it(guest):\n    assert 'nftables' in guest.run('tcpdump', '--version')\n"
    write(tmp_path, {"test_mine.py": test})
    words = ("--kernel", debian.image, "--accel", "tcg", "test_mine.py", ONE_TEST)
    assert zcbed("run", *words, env={**os.environ, "PATH": str(tmp_path / "bin")}).returncode == 0
