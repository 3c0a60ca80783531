import os
import pty
import re
import shlex
import subprocess
import sys

import pytest

SHELL = [sys.executable, "-m", "zcbed", "shell"]
SCRIPT = """
cat; printf '[%s]' "$@" "$PWD" "$(cat given)"; echo complaint >&2
touch written 2>/dev/null || printf '[read-only]'
ip netns exec peer ip -o address | grep -q 192.0.2.2 && printf '[peer]'
exit 42
"""


def test_a_command_passes_through_unchanged(tmp_path):
    (tmp_path / "given").write_text("from the host")
    arguments = [b"a b", b"", b"$(x) '\"\n", b"--", b"--gdb", b"\xff"]
    data = bytes(range(256)) * 1000
    command = [*SHELL, "--topology", "veth", "--", "sh", "-c", SCRIPT, "sh", *arguments]
    done = subprocess.run(command, input=data, capture_output=True, cwd=tmp_path)
    shown = [*arguments, bytes(tmp_path), b"from the host", b"read-only", b"peer"]
    assert (done.returncode, done.stderr.splitlines()[-1]) == (42, b"complaint")
    assert done.stdout == data + b"".join(b"[%s]" % word for word in shown)
    assert not (tmp_path / "written").exists()


@pytest.mark.slow
def test_a_terminal_gets_a_shell_with_job_control():
    ours, theirs = pty.openpty()

    def await_output(pattern):
        seen = b""
        while not re.search(pattern, seen):
            seen += os.read(ours, 4096)

    with subprocess.Popen(SHELL, stdin=theirs, stdout=theirs, stderr=theirs) as shell:
        os.close(theirs)
        await_output(rb"guest:.*# ")
        os.write(ours, b"sh -c 'echo $((6 * 7)); exec cat'\r")
        await_output(rb"42\r")
        os.write(ours, b"\x03")
        await_output(rb"guest:.*# ")
        os.write(ours, b"exit\r")
        assert shell.wait() == 130
    os.close(ours)


@pytest.mark.slow
def test_a_crash_is_the_kernels_failure():
    crash = ["--topology", "loopback", "--", "sh", "-c", "echo c > /proc/sysrq-trigger"]
    done = subprocess.run([*SHELL, *crash], stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 1
    assert b"sysrq triggered crash" in done.stderr


@pytest.mark.slow
def test_gdb_stops_the_command_in_the_kernel():
    command = [*SHELL, "--kernel", "debian-source:6.12", "--gdb", "--", "ip", "link", "show", "lo"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **pipes) as shell:
        offer = next(line for line in shell.stderr if "the guest waits for: " in line)
        steps = ("break rtnl_getlink", "continue", "backtrace", "delete", "detach")
        attach = shlex.split(offer.partition("waits for: ")[2])
        gdb = [*attach, "-nx", "-batch", *(f"--eval-command={step}" for step in steps)]
        try:
            stack = subprocess.check_output(gdb, text=True, timeout=300)
            assert "LOOPBACK" in shell.stdout.read()
            assert shell.wait() == 0
        finally:
            shell.terminate()
    # Without unwind tables gdb gets no further than a function that sets its frame up late.
    frames = re.findall(r"(?m)^#\d+ .* in (\w+)", stack)
    assert frames[:3] == ["rtnl_getlink", "rtnetlink_rcv_msg", "netlink_rcv_skb"]
