"""Run the README's two commands on other hosts, each a root that debootstrap makes. Needs root.

`foreign` is Debian 13 without apt and dpkg, with Arch's flat /usr. An ordinary user runs the
default suite there on a kernel of their own.
Exit status: 0 all passed, 1 the suite was too slow on a host, 2 something failed.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import CHECKOUT, run_script, timed, zcbed

from zcbed.cli.options import progress
from zcbed.errors import ZcbedError, unknown_name
from zcbed.kernel.apt import mirrors
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve
from zcbed.resources import cache_dir, cached
from zcbed.tools import find_tool, run_tool

HOSTS = ("trixie", "sid", "foreign")
SLOWEST = 1.2
ZCBED = "/zcbed/.venv/bin/zcbed"
VERSIONS = "qemu-system-x86_64 --version | head -1; python3 --version; gcc --version | head -1"
LOCAL_AUTHORITIES = "usr/local/share/ca-certificates"
LEAVE_DEBIAN = """
rm -r /usr/bin/apt* /usr/bin/dpkg* /etc/apt /etc/dpkg /usr/lib/apt /var/lib/apt /var/lib/dpkg \
    /usr/share/keyrings /etc/debian_version /etc/os-release /usr/lib/os-release /etc/ld.so.c*
cp -al /usr/sbin/. /usr/bin; cp -aln /usr/lib/x86_64-linux-gnu/. /usr/lib
ln -sf ../lib/ld-linux-x86-64.so.2 /usr/lib64
sed -i s,/x86_64-linux-gnu/,/,g /usr/lib/libc.so
rm -r /usr/sbin /usr/lib/x86_64-linux-gnu; busybox ln -s bin /usr/sbin
"""


def inside(root: Path, *command: str) -> list[str]:
    """Unlike a chroot, this still allows user namespaces."""
    proxies = [f"{name}={value}" for name, value in os.environ.items() if "_proxy" in name.lower()]
    return [
        *(str(find_tool("bwrap")), "--die-with-parent", "--unshare-pid", "--bind", str(root), "/"),
        *("--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys", "--chdir", "/zcbed"),
        *("--dir", "/dev/net", "--dev-bind-try", "/dev/net/tun", "/dev/net/tun"),
        *("--chmod", "1777", "/dev/shm"),
        *("--ro-bind", "/etc/resolv.conf", "/etc/resolv.conf"),
        *("env", "-i", "HOME=/root", "PATH=/usr/bin:/usr/sbin", "LANG=C.UTF-8", *proxies),
        *command,
    ]


def run(root: Path, *command: str) -> None:
    if subprocess.run(inside(root, *command), stdin=subprocess.DEVNULL).returncode:
        raise ZcbedError(f"`{shlex.join(command)}` failed in {root}")


def debian_root(suite: str) -> Path:
    """With a copy of the checkout in /zcbed."""

    def bootstrap(root: Path) -> None:
        progress(f"making a root of Debian {suite}")
        # A proxy on the way to the package index may have an authority of its own.
        if Path("/", LOCAL_AUTHORITIES).is_dir():
            shutil.copytree(Path("/", LOCAL_AUTHORITIES), root / LOCAL_AUTHORITIES)
        options = ("--variant=minbase", "--include=make,ca-certificates")
        run_tool(["unshare", "--mount", "debootstrap", *options, suite, root, mirrors().main])
        (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
        (root / "zcbed").mkdir()

    root = cached("host-roots", suite, bootstrap)
    stale = ("-mindepth", "1", "-maxdepth", "1", "!", "-name", ".venv")
    run(root, "find", *stale, "-exec", "rm", "-r", "{}", "+")
    tracked = run_tool(["git", "ls-files", "-z"], cwd=CHECKOUT).split("\0")[:-1]
    run_tool(["cp", "-a", "--parents", "--", *tracked, root / "zcbed"], cwd=CHECKOUT)
    return root


@contextmanager
def debian_host(suite: str, targets: list[str]) -> Iterator[tuple[Path, list[str]]]:
    root = debian_root(suite)
    run(root, "make", *targets)
    yield root, [ZCBED, "run"]


@contextmanager
def foreign_host() -> Iterator[tuple[Path, list[str]]]:
    debian = debian_root("trixie")
    run(debian, "make", "for-run")
    image = resolve(KernelRequest("debian:6.12"), progress).image
    with tempfile.TemporaryDirectory(dir=cache_dir("host-roots")) as scratch:
        root = Path(scratch, "root")
        run_tool(["cp", "-al", debian, root])
        run_tool(["cp", "-al", image.parents[1], root / "kernel"])
        run(root, "sh", "-ec", LEAVE_DEBIAN)
        as_user = [
            "setpriv",
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            "env",
            "HOME=/tmp",
        ]
        kernel = Path("/kernel", *image.parts[-2:])
        suite = [*as_user, ZCBED, "run", "--kernel", str(kernel)]
        run(root, *suite)
        yield root, suite


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="HOST", help=f"default: {' '.join(HOSTS)}")
    parser.add_argument("--no-test", action="store_true", help="leave out `make test`")
    parser.add_argument("--no-timing", action="store_true", help="do not compare speeds")
    args = parser.parse_args()
    for name in set(args.names) - set(HOSTS):
        raise unknown_name("host", name, HOSTS)
    if os.geteuid():
        raise ZcbedError("debootstrap needs root: sudo make test-hosts")

    targets = ["run"] if args.no_test else ["run", "test"]
    here, lines, status = 0.0, [], 0
    if not args.no_timing:
        zcbed("build")
        here = zcbed("run").seconds
    for name in args.names or HOSTS:
        with foreign_host() if name == "foreign" else debian_host(name, targets) as (root, suite):
            versions = run_tool(inside(root, "sh", "-c", VERSIONS)).splitlines()
            lines += [f"{name}: passed", *(f"  {version}" for version in versions)]
            if here:
                ratio = timed(*inside(root, *suite)).seconds / here
                verdict = "met" if ratio <= SLOWEST else "MISSED"
                lines.append(
                    f"  {ratio:.2f} times this host's {here:.0f} s; {SLOWEST} is {verdict}"
                )
                status |= ratio > SLOWEST
    print(*lines, sep="\n")
    return status


if __name__ == "__main__":
    run_script(main)
