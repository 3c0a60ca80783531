"""The shipped series by name, and on a kernel that they do not fit."""

import pytest
from commands import refusal
from fake_kernels import commit, kernel

from zcbed.errors import ZcbedError
from zcbed.kernel.arch import X86_64
from zcbed.kernel.build import ported
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.patches import read_series
from zcbed.kernel.recipe import make_recipe
from zcbed.kernel.series import base_request, series_steps
from zcbed.kernel.shipped import PROPOSALS

pytestmark = pytest.mark.parametrize("series", PROPOSALS)
SOURCES = "needs --kernel debian-source:6.12 or debian-source:latest"


def test_name_gives_the_patches_and_the_fragment(series):
    patches = read_series([series])
    assert [patch.number for patch in patches] == list(range(1, patches[0].total + 1))
    assert read_series([f"{series.upper()} "]) == patches
    assert all("EXPERIMENTAL" in patch.origin.read_text() for patch in patches)
    recipe = make_recipe(KernelRequest(), X86_64, patches[-1].fragments)
    assert recipe.flavour == ("x86_64" if series == "zc-notification" else "x86_64-btf")


@pytest.mark.parametrize("source", ["6.12", "latest"])
def test_base_and_steps_differ_only_by_the_option_of_the_series(series, source):
    request = KernelRequest(f"debian-source:{source}", (series,))
    requests = [base_request(request), *(step.request for step in series_steps(request))]
    base, *steps, whole = (make_recipe(each, X86_64, ()).options for each in requests)
    assert steps == [base] * (len(read_series([series])) - 1)
    assert len(whole.items() ^ base.items()) == 1


@pytest.mark.parametrize(
    ("command", "spec"),
    [("run", "debian:6.12"), ("bench splice-pair", "debian:6.1"), ("build", "debian-source:6.1")],
)
def test_wrong_debian_kernel_names_the_base(series, command, spec):
    message = refusal(*command.split(), "--kernel", spec, "--patch", series)
    assert f"the series {series} {SOURCES}" in message


@pytest.mark.parametrize(
    ("minor", "misfit"), [(13, "is not Linux 6.12, nor Linux 7.3 or later"), (12, "does not apply")]
)
def test_wrong_tree_names_the_base(series, tree, minor, misfit):
    makefile = f"VERSION = 6\nPATCHLEVEL = {minor}\n" + (tree / "Makefile").read_text()
    commit(tree, "Version", {"Makefile": makefile})
    with pytest.raises(ZcbedError, match=f"{misfit}.*{SOURCES}"):
        kernel(tree, series)


def test_new_tree_gets_the_patches_of_the_latest_source(series, tree):
    makefile = "VERSION = 7\nPATCHLEVEL = 4\n" + (tree / "Makefile").read_text()
    commit(tree, "Version", {"Makefile": makefile})
    specs = (str(tree), "debian-source:latest", "debian-source:6.12")
    new, latest, old = (ported(KernelRequest(spec, (series,))).patches for spec in specs)
    assert old == (series,)
    assert new == latest == (old if series == "zc-notification" else (f"{series}/latest",))
