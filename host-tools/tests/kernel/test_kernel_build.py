"""Builds of a tiny tree, with the real git, make and gcc."""

import os
import re
import select
import shutil
from pathlib import Path

import pytest
from fake_kernels import (
    CORE,
    KCONFIG,
    RELEASE,
    bzimage,
    commit,
    diff,
    git,
    kernel,
    snapshot,
    start_build,
    write,
)

from zcbed.errors import ZcbedError
from zcbed.kernel.inventory import entries
from zcbed.kernel.model import BuildError, KernelRequest
from zcbed.kernel.resolve import resolve
from zcbed.kernel.series import base_request, series_steps


@pytest.fixture
def patch(tmp_path):
    return write(tmp_path, {"fix.diff": diff()}) / "fix.diff"


def compiled(cache):
    (log,) = cache.glob("workspaces/*/build.log")
    return sorted(re.findall(r"  CC +(\S+)", log.read_text()))


def has(found, symbol):
    return symbol.encode() + b"\0" in found.vmlinux.read_bytes()


def fragment(tmp_path, text):
    return (str(write(tmp_path, {"fragment": text}) / "fragment"),)


def test_patches_rebuild_only_what_differs(tree, patch, tmp_path, cache):
    base = kernel(tree)
    assert (base.release, base.commit) == (RELEASE, git(tree, "rev-parse", "HEAD").strip())
    assert list(base.modules) == ["sch_plug"]
    patched = kernel(tree, patch)
    assert (compiled(cache), patched.patches) == (["net/core.o"], ("fix.diff",))
    write(tmp_path, {"other.diff": diff("int line9 = 9;", "int second;", line=9)})
    other = kernel(tree, tmp_path / "other.diff")
    assert [has(found, "patched") for found in (base, patched, other)] == [False, True, False]
    assert has(other, "second")


def test_equal_content_is_one_kernel_with_each_requests_history(tree, patch):
    patched = kernel(tree, patch)
    head = commit(tree, "Fix", {"net/core.c": CORE.replace("line20 = 20", "patched")})
    said = []
    committed = kernel(tree, said=said)
    assert (committed.image, said) == (patched.image, [])
    assert (committed.commit, committed.patches) == (head, ())


def test_uncommitted_changes_count_and_the_tree_is_only_read(tree, patch, monkeypatch):
    first = git(tree, "rev-parse", "HEAD").strip()
    commit(tree, "Fix", {"net/core.c": CORE.replace("line20 = 20", "patched")})
    write(tree, {"net/Makefile": "obj-y := core.o new.o\n"})
    git(tree, "add", "net/Makefile")
    (tree / "net/other.c").unlink()
    write(tree, {"net/new.c": "int untracked;\n"})
    monkeypatch.setenv("GIT_INDEX_FILE", str(tree / ".git/index"))
    monkeypatch.setenv("KBUILD_OUTPUT", str(tree / "elsewhere"))
    before = snapshot(tree)
    dirty, old = kernel(tree), kernel(f"{tree}@HEAD~1", patch)
    assert snapshot(tree) == before
    assert has(dirty, "untracked") and dirty.commit.endswith("-dirty")
    assert has(old, "patched") and not has(old, "untracked") and old.commit == first
    write(tree, {"zcbed-out/results.json": "{}", "saved.mbox": ""})
    assert kernel(tree).image == dirty.image


def test_worktrees_share_a_workspace(tree, tmp_path, cache):
    kernel(tree)
    git(tree, "worktree", "add", "--detach", tmp_path / "linked")
    commit(tmp_path / "linked", "Change", {"net/other.c": "int linked;\n"})
    assert has(kernel(tmp_path / "linked"), "linked")
    assert compiled(cache) == ["net/other.o"]


def test_tree_without_git(tree, cache):
    shutil.rmtree(tree / ".git")
    write(tree, {".gitignore": "*.o\n/*\n"})
    first = kernel(tree)
    write(tree, {"net/stale.o": ""})
    assert (kernel(tree).image, first.commit) == (first.image, None)
    write(tree, {"net/other.c": "int edited;\n"})
    assert has(kernel(tree), "edited")
    assert compiled(cache) == ["net/other.o"]
    (tree / "net/other.c").unlink()
    (next(cache.glob("workspaces/*/obj/net/other.o"))).unlink()
    with pytest.raises(BuildError, match="No rule to make target"):
        kernel(tree)
    with pytest.raises(ZcbedError, match="not a git repository"):
        kernel(f"{tree}@HEAD")


@pytest.mark.parametrize("revision", ["nope", "", "--all", "HEAD:Makefile"])
def test_unknown_revision(tree, revision):
    with pytest.raises(ZcbedError, match=f"has no commit '{revision}'"):
        kernel(f"{tree}@{revision}")


def test_compile_error_shows_the_first_and_caches_nothing(tree, tmp_path, cache):
    write(tmp_path, {"bad.diff": diff(new="int a = first; int b = second;")})
    with pytest.raises(BuildError, match=r"net/core.c:20:\d+: error: .first") as caught:
        kernel(tree, tmp_path / "bad.diff")
    assert "error: ‘second" not in str(caught.value)  # noqa: RUF001
    assert not [path for path in cache.glob("kernels/*") if path.is_dir()]
    assert has(kernel(tree), "line20")
    assert "second" in Path(str(caught.value).split()[-1]).read_text()


