"""The patches in vm/patches/fixes/: their form, and the sources that they are for."""

import subprocess

import pytest
from commands import refusal
from fake_kernels import commit, kernel

from zcbed.errors import ZcbedError
from zcbed.kernel.apply import apply_patches
from zcbed.kernel.patches import read_series
from zcbed.kernel.source import debian_tree
from zcbed.resources import data_path

FILES = sorted(data_path("vm/patches/fixes").glob("*.patch"))
NEEDS_LATEST = "the series fixes needs --kernel debian-source:latest"


def test_name_gives_every_patch():
    assert len(FILES) >= 8
    assert [patch.origin for patch in read_series(["fixes"])] == FILES


def test_each_names_its_tool_and_leaves_the_sign_off_to_its_sender():
    for file in FILES:
        assert "\nAssisted-by: LLM" in file.read_text()
        assert "Signed-off-by" not in file.read_text()


@pytest.mark.parametrize("spec", ["debian:latest", "debian-source:6.12"])
def test_wrong_debian_kernel_names_the_base(spec):
    assert NEEDS_LATEST in refusal("build", "--kernel", spec, "--patch", "fixes")


def test_of_two_series_the_one_that_does_not_fit_is_named():
    both = ("--patch", "fixes", "--patch", "splice-pair")
    assert NEEDS_LATEST in refusal("build", "--kernel", "debian-source:6.12", *both)
    both = ("--patch", "fixes", "--patch", "faults")
    message = refusal("build", "--kernel", "debian-source:latest", *both)
    assert "the series faults needs --kernel debian-source:6.12" in message


@pytest.mark.parametrize(
    ("major", "minor", "misfit"),
    [
        (6, 12, "is not Linux 7.3 or later"),
        (7, 2, "is not Linux 7.3 or later"),
        (7, 3, "does not apply"),
        (8, 0, "does not apply"),
    ],
)
def test_wrong_tree_names_the_base(tree, major, minor, misfit):
    makefile = f"VERSION = {major}\nPATCHLEVEL = {minor}\n" + (tree / "Makefile").read_text()
    commit(tree, "Version", {"Makefile": makefile})
    with pytest.raises(ZcbedError, match=f"{misfit}.*{NEEDS_LATEST}"):
        kernel(tree, "fixes")


@pytest.mark.slow
def test_they_apply_alone_and_together():
    source, patches = debian_tree("latest", print), read_series(["fixes"])
    choices = [*([patch] for patch in patches), patches]
    trees = {apply_patches(source.store, source.tree, chosen) for chosen in choices}
    assert len(trees - {source.tree}) == len(choices)


@pytest.mark.slow
def test_checkpatch_finds_nothing(tmp_path):
    source = debian_tree("latest", print)
    for name in ("checkpatch.pl", "spelling.txt", "const_structs.checkpatch"):
        content = source.store.read("cat-file", "blob", f"{source.tree}:scripts/{name}")
        (tmp_path / name).write_text(content)
    command = ["perl", tmp_path / "checkpatch.pl", "--strict", "--no-tree", "--no-signoff", *FILES]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("total: 0 errors, 0 warnings, 0 checks") == len(FILES)
