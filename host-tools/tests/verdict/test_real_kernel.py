"""The whole workflow on Debian's sources, with real builds and guests.

`pytest -s` shows the output that docs/patches.md quotes.
"""

import os
import re
import subprocess
import sys

import planted
import pytest
from fake_kernels import git, write

from zcbed.engine.local import carry_out
from zcbed.engine.plan import Plan
from zcbed.kernel.inventory import entries
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve
from zcbed.kernel.vmlinux import Vmlinux
from zcbed.options import SuiteOptions
from zcbed.plugin.mapper import Mapper
from zcbed.report.runset import load_run
from zcbed.verdict.code_map import CodeMap

pytestmark = pytest.mark.slow

SOURCE = ("--kernel", f"debian-source:{planted.SERIES}")
TESTS = ("--topology", "loopback", "paths/test_copied_flag.py")
SELFTESTS = "tools/testing/selftests/net"
ALSO_LATEST = (planted.SERIES, "latest")


@pytest.fixture
def zcbed(tmp_path):
    def call(*words):
        done = subprocess.run(
            [sys.executable, "-m", "zcbed", *map(str, words)],
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print("$ zcbed", *words, f"\n{done.stdout}")
        return done.returncode, done.stdout

    return call


def as_diff(edit):
    return edit.diff()


def as_mbox(edit):
    """As a mail client saves a thread."""
    mails = [("0/1] A cover letter", ""), (f"1/1] {edit.subject}", f"---\n{edit.diff()}")]
    return "".join(
        f"From zcbed@example.invalid Thu Jan  1 00:00:00 1970\nSubject: [PATCH net {subject}\n\n"
        f"Why.\n{body}-- \nA signature\n\n"
        for subject, body in reversed(mails)
    ).replace("\n", "\r\n")


@pytest.mark.parametrize("form", [as_diff, as_mbox])
def test_check_blames_a_breaking_patch(zcbed, tmp_path, form):
    write(tmp_path, {"copy.patch": form(planted.HIDDEN_COPY)})
    status, text = zcbed("check", *SOURCE, "--patch", "copy.patch", "--out", "out", *TESTS)
    assert status == 1
    assert "Regressed, confirmed by a repeat" in text
    base, patched = (load_run(tmp_path / "out" / name) for name in ("base", "patched"))
    assert (set(base.counts()), set(patched.counts())) == ({"pass"}, {"fail"})
    assert base.kernel.config_hash == patched.kernel.config_hash
    assert (len(base.kernel.patches), len(patched.kernel.patches)) == (0, 1)
    assert zcbed("compare", "out/patched", "out/base")[1].count("fail -> pass") == 1


@pytest.mark.parametrize("form", [as_diff, as_mbox])
def test_check_clears_a_comment(zcbed, tmp_path, form):
    write(tmp_path, {"comment.patch": form(planted.COMMENT)})
    status, text = zcbed("check", *SOURCE, "--patch", "comment.patch", *TESTS)
    assert status == 0
    assert "Verdict:  no regression\n" in text


def test_quick_runs_what_reaches_a_patch_and_needs_no_sound_cache(zcbed, tmp_path):
    write(tmp_path, {"leak.patch": planted.LEAK.diff(), "copy.patch": planted.HIDDEN_COPY.diff()})
    quick = ("check", "--quick", *SOURCE, "--accel", "tcg", *TESTS, "--out", "out", "--patch")
    status, text = zcbed(*quick, "leak.patch")  # Only kmemleak would see it.
    assert status == 0
    assert "4 of 8 tests reach ipv6_recv_error(); 4 left out" in " ".join(text.split())
    assert {test.family for test in load_run(tmp_path / "out/patched").tests} == {"ipv6"}

    status, text = zcbed(*quick, "copy.patch")
    assert (status, "remembering the base" in text, "mapping" in text) == (1, True, False)
    assert len(load_run(tmp_path / "out/patched").tests) == 1

    stored = max(entries("bases"), key=lambda entry: entry.last_used).path / "map"
    stored.write_bytes(stored.read_bytes()[:-100])
    status, text = zcbed(*quick, "copy.patch")
    assert (status, "is damaged" in text, "mapping" in text) == (1, True, True)


def test_quick_does_not_pass_a_patch_that_no_test_reaches(zcbed, tmp_path):
    write(tmp_path, {"leak.patch": planted.LEAK.diff()})
    status, text = zcbed("check", "--quick", *SOURCE, "--patch", "leak.patch", *TESTS, "-k", "ipv4")
    assert status == 2
    assert "Verdict:  NO VERDICT: no test reaches the patch\n" in text


def test_the_map_charges_a_test_with_its_path_and_its_boot(tmp_path):
    kernel = resolve(KernelRequest(SOURCE[1]), print)
    vmlinux, executed = Vmlinux(kernel.vmlinux), {}
    options = SuiteOptions(KernelRequest(SOURCE[1]), ("loopback", "veth"))
    plan = Plan(options, "udp and ipv4", TESTS[2:], plugins=(Mapper(vmlinux.text),))
    carry_out(plan, print, lambda _, entry: executed.setdefault(entry.result.id, entry.executed))
    code_map = CodeMap.of(vmlinux.text, executed)

    def reaching(function):
        return code_map.reaching([vmlinux.span((function.encode(), 0))])

    on_veth = {test for test in executed if "[veth" in test}
    assert (len(executed), len(on_veth)) == (4, 2)
    assert reaching("veth_xmit") == reaching("veth_newlink") == on_veth
    assert reaching("pci_device_probe") == reaching("udp_sendmsg") == set(executed)
    assert reaching("rds_sendmsg") == set()


@pytest.mark.parametrize("series", ALSO_LATEST)
def test_coverage_names_an_unreachable_line(zcbed, tmp_path, series):
    edit, statement = planted.UNREACHABLE_LINE, "return ERR_PTR(-E2BIG);"
    write(tmp_path, {"limit.patch": edit.diff(series)})
    kernel = ("--kernel", f"debian-source:{series}", "--patch", "limit.patch")
    status, text = zcbed("run", *kernel, "--coverage", *TESTS)
    assert status == 0
    assert "Coverage of the patch: 1 of 2 lines reached" in text
    assert f"missed {edit.place_of(statement, series)}: {statement}" in text


def test_debug_profile_passes_unpatched(zcbed, tmp_path):
    assert zcbed("run", *SOURCE, "--profile", "debug", "--out", "out", *TESTS)[0] == 0
    assert load_run(tmp_path / "out").notes == []


def test_debug_profile_shows_the_lines_of_a_use_after_free_and_a_leak(zcbed, tmp_path):
    freed, leak = planted.USE_AFTER_FREE, planted.LEAK
    write(tmp_path, {"errors.patch": freed.diff() + leak.diff()})
    kernel = (*SOURCE, "--profile", "debug", "--patch", "errors.patch")
    assert zcbed("run", *kernel, "--out", "out", *TESTS, "-k", "udp and one")[0] == 1
    splats = {test.family: test.splat for test in load_run(tmp_path / "out").tests}
    headline = splats["ipv4"].splitlines()[0]
    assert "use-after-free in ip_recv_error" in headline
    assert freed.place_of("if (skb->len > len)") in headline
    assert splats["ipv6"].startswith("unreferenced object")
    assert leak.place_of("kmemdup(&errhdr") in splats["ipv6"]


def test_the_kernels_own_selftest_runs_in_the_shell(zcbed, tmp_path):
    write(tmp_path, {"msg_zerocopy.c": planted.original(f"{SELFTESTS}/msg_zerocopy.c")})
    subprocess.run(["gcc", "-O2", "-o", "msg_zerocopy", "msg_zerocopy.c"], cwd=tmp_path, check=True)
    # msg_zerocopy.sh gives its receiver 0.2 s to start, which an emulated guest can miss.
    script = """
        ip netns exec peer ./msg_zerocopy -4 -t 2 -D 192.0.2.2 -r tcp &
        until ip netns exec peer ss -Htln | grep -q :8000; do kill -0 $! || exit; done
        ./msg_zerocopy -4 -t 1 -D 192.0.2.2 -z tcp && wait $!
    """
    status, text = zcbed("shell", *SOURCE, "--", "sh", "-c", script)
    assert status == 0
    assert re.search(r"tx=[1-9].* txc=[1-9]\d* zc=y", text)


@pytest.fixture(scope="module", params=ALSO_LATEST)
def users_tree(request):
    tree = planted.users_tree(request.param)
    before = file_times(tree)
    yield tree
    assert file_times(tree) == before


def file_times(tree):
    paths = (os.path.join(top, name) for top, *kinds in os.walk(tree) for k in kinds for name in k)
    return {path: os.lstat(path).st_ctime_ns for path in paths}


def test_bisect_finds_the_fault_among_eight_commits(zcbed, users_tree):
    status, text = zcbed("bisect", "--kernel", users_tree, "--good", "HEAD~8", *TESTS)
    culprit = git(users_tree, "rev-parse", "--short=12", "HEAD~2").strip()
    assert status == 0
    assert f'The first bad commit is {culprit} ("{planted.HIDDEN_COPY.subject}")' in text
    assert "is skipped: the kernel does not build" in text


def test_an_uncommitted_fix_counts(zcbed, users_tree, tmp_path):
    assert zcbed("run", "--kernel", users_tree, "--out", "out", *TESTS)[0] == 0
    assert load_run(tmp_path / "out").kernel.commit.endswith("-dirty")
