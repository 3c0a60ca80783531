"""`zcbed matrix` with real guests."""

import getpass
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from commands import BIN, CHECKOUT, finish, start, zcbed

from zcbed.kernel.apt import Archive
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve
from zcbed.report.runset import load_runs
from zcbed.resources import cached
from zcbed.tools import run_tool

# In `veth`, the first run to get here writes its process id to the pipe and waits.
TEST = """
import os, signal
from pathlib import Path
from zcbed.testing import on

@on(protocol="udp", family="ipv4")
def test_send(flow, cell):
    pipe = Path(__file__).with_name("waiting")
    with Path(__file__).with_name("ran").open("a") as log:
        print(cell.topology.name, file=log)
    if cell.topology.name == "veth" and pipe.exists():
        pipe.write_text(str(os.getpid()))
        signal.pause()
    flow.send(1000)
    assert flow.completions()[0].copied
"""


@pytest.fixture(autouse=True)
def _fetched():
    resolve(KernelRequest(), print)


def write_matrix(kernels=("debian:6.12",), topologies=("loopback", "veth"), more=""):
    Path("test_mine.py").write_text(TEST)
    lists = f"kernels = {list(kernels)}\ntopologies = {list(topologies)}"
    Path("matrix.toml").write_text(f"{lists}\ntests = 'test_mine.py'\n{more}")


def outcomes(directory):
    results = load_runs(Path(directory)).results()
    return [(name, result.id, result.outcome) for name, result in results]


def ran():
    """The topologies in which the test has started since the last look."""
    log = Path("ran")
    names = log.read_text().split() if log.exists() else []
    log.unlink(missing_ok=True)
    return names


def start_until_waiting(*words, **options):
    """Return the matrix's process, and the id of the worker that waits."""
    os.mkfifo("waiting")
    process = start(BIN / "zcbed", "matrix", "matrix.toml", "--out", "out", *words, **options)
    worker = int(subprocess.check_output(["cat", "waiting"], timeout=300))
    os.unlink("waiting")
    return process, worker


def test_a_kernel_that_is_missing_or_panics_spoils_only_its_own_cells():
    excluded = "exclude = [{kernel = 'nowhere', append = 'init*'}]"
    more = f"append = ['', 'init=/none']\n{excluded}"
    write_matrix(["nowhere", "debian:6.12"], ["virtio", "loopback"], more)
    done = zcbed("matrix", "matrix.toml", "--out", "out", "--jobs", "1")
    runs = load_runs(Path("out")).runs
    assert done.returncode == 1
    assert {name: [test.outcome for test in run.tests] for name, run in runs.items()} == {
        "nowhere": ["error", "error"],
        "debian:6.12": ["fail", "pass"],
        "debian:6.12 init=/none": ["fail", "error"],
    }
    assert runs["nowhere"].tests[0].message == "not run: no such kernel: nowhere"
    failure = runs["debian:6.12"].tests[0]
    assert Path("out", failure.pcap).stat().st_size > 1000
    assert shlex.split(failure.repeat) == ["zcbed", "run", "--kernel", "debian:6.12", failure.id]


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_an_interrupted_matrix_resumes_but_not_with_other_inputs(number):
    write_matrix()
    process, worker = start_until_waiting("--jobs", "1")
    assert "[1/2]" in process.stderr.readline()
    process.send_signal(number)
    assert finish(process).returncode == (2 if number == signal.SIGTERM else -number)
    assert ran() == ["loopback", "veth"]

    again = ("matrix", "matrix.toml", "--out", "out")
    assert (zcbed(*again).returncode, ran()) == (0, ["veth"])
    assert not Path(f"/proc/{worker}/exe").exists()
    assert (zcbed(*again, "--baseline", "out").returncode, ran()) == (0, [])
    Path("test_mine.py").write_text(TEST.replace("assert ", "assert not "))
    assert zcbed(*again, "--baseline", "out", "--jobs", "1").returncode == 1
    assert ran() == ["loopback", "veth"]


def unpacked_sshd():
    """Installing the package would start a server on this machine."""

    def fetch(entry):
        with tempfile.TemporaryDirectory(dir=entry) as state:
            archive = Archive(Path(state), ["bookworm"], "amd64")
            run_tool(["dpkg-deb", "-x", archive.download(archive.newest("openssh-server")), entry])

    return cached("test-tools", "openssh-server", fetch) / "usr/sbin/sshd"


@pytest.fixture
def ssh_worker(tmp_path):
    """An sshd that ssh starts as its proxy, so that it listens on no port."""
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    Path("sshd.conf").write_text(
        f"HostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\nStrictModes no\n"
        f"SetEnv XDG_CACHE_HOME={tmp_path}/far\nPermitUserRC no\n"
    )
    sshd = f"{unpacked_sshd()} -i -f {tmp_path}/sshd.conf"
    if os.geteuid() == 0:  # Root's sshd wants a user and a directory, which only it gets to see.
        Path("passwd").write_text("root:*:0:0::/:/bin/sh\nsshd:*:9:9::/:/bin/false\n")
        mounts = f"mount --bind {tmp_path}/passwd /etc/passwd; mount -t tmpfs run /run"
        sshd = f"unshare --mount sh -c '{mounts}; mkdir /run/sshd; exec {sshd}'"
    Path("known").write_text(f"far {Path('host.pub').read_text()}")
    Path("ssh.conf").write_text(
        f"User {getpass.getuser()}\nIdentityFile {tmp_path}/user\nBatchMode yes\n"
        f"UserKnownHostsFile {tmp_path}/known\nProxyCommand {sshd}\n"
    )
    return f"ssh=-F {tmp_path}/ssh.conf far//python={sys.executable}//chdir={tmp_path}"


def test_a_matrix_runs_over_ssh_and_survives_a_killed_worker(ssh_worker):
    write_matrix()
    process, worker = start_until_waiting("--worker", ssh_worker, "--accel", "tcg")
    os.kill(worker, signal.SIGKILL)
    done = finish(process)
    assert done.returncode == 0
    assert [outcome for *_, outcome in outcomes("out")] == ["pass", "pass"]
    assert ran() == ["loopback", "veth", "veth"]
    assert done.stderr.count("sending 6.12") == 1
    assert "its worker was lost" in done.stdout
    assert not Path("far/zcbed/debian").exists()


def test_tests_that_no_worker_can_run_are_errors(ssh_worker):
    write_matrix()
    without_zcbed = ssh_worker.replace(sys.executable, f"{sys.executable} -S")
    done = zcbed("matrix", "matrix.toml", "--out", "out", "--worker", without_zcbed)
    assert done.returncode == 2
    assert [outcome for *_, outcome in outcomes("out")] == ["error", "error"]
    assert "No module named 'zcbed'" in done.stdout


@pytest.mark.slow
def test_two_shards_of_the_shipped_matrix_merge_to_the_whole():
    matrix = ("matrix", CHECKOUT / "examples/debian.toml", "-k", "test_ee_code or RECVERR")
    assert zcbed(*matrix, "--out", "whole").returncode == 0
    for index in "12":
        assert zcbed(*matrix, "--shard", f"{index}/2", "--out", index).returncode == 0
    assert zcbed("report", "2", "1", "--out", "merged").returncode == 0
    assert outcomes("merged") == outcomes("whole")
    assert len(json.loads(Path("merged/results.json").read_text())["runs"]) == 4