def test_lost_options_stop_the_build_before_it_compiles(tree, tmp_path, cache):
    text = "CONFIG_EXTRAA=y\nCONFIG_NET_SCH_PLUG=y\n# CONFIG_NET_SCHED is not set\nCONFIG_TYPO=n\n"
    for _ in range(2):
        with pytest.raises(ZcbedError) as caught:
            kernel(tree, fragments=fragment(tmp_path, text))
        assert str(caught.value).splitlines()[1:] == [
            "  CONFIG_EXTRAA: requested y, got n (no such option; did you mean CONFIG_EXTRA?)",
            "  CONFIG_NET_SCH_PLUG: requested y, got n (a dependency is off)",
            "  CONFIG_TYPO: requested n, got n (no such option)",
        ]
    assert compiled(cache) == []


def test_shipped_option_may_only_be_lost_to_a_fragment(tree, tmp_path):
    said = []
    kernel(tree, fragments=fragment(tmp_path, "CONFIG_NET_SCHED=n\n"), said=said)
    assert "the fragments also lead to CONFIG_NET_SCH_PLUG=n" in said
    kernel(tree)
    write(tree, {"Kconfig": KCONFIG.replace("on NET_SCHED", "on EXTRA")})
    with pytest.raises(ZcbedError, match="CONFIG_NET_SCH_PLUG: requested y, got n"):
        kernel(tree)


def test_fragment_as_typed_applies_to_its_build_only(tree, tmp_path):
    clean = kernel(tree, fragments=fragment(tmp_path, "CONFIG_EXTRA=y\n"))
    assert clean.config["EXTRA"] == "y"
    typed = "\ufeff# Mine\r\n\r\n  config_extra = Y  # why\r\n"
    assert kernel(tree, fragments=fragment(tmp_path, typed)).image == clean.image
    assert "EXTRA" not in kernel(tree).config
    with pytest.raises(ZcbedError, match="fragment:2: expected CONFIG_NAME=value"):
        kernel(tree, fragments=fragment(tmp_path, "\nEXTRA on\n"))
    with pytest.raises(ZcbedError, match="did you mean 'debug'"):
        kernel(tree, profile="debgu")


def test_coverage_instruments_the_patched_file(tree, patch):
    found = kernel(tree, patch, coverage=True)
    assert found.changed_lines == {"net/core.c": (20,)}
    assert sorted(path.name for path in found.coverage.rglob("*.*")) == ["core.c", "core.gcno"]
    write(tree, {"net/other.c": "int other;\nint added;\n"})
    assert kernel(tree, coverage=True).changed_lines == {"net/other.c": (2,)}


def test_steps_of_a_series(tree, tmp_path):
    commit(tree, "net: één", {"net/other.c": "int one;\n"})
    commit(tree, "net: two", {"net/other.c": "int two;\n"})
    write(tmp_path, {"mbox": git(tree, "format-patch", "-2", "--stdout")})
    request = KernelRequest(f"{tree}@HEAD~2", (str(tmp_path / "mbox"),))
    steps = series_steps(request)
    first, second = (resolve(step.request, print) for step in steps)
    assert has(first, "one") and first.patches == (steps[0].title,) == ("net: één",)
    assert second == resolve(request, print)


def test_base_of_a_built_tree_has_the_patched_kernels_config(tree, patch):
    write(tree, {"arch/x86/boot/bzImage": bzimage("6.12.0-mine #1")})
    assert kernel(tree).release == "6.12.0-mine"
    base = resolve(base_request(KernelRequest(str(tree), (str(patch),))), print)
    assert base.config_hash == kernel(tree, patch).config_hash
    assert not has(base, "patched")


def test_concurrent_builds_get_their_own_kernels(tree, tmp_path):
    write(tmp_path, {name: diff(new=f"int {name};") for name in ("red", "green")})
    names = ("red", "green", "red")
    builds = [start_build(tree, tmp_path / name) for name in names]
    for name, build in zip(names, builds, strict=True):
        image = Path(build.communicate()[0].splitlines()[-1]).read_bytes()
        assert [colour for colour in ("red", "green") if f"\0{colour}\0".encode() in image] == [
            name
        ]


def test_killed_build_leaves_no_process_and_no_broken_object(tree, patch, tmp_path, cache):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    # Half an object, which make is told to keep, as it would if it were killed outright too.
    stall = f"if [ -e {tmp_path}/stall ]; then echo half > $2; exec sleep 600 > {fifo}; fi"
    makefile = "obj-y := core.o other.o\n.PRECIOUS: $(out)/%.o\n"
    commit(tree, "Stall", {"scripts/before-cc": stall, "net/Makefile": makefile})
    kernel(tree)
    write(tmp_path, {"stall": ""})
    with start_build(tree, patch) as build, fifo.open() as compiler:
        (workspace,) = (entry for entry in entries() if entry.name.startswith("workspaces/"))
        assert not workspace.remove()
        build.kill()
        assert select.select([compiler], [], [], 30)[0], "the compiler outlived the run"
    (tmp_path / "stall").unlink()
    assert has(kernel(tree, patch), "patched")
    assert compiled(cache) == ["net/core.o"]
