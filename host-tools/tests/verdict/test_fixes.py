"""The shipped fixes on Debian's latest source, with real builds and guests."""

from pathlib import Path

import findings
import pytest
from commands import results, zcbed

from zcbed.report.runset import load_run

pytestmark = pytest.mark.slow

SOURCE = ("--kernel", "debian-source:latest")
FIXED = [fault for fault in findings.described_faults() if fault.patch]


def functions_of(*faults):
    patterns = (test for fault in faults for entry in fault.entries for test in entry.tests)
    names = {pattern.partition("[")[0] for pattern in patterns}
    return {name for name in names if "*" not in name}


def selection(*faults):
    return "--slow", "-k", " or ".join(sorted(functions_of(*faults)))


def faults_in(directory):
    tests = load_run(Path(directory)).tests
    return {finding.known_fault for test in tests for finding in test.every_finding()}


@pytest.mark.parametrize("fault", FIXED, ids=lambda fault: fault.name)
def test_check_shows_that_a_patch_fixes_its_fault(fault):
    profile = ("--profile", "debug") if fault.entries[0].checker else ()
    patch = ("--patch", fault.patch_file)
    done = zcbed("check", *SOURCE, *profile, *patch, "--out", "out", *selection(fault))
    assert done.returncode == 0
    assert f"known ({fault.name}) -> pass" in " ".join(done.stdout.split())
    assert faults_in("out/patched") == set()


@pytest.mark.parametrize("profile", [(), ("--profile", "debug")], ids=["default", "debug"])
def test_all_together_pass_strictly(profile):
    options = ("--patch", "fixes", "--strict", "--jobs", "1", "--out", "out")
    assert zcbed("run", *SOURCE, *profile, *options, *selection(*FIXED)).returncode == 0
    passed = {name.partition("[")[0] for name, r in results("out").items() if r.outcome == "pass"}
    assert passed >= functions_of(*FIXED)


def test_all_together_break_nothing():
    assert zcbed("check", *SOURCE, "--patch", "fixes", "--out", "out").returncode == 0
    assert faults_in("out/patched").isdisjoint(fault.name for fault in FIXED)
