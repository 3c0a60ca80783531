"""--make-option, with stand-ins for other compilers."""

import os
import shutil
from pathlib import Path

import pytest
from commands import with_stand_in
from fake_kernels import MAKEFILE, commit, kernel

from zcbed.cli.main import main
from zcbed.kernel.arch import ARM64, X86_64
from zcbed.kernel.kbuild import first_error
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.recipe import make_recipe
from zcbed.kernel.toolchain import Toolchain

GCC = shutil.which("gcc")
LLVM = ("clang", "ld.lld", "llvm-ar", "llvm-nm", "llvm-objcopy")


def install(*names, version="other 1", flags=""):
    script = f'case $1 in --version) echo {version};; *) {GCC} -Dother=by_other {flags} "$@";; esac'
    for name in names:
        with_stand_in(Path("bin").absolute(), name, script)


@pytest.fixture(autouse=True)
def _stand_ins_first(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")


def test_options_reach_make_and_name_the_kernel(tree, cache):
    commit(tree, "Use CC", {"Makefile": MAKEFILE.replace("@gcc ", "@$(CC) $(KCFLAGS) ")})
    install("cc-9")
    options = ("CC=bin/cc-9", "KCFLAGS=-Dline1=flagged")
    plain, other = kernel(tree), kernel(tree, make_options=options)
    for symbol in (b"by_other", b"flagged"):
        assert symbol in other.vmlinux.read_bytes() and symbol not in plain.vmlinux.read_bytes()
    assert len(list(cache.glob("workspaces/*/obj"))) == 2
    assert kernel(tree, make_options=("CC=gcc", *reversed(options))).image == other.image
    install("cc-9", version="other 2")
    assert kernel(tree, make_options=options).image != other.image


def test_without_options_the_key_and_the_workspace_are_those_of_older_caches():
    install("gcc", "ld", "pahole", "aarch64-linux-gnu-gcc", "ccache")
    recipe = make_recipe(KernelRequest(), X86_64, ())
    assert recipe.flavour == "x86_64"
    assert recipe.toolchain.identity(btf=True) == "other 1\nother 1\nother 1"
    install("aarch64-linux-gnu-gcc", flags="-std=gnu17")
    assert Toolchain(ARM64).variables() == [
        "ARCH=arm64",
        "CC=ccache aarch64-linux-gnu-gcc",
        "CROSS_COMPILE=aarch64-linux-gnu-",
    ]


@pytest.mark.parametrize(
    ("options", "flags", "compiler"),
    [
        ({"LLVM": "1"}, "-std=gnu17", "ccache clang"),
        ({"LLVM": "-19"}, "-std=gnu17", "ccache clang-19"),
        ({"LLVM": "bin/"}, "-std=gnu17", "ccache bin/clang"),
        ({"LLVM": "1", "CC": "ccache clang-19"}, "-std=gnu17", "ccache clang-19"),
        ({}, "-std=gnu2x", "ccache gcc -std=gnu11"),
    ],
)
def test_compiler_that_make_is_given(options, flags, compiler):
    install("gcc", "clang", "clang-19", flags=flags)
    with_stand_in(Path("bin"), "ccache", 'exec "$@"')
    given = dict(word.split("=", 1) for word in Toolchain(X86_64, options).variables())
    assert given == {"ARCH": "x86_64", **options, "CC": compiler}


@pytest.mark.parametrize(
    ("installed", "words", "message"),
    [
        ((), "LLVM=1", "clang is not installed: sudo apt-get install clang"),
        (LLVM[:1], "LLVM=1", "ld.lld is not installed: sudo apt-get install lld"),
        (LLVM[:2], "LLVM=1", "llvm-ar is not installed: sudo apt-get install llvm"),
        (LLVM, "LLVM=-99", "clang-99 is not installed"),
        ((), "CC=gcc-99", "It is the CC of this build; --make-option names another"),
        ((*LLVM, "gcc"), "LLVM=1 --kernel=debian:6.12", "--make-option needs a source"),
        (LLVM, "LLVM=1 --coverage", "--coverage needs the default compiler"),
        ((), "LLVM", "takes NAME=VALUE"),
        ((), "O=/tmp", "cannot set O"),
        ((), "CONFIG_TUN=y", "use --config"),
        ((), "CC='gcc", "unclosed quote"),
    ],
)
def test_refusal(tree, tmp_path, monkeypatch, capfd, installed, words, message):
    install("apt-get", *installed)
    install("gcc", version="gcc 12")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert main(["build", "--kernel", str(tree), "--make-option", *words.split()]) == 2
    assert message in capfd.readouterr().err


def test_a_compiler_that_kconfig_finds_too_old_is_named_with_the_remedy(tree, capfd):
    said = ["*** C compiler is too old.", "***   Yours: 14.0.6", "***   Minimum: 17.0.1"]
    refusal = "".join(f"\t@echo '{line}'\n" for line in ("***", *said, "***")) + "\t@false\n"
    commit(
        tree, "Refuse", {"Makefile": MAKEFILE.replace("tinyconfig:\n", f"tinyconfig:\n{refusal}")}
    )
    assert main(["build", "--kernel", str(tree)]) == 2
    assert "\n".join([*said, "--make-option names another"]) in capfd.readouterr().err


def test_another_c_compiler_is_no_remedy_for_an_old_rust():
    said = "*** Rust compiler 'rustc' is too old."
    assert first_error(f"{said}\n***   Your version: 1.63.0\n") == said
