"""A known fault excuses its own symptom, in its own tests, on its own kernels."""

from pathlib import Path

import pytest
from commands import outcomes, refusal, results, zcbed
from fake_kernels import write

from zcbed.errors import ZcbedError
from zcbed.report.finding import Finding
from zcbed.report.known_faults import FaultFile, KnownFaults
from zcbed.report.model import Result
from zcbed.schema import load_toml

FAULT = """\
[[fault]]
name = "{name}"
kernels = {kernels}
tests = "{tests}"
symptom = '{symptom}'
reason = "Nobody has fixed it."
"""
# These boot nothing, and are judged as any test is.
TESTS = """\
from zcbed.errors import KernelFailure

def broken():
    raise KernelFailure("ids completed twice")

def test_shows(kernel):
    assert not kernel, "the id is lost"

def test_shows_something_else(kernel):
    assert broken(), "the id is lost"

def test_fixed(kernel):
    assert kernel
"""
SHIPPED_TEST = "test_ee_code_follows_the_path"


def fault(name="lost-id", kernels='"6.12"', tests="test_shows*", symptom="the id is lost"):
    return FAULT.format(name=name, kernels=kernels, tests=tests, symptom=symptom)


def load(text):
    Path("faults.toml").write_text(text)
    return KnownFaults([Path("faults.toml")])


def excused(faults, version=(6, 12, 3), test="a/test_b.py::test_shows[veth-tcp]", **fields):
    failure = Finding(kind="check", **{"message": "the id is lost", **fields})
    return faults.excuse(version, test, failure) == "lost-id"


@pytest.fixture
def run_with_faults(tmp_path, debian):
    faults = fault() + fault(name="old-news", tests="test_fixed")
    write(tmp_path, {"test_mine.py": TESTS, "faults.toml": faults})
    return lambda *words: zcbed("run", "--known-faults", "faults.toml", "--out", "out", *words)


def test_known_fault_passes_the_run_and_one_that_is_gone_is_reported(run_with_faults):
    done = run_with_faults("test_mine.py", "-k", "not else")
    assert (done.returncode, outcomes("out")) == (0, {"test_shows": "known", "test_fixed": "pass"})
    assert "known fault: lost-id (1)" in done.stdout
    assert "note: the known fault 'old-news' no longer shows" in done.stdout
    assert "'lost-id' no longer shows" not in done.stdout


def test_another_symptom_in_the_same_statement_fails(run_with_faults):
    done = run_with_faults("test_mine.py::test_shows_something_else")
    assert (done.returncode, outcomes("out")) == (1, {"test_shows_something_else": "fail"})


def test_strict_makes_it_a_failure_that_keeps_its_name(run_with_faults):
    assert run_with_faults("--strict", "test_mine.py::test_shows").returncode == 1
    result = results("out")["test_shows"]
    assert (result.outcome, result.known_fault) == ("fail", "lost-id")


def test_warning_is_not_excused_by_the_tests_own_symptom():
    assert not excused(load(fault()), report="WARNING: CPU: 0 at skb_release_data")
    assert excused(load(fault(symptom="skb_release_data")), report="WARNING: at skb_release_data")


def test_symptom_that_takes_for_ever_is_named():
    with pytest.raises(ZcbedError, match="fault 'lost-id': the symptom takes more than 1 s"):
        excused(load(fault(symptom=r"(\w+\s?)+: lost$")), message="word" * 18)


