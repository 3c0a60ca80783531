"""arm64 kernels."""

from pathlib import Path

import pytest
from commands import refusal, zcbed
from fake_kernels import arm64_image

from zcbed.net.topology import CORE_TOPOLOGIES
from zcbed.report.runset import load_run

PAGE_TEST = "def test_page_size(path):\n    assert path.guest.page_size == {}\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--arch", "arm46"], "did you mean 'arm64'"),
        (["--arch", "arm64-64k"], "Debian has no kernel with 64K pages"),
        (["--arch", "x86_64", "--kernel", "Image"], "is a kernel for aarch64"),
        (["--arch", "ARM64-64K", "--kernel", "Image"], "not built with CONFIG_ARM64_64K_PAGES"),
    ],
)
def test_wrong_architecture(words, message):
    Path("Image").write_bytes(arm64_image())
    assert message in refusal("build", *words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "arch", "page_size"),
    [("debian:6.12", "arm64", 4096), ("debian-source:6.12", "arm64-64k", 65536)],
)
def test_core_suite(spec, arch, page_size):
    Path("test_mine.py").write_text(PAGE_TEST.format(page_size))
    topologies = (f"--topology={name}" for name in CORE_TOPOLOGIES)
    tests = ("test_mine.py", "paths", "capture/test_tcpdump.py")
    done = zcbed("run", "--kernel", spec, "--arch", arch, *topologies, "--out", "out", *tests)
    run = load_run(Path("out"))
    assert (done.returncode, run.kernel.arch, set(run.counts())) == (
        0,
        "aarch64",
        {"pass", "known"},
    )
