import subprocess

import pytest
from fake_kernels import write

from zcbed.kernel.decode import decode_splat
from zcbed.kernel.model import Kernel

FILES = {
    "Kbuild": "",
    "init/empty": "",
    "net/a.c": """\
void callee(void) {}
static inline __attribute__((always_inline)) void helper(void)
{ callee();
}
void caller(void) {
    helper();
}
static void twin(void) {}
""",
    "net/b.c": "static void twin(void) {}\n",
    "net/mod.c": """\
void in_text(void) {}
__attribute__((section(".init.text"))) void setup(void) {}
""",
}


@pytest.fixture
def built(tmp_path):
    def run(command):
        return subprocess.check_output(command.split(), cwd=tmp_path, text=True)

    write(tmp_path, FILES)
    run("gcc -g -nostdlib -static -e caller net/a.c net/b.c -o vmlinux")
    run("gcc -g -c net/mod.c -o mod.ko")
    listing = run("objdump --disassemble=caller --no-show-raw-insn vmlinux").splitlines()
    code = [line for line in listing if ":\t" in line]
    addresses = [int(line.partition(":")[0], 16) for line in code]
    after_call = next(index for index, line in enumerate(code) if "call " in line) + 1
    files = {"modules": {"mod": tmp_path / "mod.ko"}, "vmlinux": tmp_path / "vmlinux"}
    kernel = Kernel(tmp_path, "6.12.0", (6, 12, 0), "x86_64", "", **files)
    return kernel, addresses[after_call] - addresses[0]


def test_return_address_names_the_call_and_rip_the_instruction(built):
    kernel, offset = built
    frame = f"caller+{offset:#x}/0x20"
    assert decode_splat(kernel, f"RIP: 0010:{frame}\n ? {frame}\n").splitlines() == [
        f"RIP: 0010:{frame} (net/a.c:4 inlined at net/a.c:6)",
        f" ? {frame} (net/a.c:3 inlined at net/a.c:6)",
    ]


def test_module_frames_are_found_in_their_section(built):
    text = "in_text+0x2/0x10 [mod]\nsetup+0x2/0x10 [mod 0123abcd]"
    assert [line.split()[-1] for line in decode_splat(built[0], text).splitlines()] == [
        "(net/mod.c:1)",
        "(net/mod.c:2)",
    ]


def test_unknown_and_ambiguous_frames_stay(built):
    text = "absent+0x1/0x10\ntwin+0x1/0x10\ncaller+0x1/0x10 [absent]\n"
    assert decode_splat(built[0], text) == text
