"""Stand-ins for kernel images and source trees: the formats are real, the contents tiny."""

import gzip
import os
import struct
import subprocess
import sys
from pathlib import Path

from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve

RELEASE = "6.12.3-test"
CORE = "".join(f"int line{n} = {n};\n" for n in range(1, 41))

# Follows kbuild where zcbed depends on it: O=, the targets, .cmd records and the log's format.
MAKEFILE = """\
out := $(or $(KBUILD_OUTPUT),$(O))
CFLAGS_GCOV := -fprofile-arcs -ftest-coverage
include net/Makefile
tinyconfig:
\t@echo '# Linux/x86_64 6.12.3 Kernel Configuration' > $(out)/.config
olddefconfig:
\t@awk -f scripts/conf.awk Kconfig $(out)/.config > $(out)/.new && mv $(out)/.new $(out)/.config
$(out)/%.o: %.c
\t@echo '  CC      $*.o'; mkdir -p $(@D); sh scripts/before-cc $< $@
\t@gcc $(CFLAGS_$(*F).o) -c $< -o $@ && echo gcc $(CFLAGS_$(*F).o) > $(@D)/.$(@F).cmd
bzImage: $(addprefix $(out)/net/,$(obj-y))
\t@ld -r $^ -o $(out)/vmlinux; mkdir -p $(out)/arch/x86/boot
\t@cat scripts/bzImage $(out)/vmlinux > $(out)/arch/x86/boot/bzImage
modules: $(out)/net/sch-plug.o
\t@cp $< $(out)/net/sch-plug.ko; echo net/sch-plug.o > $(out)/modules.order
"""
KCONFIG = """\
config MODULES
config EXTRA
config NET_SCHED
config NET_SCH_PLUG
\tdepends on NET_SCHED
"""
CONF = """\
FILENAME == "Kconfig" { if ($1 == "config") needs[last = $2] = ""; else needs[last] = $3; next }
/^CONFIG_/ { split(substr($0, 8), pair, "="); value[pair[1]] = pair[2] }
END {
    for (name in needs)
        if (name in value && (needs[name] == "" || needs[name] in value))
            print "CONFIG_" name "=" value[name]
}
"""


def bzimage(banner=RELEASE + " (a@b) #1 SMP", config=None, compress=gzip.compress):
    embedded = b"IKCFG_ST" + gzip.compress(config.encode()) + b"IKCFG_ED" if config else b""
    payload = compress(b"\x7fELF" + bytes(range(256)) + embedded) + bytes(4)
    setup = bytearray(1024)
    setup[0x1F1], setup[0x202:0x206], setup[0x236] = 1, b"HdrS", 1
    paragraphs = (len(payload) + 15) // 16
    struct.pack_into("<I", setup, 0x1F4, paragraphs)
    struct.pack_into("<H", setup, 0x20E, 0x100)
    struct.pack_into("<II", setup, 0x248, 0, len(payload))
    setup[0x300 : 0x300 + len(banner)] = banner.encode()
    return bytes(setup) + payload.ljust(paragraphs * 16, b"\0")


def arm64_image(config=""):
    embedded = b"IKCFG_ST" + gzip.compress(config.encode())
    return bytes(0x38) + b"ARM\x64" + f"Linux version {RELEASE} (a@b) #1\n\0".encode() + embedded


def zboot(image, compress=gzip.compress):
    packed = compress(image)
    return b"MZ\0\0zimg" + struct.pack("<II", 16, len(packed)) + packed + b"the decompressor"


def uki(image):
    """A PE file whose sections are padded, and which has a signature after them."""
    sections = {".text": b"stub", ".osrel": b"ID=x", ".linux": image, ".initrd": b"070701"}
    head = b"MZ".ljust(0x3C, b"\0") + struct.pack("<I4s2xH12xH2x240x", 0x40, b"PE", 4, 240)
    body = b""
    for name, content in sections.items():
        padded = content + bytes(-len(content) % 512)
        place = (len(content), len(padded), 1024 + len(body))
        head += struct.pack("<8sI4xII16x", name.encode(), *place)
        body += padded
    return head.ljust(1024, b"\0") + body + b"signature"


def write(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def source_files():
    return {
        "Makefile": MAKEFILE,
        "Kconfig": KCONFIG,
        ".gitignore": "*.o\n/arch/x86/boot/bzImage\n",
        "scripts/conf.awk": CONF,
        "scripts/before-cc": "",
        "scripts/bzImage": bzimage(),
        "net/Makefile": "obj-y := core.o other.o\n",
        "net/core.c": CORE,
        "net/other.c": "int other;\n",
        "net/sch-plug.c": "int plug;\n",
    }


def git(tree, *arguments):
    identity = ("-c", "user.name=zcbed", "-c", "user.email=zcbed@example.invalid")
    env = {"PATH": os.environ["PATH"]}
    # Its maintenance would go on writing in the background.
    command = ["git", "-C", tree, *identity, "-c", "maintenance.auto=false", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True, env=env).stdout


def commit(tree, subject, files=None):
    write(tree, files or {})
    git(tree, "add", "-A")
    git(tree, "commit", "-qm", subject)
    return git(tree, "rev-parse", "HEAD").strip()


def diff(old="int line20 = 20;", new="int patched;", line=20, path="net/core.c"):
    before, after = line - 1, line + 1
    return (
        f"--- a/{path}\n+++ b/{path}\n@@ -{before},3 +{before},3 @@\n"
        f" int line{before} = {before};\n-{old}\n+{new}\n int line{after} = {after};\n"
    )


def kernel(spec, *patches, said=None, **options):
    request = KernelRequest(str(spec), tuple(map(str, patches)), **options)
    return resolve(request, print if said is None else said.append)


def start_build(spec, *patches):
    """Build in a process of its own, which prints the image's path last."""
    code = "import sys, fake_kernels; print(fake_kernels.kernel(*sys.argv[1:]).image)"
    return subprocess.Popen(
        [sys.executable, "-u", "-c", code, spec, *patches],
        cwd=Path(__file__).parent,
        stdout=subprocess.PIPE,
        text=True,
    )


def snapshot(root):
    return {
        path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in root.rglob("*")
    }
