"""A guest that does not come up is one failure, whatever the number of tests."""

import shutil

import pytest
from commands import ONE_TEST, outcomes, results, with_stand_in, zcbed

from zcbed.errors import ZcbedError
from zcbed.guest.boot import Boot, MachineSpec
from zcbed.guest.patience import Patience
from zcbed.report.runset import load_run

MANY_TESTS = ("--topology", "virtio", "--topology", "veth", "paths")


def test_kernel_that_cannot_mount_its_root_fails_once(tmp_path, debian):
    done = zcbed("run", "--append", "rdinit=/nowhere", "--out", "out", *MANY_TESTS)
    (failed,) = results("out").values()
    assert (done.returncode, failed.outcome) == (1, "fail")
    assert failed.message == "the kernel panicked during boot"
    assert "Unable to mount root fs" in done.stdout
    assert load_run(tmp_path / "out").selected >= 50


def test_qemu_that_exits_is_one_error_with_its_last_words(tmp_path, debian):
    real = shutil.which("qemu-system-x86_64")
    script = f'case "$*" in *-kernel*) echo out of memory; exit 1;; esac; exec {real} "$@"'
    environment = with_stand_in(tmp_path / "bin", "qemu-system-x86_64", script)
    done = zcbed("run", "--out", "out", *MANY_TESTS, env=environment)
    assert (done.returncode, list(outcomes("out").values())) == (2, ["error"])
    assert "QEMU exited before the guest was up" in done.stdout
    assert "out of memory" in done.stdout


def test_qemu_that_never_speaks_is_an_error_at_the_deadline(debian):
    stopped = MachineSpec("tcg", qemu_arguments=("-S",))
    with pytest.raises(ZcbedError, match=r"(?s)did not boot in 1 s.*the console is empty"):
        Boot(debian, stopped, Patience(0.01), None).finish()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("append", "status", "message"),
    [
        ("init=/nowhere", 1, "the kernel panicked during boot"),
        (" ".join(f"word{n}" for n in range(40)), 2, "--append has too many arguments"),
    ],
)
def test_boot_arguments_that_stop_the_boot(debian, append, status, message):
    done = zcbed("run", "--append", append, ONE_TEST)
    assert done.returncode == status
    assert message in done.stdout
