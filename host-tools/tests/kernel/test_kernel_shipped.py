"""The shipped series by name, and on a kernel that they do not fit."""

import pytest
from commands import refusal
from fake_kernels import commit, kernel

from zcbed.errors import ZcbedError
from zcbed.kernel.arch import X86_64
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.patches import read_series
from zcbed.kernel.recipe import make_recipe
from zcbed.kernel.series import base_request, series_steps

pytestmark = pytest.mark.parametrize("series", ["zc-notification", "splice-pair"])


def test_name_gives_the_patches_and_the_fragment(series):
    patches = read_series([series])
    assert [patch.number for patch in patches] == [1, 2, 3]
    assert read_series([f"{series.upper()} "]) == patches
    assert all("EXPERIMENTAL" in patch.origin.read_text() for patch in patches)
    recipe = make_recipe(KernelRequest(), X86_64, patches[-1].fragments)
    assert recipe.flavour == {"zc-notification": "x86_64", "splice-pair": "x86_64-btf"}[series]


def test_base_and_steps_differ_only_by_the_option_of_the_series(series):
    request = KernelRequest("debian-source:6.12", (series,))
    requests = [base_request(request), *(step.request for step in series_steps(request))]
    base, *steps, whole = (make_recipe(each, X86_64, ()).options for each in requests)
    assert steps == [base, base]
    assert len(whole.items() ^ base.items()) == 1


@pytest.mark.parametrize(
    ("command", "spec"),
    [("run", "debian:6.12"), ("bench splice-pair", "debian:6.1"), ("build", "debian-source:6.1")],
)
def test_wrong_debian_kernel_names_the_base(series, command, spec):
    message = refusal(*command.split(), "--kernel", spec, "--patch", series)
    assert f"the series {series} needs --kernel debian-source:6.12" in message


@pytest.mark.parametrize(("minor", "misfit"), [(13, "is not Linux 6.12"), (12, "does not apply")])
def test_wrong_tree_names_the_base(series, tree, minor, misfit):
    makefile = f"VERSION = 6\nPATCHLEVEL = {minor}\n" + (tree / "Makefile").read_text()
    commit(tree, "Version", {"Makefile": makefile})
    with pytest.raises(ZcbedError, match=f"{misfit}.*needs --kernel debian-source:6.12"):
        kernel(tree, series)
