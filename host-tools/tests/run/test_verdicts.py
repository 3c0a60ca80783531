"""What goes wrong in a real guest is charged to one test, and reported in every output."""

import shlex
import shutil
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest
from commands import ONE_TEST, outcomes, results, zcbed
from fake_kernels import write
from scapy.utils import RawPcapReader

from zcbed.report.runset import load_run

WRONG_TOPOLOGY = """\
description = "virtio-net, wrongly said to copy"
[nic]
[[expect]]
result = "copied"
reason = "A mistaken belief."
"""
CELL = "[virtio-udp-ipv4]"


class Rough(NamedTuple):
    out: Path
    status: int
    terminal: str

    def result(self, name):
        return results(self.out)[f"test_{name}{CELL}"]


@pytest.fixture(scope="module")
def rough(tmp_path_factory, debian):
    home = write(tmp_path_factory.mktemp("a user's home"), {"out/notes.txt": "mine"})
    shutil.copy(Path(__file__).with_name("data") / "rough_tests.py", home / "test_rough.py")
    words = ("--append", "unknown_word zcbed.mark=1", "--out", "out", "test_rough.py")
    done = zcbed("run", *words, cwd=home)
    return Rough(home / "out", done.returncode, done.stdout)


def test_each_mishap_costs_one_test(rough):
    assert {name[5:].removesuffix(CELL): how for name, how in outcomes(rough.out).items()} == {
        "boot_arguments": "pass",
        "wrong_expectation": "fail",
        "after_the_failure": "pass",
        "id_that_never_completes": "fail",
        "missing_feature": "skip",
        "mistake_in_the_test": "error",
        "crash": "fail",
        "after_the_crash": "pass",
        "warning": "fail",
        "after_the_warning": "pass",
        "hang": "fail",
        "after_the_hang": "pass",
    }
    assert rough.status == 1


def test_only_a_sick_guest_is_replaced(rough):
    names = ("wrong_expectation", "crash", "warning", "hang")
    logs = [rough.result(name).console for name in names]
    assert logs == ["console-1.log", "console-1.log", "console-2.log", "console-3.log"]
    assert len(list(rough.out.glob("console-*.log"))) == 4


def test_failures_carry_the_kernels_words(rough):
    assert "sysrq triggered crash" in rough.result("crash").splat
    assert "sysrq_handle_crash" in (rough.out / "console-1.log").read_text()
    assert rough.result("warning").splat.startswith("WARNING:")
    assert "the guest hangs" in rough.result("hang").message
    assert "CONFIG_NO_SUCH_OPTION" in rough.result("missing_feature").message
    assert "no_such_method" in rough.result("mistake_in_the_test").message


def test_terminal_states_promise_event_and_command(rough):
    assert "promise:  The NIC <copies> & says so." in rough.terminal
    assert "happened: assert [[0, 0] zerocopy] == [[0, 0] copied]" in rough.terminal
    assert f"repeat:   {rough.result('wrong_expectation').repeat}" in rough.terminal
    assert "virtio    5 pass, 5 FAIL, 1 skip, 1 ERROR" in rough.terminal


def test_repeat_command_selects_that_test(rough):
    failed = rough.result("wrong_expectation")
    _, *words = shlex.split(failed.repeat)
    assert "unknown_word zcbed.mark=1" in words
    assert zcbed(*words, "--list", cwd=rough.out.parent).stdout.split() == [failed.id]


def test_output_files(rough):
    suite = ElementTree.parse(rough.out / "junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["12", "5", "1"]
    assert (rough.out / "results.ktap").read_text().count("\nnot ok ") == 6
    with RawPcapReader(str(rough.out / rough.result("wrong_expectation").pcap)) as capture:
        assert any(frame.endswith(b"a payload to look for") for frame, _ in capture)
    run = load_run(rough.out)
    assert run.machine.network == "virtio-net on bridged taps"
    written = {"results.json", "junit.xml", "results.ktap", *run.files}
    written |= {"report.html", "summary.md", "nipa.json", "kcidb.json"}
    assert {file.name for file in rough.out.iterdir()} == {*written, "notes.txt"}
    assert (rough.out / "notes.txt").read_text() == "mine"


def test_wrong_topology_fails_the_shipped_suite_and_x_stops_it(tmp_path, debian):
    write(tmp_path, {"wrong.toml": WRONG_TOPOLOGY})
    done = zcbed("run", "--topology", "wrong.toml", "-x", "--out", "out", ONE_TEST.split("::")[0])
    (failed,) = results("out").values()
    assert (done.returncode, failed.outcome) == (1, "fail")
    assert "A mistaken belief." in failed.message
    assert f"--topology {tmp_path}/wrong.toml" in failed.repeat
    assert done.stdout.endswith("FAIL: 1 FAIL\n")
