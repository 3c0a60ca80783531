"""In real guests, no known fault hides another bug, and nothing but the kernel gives status 1."""

import shutil
from pathlib import Path

import pytest
from commands import BIN, finish, outcomes, results, start, zcbed
from fake_kernels import write

CELL = "[virtio-udp-ipv4]"
SYMPTOMS = {
    "value": r"^the NIC copies\nassert \[\[0, 0\] zerocopy\] ==",
    "leak": "^the kernel leaks references to 1 of",
    "splat": "^WARNING(?s:.*)default_affinity_write",
}
FAULTS = "".join(
    f"[[fault]]\nname = '{name}'\nkernels = '6.12'\ntests = 'test_{name}_*'\n"
    f"symptom = '{symptom}'\nreason = 'It is planted.'\n"
    for name, symptom in SYMPTOMS.items()
)
OUTSIDE = """\
import os, signal, pytest
from zcbed.testing import on

pytestmark = on("loopback", protocol="udp", family="ipv4")

def test_hold_is_left(flow):
    flow.path.held().__enter__()
    flow.send(1000)

@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGSTOP"])
def test_qemu_gets(flow, name, monkeypatch):
    monkeypatch.setattr(flow.guest.patience, "hang_seconds", 3)
    os.kill(flow.guest.qemu._process.pid, signal.Signals[name])
    while True:
        flow.path.barrier()
"""


@pytest.fixture
def run_hiding(tmp_path, debian):
    shutil.copy(Path(__file__).with_name("data") / "hiding_tests.py", "test_hiding.py")
    write(tmp_path, {"faults.toml": FAULTS})
    words = ("run", "--known-faults", "faults.toml", "--out", "out", "test_hiding.py", "-k")
    return lambda keyword: zcbed(*words, keyword)


def found():
    return {
        name[5:].removesuffix(CELL): [
            (finding.kind, finding.known_fault) for finding in result.findings
        ]
        for name, result in results("out").items()
    }


def test_a_known_fault_by_itself_passes(run_hiding):
    assert run_hiding("alone").returncode == 0
    assert found() == {
        "value_alone": [("check", "value")],
        "value_alone_with_all_left_in_place": [("check", "value")],
        "leak_alone": [("leak", "leak")],
        "splat_alone": [("splat", "splat")],
    }


def test_whatever_stands_beside_one_fails(run_hiding):
    assert run_hiding("not alone").returncode == 1
    assert set(outcomes("out").values()) == {"fail"}
    assert found() == {
        "value_that_is_another": [("check", None)],
        "value_and_a_later_check": [("check", "value"), ("check", None)],
        "value_and_a_lost_notification": [("check", "value"), ("ledger", None)],
        "leak_and_another": [("ledger", None), ("leak", "leak")],
        "splat_and_another": [("splat", "splat"), ("splat", None)],
        "splat_and_a_panic": [("splat", "splat"), ("crash", None)],
    }
    place = results("out")[f"test_value_and_a_later_check{CELL}"].findings[0].place
    assert "check.equal(sent(flow)" in place


def test_neither_a_forgotten_hold_nor_a_signal_to_qemu_blames_the_kernel(tmp_path, debian):
    write(tmp_path, {"test_mine.py": OUTSIDE})
    assert zcbed("run", "--out", "out", "test_mine.py").returncode == 2
    assert [(result.outcome, result.message) for result in results("out").values()] == [
        ("pass", ""),
        ("error", "QEMU was ended by SIGKILL"),
        ("error", "QEMU was ended by SIGTERM"),
        ("error", "QEMU was stopped by SIGSTOP or a debugger"),
    ]


@pytest.mark.parametrize(("first", "outcome", "status"), [(False, "fail", 1), (True, "pass", 2)])
def test_a_test_that_exits_loses_no_result(tmp_path, debian, first, outcome, status):
    tests = f"import os\ndef test_a(kernel): assert {first}\ndef test_b(kernel): os._exit(0)\n"
    write(tmp_path, {"test_mine.py": tests})
    assert zcbed("run", "--out", "out", "test_mine.py").returncode == status
    assert outcomes("out") == {"test_a": outcome, "test_b": "error"}


def test_a_directory_that_fills_up_gives_one_line(tmp_path, debian):
    write(
        tmp_path,
        {"test_mine.py": "def test_a(guest): guest.write('/dev/kmsg', '<0>' + 'x' * 99)\n"},
    )
    Path("out").mkdir()
    script = 'mount -t tmpfs -o size=4k full out && head -c 4096 /dev/zero >out/full && exec "$@"'
    inside = ("unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh")
    done = finish(start(*inside, BIN / "zcbed", "run", "--out", "out", "test_mine.py"))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "No space left" in done.stderr and "PASS" not in done.stdout
