"""zcbed works the same when it is installed outside the checkout."""

import subprocess
import sys

import pytest
from commands import CHECKOUT, finish, results, start, zcbed

from zcbed.net.topology import CORE_TOPOLOGIES

CORE = (*(f"--topology={name}" for name in CORE_TOPOLOGIES), "paths", "capture/test_tcpdump.py")


def wheel(directory):
    """Built from the source distribution, so that one is complete too."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", directory, CHECKOUT], check=True)
    return next(directory.glob("*.whl"))


def git_url(directory):
    """Of the files as they are, committed or not."""
    subprocess.run(["git", "init", "-q", directory], check=True)
    git = ["git", f"--git-dir={directory}/.git", "-c", "user.name=x", "-c", "user.email=x@x"]
    subprocess.run([*git, "add", "."], cwd=CHECKOUT, check=True)
    subprocess.run([*git, "commit", "-qm", "Snapshot"], cwd=CHECKOUT, check=True)
    return f"git+{directory.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_installed_copy_passes_the_same_tests_in_all_32_cells(tmp_path, debian, source):
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    subprocess.run(["venv/bin/pip", "install", "-q", source(tmp_path / "source")], check=True)

    def installed(*words):
        return finish(start("venv/bin/zcbed", *words))

    listed = installed("run", "--list")
    assert (listed.returncode, listed.stdout) == (0, zcbed("run", "--list").stdout)
    series = installed("build", "--kernel", "debian-source:6.12", "--patch", "zc-notification")
    assert (series.returncode, "SCM_ZC_NOTIFICATION" in series.stderr) == (0, True)
    assert installed("run", "--out", "out", *CORE).returncode == 0
    passed = [result for result in results("out").values() if result.outcome == "pass"]
    assert len({(r.topology, r.protocol, r.family) for r in passed if r.protocol}) == 32