@pytest.mark.parametrize(
    ("kernels", "inside", "outside"),
    [
        ('"6.1"', [(6, 1, 0), (6, 1, 195)], [(6, 10, 0), (6, 12, 1), (5, 1, 0)]),
        ('"6.1.y, <6.1.100"', [(6, 1, 99)], [(6, 1, 100), (5, 10, 1)]),
        ('["5.10", ">= 7.3"]', [(5, 10, 223), (7, 3, 0), (8, 0, 0)], [(5, 1, 0), (7, 2, 9)]),
        ('"<=6.1"', [(6, 1, 195), (5, 10, 0)], [(6, 2, 0)]),
        ('">6.1"', [(6, 2, 0)], [(6, 1, 195)]),
        ('"v6.12.3"', [(6, 12, 3)], [(6, 12, 30)]),
    ],
)
def test_kernel_ranges(kernels, inside, outside):
    faults = load(fault(kernels=kernels))
    assert [version for version in inside + outside if excused(faults, version)] == inside


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("test_shows", True),
        ("test_b.py::test_shows[veth-tcp]", True),
        ("test_shows[*-tcp]", True),
        ("a/test_b.py::*", True),
        ("test_show", False),
        ("shows", False),
        ("test_shows[*-udp]", False),
    ],
)
def test_test_patterns(pattern, matches):
    assert excused(load(fault(tests=pattern))) == matches


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (fault() + "[[fault]\n", "not valid TOML: .*line 7"),
        (fault() + fault().replace("symptom", "symtom"), "fault #2: .*did you mean 'symptom'"),
        (fault().replace("reason", "#"), "fault #1.reason: Field required"),
        (fault(kernels="5.10"), "fault #1.kernels: put a version in quotes"),
        (fault(kernels='"newest"'), "'newest' is not like"),
        (fault(kernels="[]"), "fault #1.kernels"),
        (fault(symptom="lost ("), "fault #1.symptom: not a regular expression"),
        (fault(symptom="lost|"), "it matches any failure"),
        (fault(symptom=".+"), "it matches any failure"),
        ("version = 2\n" + fault(), "reads version 1"),
        ("#" * (1 << 21), "larger than the limit"),
    ],
    ids=lambda value: value[-30:],
)
def test_broken_file_says_where(text, message):
    with pytest.raises(ZcbedError, match=f"^faults.toml: .*{message}"):
        load(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[fault", "faults.toml: not valid TOML"),
        (
            fault(tests="test_ee_code_folows_the_path"),
            f"faults.toml: fault 'lost-id': unknown test 'test_ee_code_folows_the_path'; "
            f"did you mean '{SHIPPED_TEST}'?",
        ),
        (fault(tests=f"{SHIPPED_TEST}[vetj-*]"), "fault 'lost-id': no cell of the test matches"),
    ],
    ids=["broken", "no such test", "no such cell"],
)
def test_run_refuses_the_file(text, message):
    Path("faults.toml").write_text(text)
    assert message in refusal("run", "--known-faults", "faults.toml", "paths/test_copied_flag.py")


@pytest.mark.parametrize(("more", "unsafe"), [("", False), ("memory_safety = true", True)])
def test_memory_safety_is_optional(tmp_path, more, unsafe):
    write(tmp_path, {"mine.toml": fault() + more})
    assert load_toml(tmp_path / "mine.toml", FaultFile).fault[0].memory_safety is unsafe


@pytest.mark.parametrize(("more", "notes"), [("", 1), ('checker = "lockdep"', 0)])
def test_a_fault_that_needs_a_checker_is_not_missed(tmp_path, more, notes):
    write(tmp_path, {"mine.toml": fault() + more})
    passed = [Result(id="test_mine.py::test_shows", outcome="pass")]
    assert len(KnownFaults([tmp_path / "mine.toml"]).vanished((6, 12, 0), passed)) == notes


@pytest.mark.parametrize("address", ["", "[<ffffffff81000000>] "])
def test_a_stale_frame_is_no_symptom(address):
    faults = load(fault(symptom="^WARNING(?s:.*)tun_get_user"))
    report = "WARNING: CPU: 0\nCall Trace:\n {}tun_get_user+0x1/0x9\n vfs_write+0x1/0x9"
    assert excused(faults, report=report.format(address))
    assert not excused(faults, report=report.format(f"{address}? "))
