"""On a program that the real compiler inlines, clones and links as it does a kernel."""

import subprocess

import pytest
from fake_kernels import commit, git, write

from zcbed.kernel.changed_code import changed_code
from zcbed.kernel.git import Store
from zcbed.kernel.model import Kernel, Trees

SOURCE = """\
#include "core.h"

volatile int counter;
int limit = 8;

static int tiny(int n)
{
\treturn n + 3;
}

__attribute__((noinline)) int apart(int n)
{
\treturn counter * n + 11;
}

int exported(int n)
{
\treturn counter + n + 17;
}

static __attribute__((noinline)) int cloned(int n, int unused)
{
\treturn n * counter + 23;
}

static const char *name(void)
{
\treturn "old";
}

int inliner(int n)
{
\treturn exported(tiny(n)) * SCALE;
}

int caller(int n)
{
\tLINE();
\treturn apart(n) + cloned(n, 0) + limit;
}

const char *namer(void)
{
\treturn name();
}

int __init start(void)
{
\treturn caller(29);
}

INITCALL(start);
"""
FILES = {
    "net/core.c": SOURCE,
    "net/core.h": '#define __init __attribute__((section(".init.text")))\n'
    "#define LINE() (counter = __LINE__)\n#define SCALE 1009\n#define INITCALL(f) void *call = f\n",
    "net/Kconfig": "config NET\n",
    "net/unbuilt.c": "int unbuilt(void)\n{\n\treturn 31;\n}\n",
    "Documentation/net.rst": "Words\n",
}
FLAGS = (
    "-O2",
    "-fno-ipa-ra",
    "-mcmodel=kernel",
    "-fno-pic",
    "-nostdlib",
    "-static",
    "-Wl,--build-id=none,-e0",
)


def build(tree, files):
    name = commit(tree, "Change", files)
    vmlinux = tree.with_name(name)
    link = ("-Wl,-Ttext-segment=0xffffffff81000000", "-o", vmlinux)
    subprocess.run(["gcc", *FLAGS, *link, "net/core.c"], cwd=tree, check=True)
    trees = Trees(Store(tree / ".git"), name, name)
    return Kernel(vmlinux, "6.12", (6, 12, 0), "x86_64", name, vmlinux=vmlinux, trees=trees)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tree = write(tmp_path_factory.mktemp("code") / "linux", FILES)
    git(tree, "init", "-q")
    return tree, build(tree, FILES)


@pytest.mark.skipif(subprocess.getoutput("uname -m") != "x86_64", reason="the program is x86's")
@pytest.mark.parametrize(
    ("old", "new", "functions", "doubt"),
    [
        ("n + 3", "n + 4", {"inliner"}, None),
        ("n + 17", "n + 18", {"exported", "inliner"}, None),
        # It grows, and so moves what its caller calls.
        ("n + 11", "n + counter / (counter + 7) % counter", {"apart"}, None),
        ("n + 3;\n", "n + 4;\n\n", {"inliner"}, None),  # It moves the lines below.
        ("+ 23", "+ 24", {"cloned"}, None),
        ('"old"', '"new"', {"namer"}, None),
        ("Words", "More words", set(), None),
        ("return 31", "return 32", set(), None),
        ("(29)", "(30)", {"start"}, "start() is init or exit code"),
        ("limit = 8", "limit = 9", set(), "net/core.c outside of a function"),
        ("INITCALL(start);\n", "", set(), "net/core.c outside of a function"),
        ("SCALE 1009", "SCALE 1013", set(), "it changes net/core.h"),
        ("config NET", "config NET2", set(), "it changes net/Kconfig"),
        (
            "\nINITCALL(s",
            "\nvoid hook(void)\n{\n}\n\nINITCALL(s",
            set(),
            "hook() is new",
        ),
    ],
)
def test_a_change_is_traced_to_the_code_that_holds_it(base, old, new, functions, doubt):
    tree, kernel = base
    patched = build(tree, {name: text.replace(old, new) for name, text in FILES.items()})
    changed = changed_code(kernel, patched)
    assert set(changed.functions) == functions
    assert doubt in changed.doubts[0] if doubt else not changed.doubts
