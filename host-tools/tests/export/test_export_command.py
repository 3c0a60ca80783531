"""`zcbed export` in real guests."""

import re
import subprocess
from pathlib import Path

import pytest
from commands import zcbed

USERS = str(Path(__file__).with_name("users_tests.py"))
EMPTY_SEND = "contract/test_failed_sends.py::test_empty_datagram_uses_no_id[virtio-udp-ipv4]"
RECVERR = "contract/test_notifications.py::test_clearing_recverr_keeps_notifications"


def main_of(directory):
    return (Path(directory) / "repro.c").read_text().partition("int main(void)")[2]


def refusal_of(*words):
    done = zcbed("export", *words, "--out", "out")
    assert done.returncode == 2
    assert not Path("out").exists()
    return done.stderr.splitlines()[-1]


def test_a_known_fault_becomes_a_short_program_on_a_dummy_device():
    Path("out").mkdir()
    Path("out/repro.c").write_text("the user's own")
    done = zcbed("export", EMPTY_SEND, "--out", "out")
    assert done.returncode == 0
    assert re.match(r"KTAP version 1\n1\.\.1\n(# .*\n)+not ok 1 test_empty_datagram", done.stdout)
    assert "It has not been seen to pass" in done.stdout
    assert Path("out/repro.c.~1~").read_text() == "the user's own"
    assert " * An empty datagram uses no id" in Path("out/repro.c").read_text()
    assert "send(sender, buf3, 0, MSG_ZEROCOPY | MSG_DONTWAIT)" in main_of("out")
    assert "if (!eventually(completion(sender, 1).times == 0))" in main_of("out")
    assert "link add eth0 type dummy" in Path("out/run.sh").read_text()
    subprocess.run(["sh", "-n", "out/run.sh"], check=True)


@pytest.mark.parametrize(
    ("test", "reason"),
    [
        ("test_passes", "passes on this kernel"),
        ("test_reads_the_wire", "needs the host's view of the wire"),
        pytest.param("test_stalls_the_tap", "needs a stalled tap", marks=pytest.mark.slow),
        ("test_fails_by_itself", "cannot trace to an answer of the kernel"),
    ],
)
def test_what_no_program_can_carry_is_refused(test, reason):
    assert reason in refusal_of(f"{USERS}::{test}")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ((), "name a test"),
        (("nowhere.py",), "there is no test file"),
        ((EMPTY_SEND, "--sound", "nowhere"), "nowhere"),
    ],
)
def test_bad_input_boots_nothing(words, reason):
    assert reason in refusal_of(*words)


@pytest.mark.slow
def test_a_fault_of_memory_safety_gets_no_program():
    assert "memory safety" in refusal_of("-k", "shorter_than_the_prefix and not macvtap")


@pytest.mark.slow
def test_a_check_of_bytes_keeps_the_nic_and_the_users_text_stays_text():
    done = zcbed("export", f"{USERS}::test_wants_a_copy_from_a_nic", "--out", "out")
    assert done.returncode == 0
    assert '# repro: 100%s of `it` @buf1 */ "changed" \\\n' in done.stdout
    assert "expected byte_received(accepted, 0) == 65, got 66" in done.stdout
    assert "run.sh SENDER_NIC PEER_NIC" in done.stdout


@pytest.mark.slow
def test_a_sound_kernel_must_pass():
    assert zcbed("export", EMPTY_SEND, "--sound", "debian:6.1", "--out", "out").returncode == 2
    assert not Path("out").exists()


@pytest.mark.slow
def test_run_sh_builds_the_shrunk_program_and_tells_the_kernels_apart(tmp_path):
    kernels = ("--kernel", "debian:6.1", "--sound", "debian:6.12")
    done = zcbed("export", RECVERR, "-k", "udp and ipv4", *kernels, "--out", "out")
    assert (done.returncode, "It passes on Linux 6.12" in done.stdout) == (0, True)
    assert "SO_SNDBUFFORCE" not in main_of("out")
    for series, status, line in (("6.1", 1, "\nnot ok 1 "), ("6.12", 0, "\nok 1 ")):
        done = zcbed("shell", "--kernel", f"debian:{series}", "--", tmp_path / "out/run.sh")
        assert (done.returncode, line in done.stdout) == (status, True)
    done = zcbed("shell", "--", "env", "CC=false", tmp_path / "out/run.sh")
    assert (done.returncode, "# SKIP repro.c does not build" in done.stdout) == (4, True)
