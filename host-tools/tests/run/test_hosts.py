"""Runs on hosts that allow little, beside other runs, and cut short."""

import os
import select
import signal
from pathlib import Path

import pytest
from commands import BIN, ONE_TEST, finish, outcomes, start, with_stand_in, zcbed
from fake_kernels import write

from zcbed.report.runset import load_run

# It keeps the files of whoever runs the tests, and has none of their capabilities.
AS_ORDINARY_USER = ("unshare", "--map-user=1000", "--map-group=1000")
WAITING_TEST = """\
import os
from zcbed.testing import Completion, on

@on("virtio", protocol="udp", family="ipv4")
def test_mine(flow):
    with flow.path.held():
        flow.send(1000)
        os.write(int(os.environ["READY"]), b".")
        os.read(int(os.environ["GO"]), 1)
    assert flow.completions() == [Completion(0, 0, copied=False)]
    assert flow.on_wire() == flow.sent[0]
"""


class WaitingRun:
    """A run that stops in the middle of a test, with a packet held."""

    def __init__(self, *command):
        self._ready, ready = os.pipe()
        go, self._go = os.pipe()
        environment = {**os.environ, "READY": str(ready), "GO": str(go)}
        # A shell starts a background job, such as these tests may be, with SIGINT ignored.
        self.process = start(
            "env", "--default-signal=INT,HUP", *command, env=environment, pass_fds=[ready, go]
        )
        os.close(ready)
        os.close(go)

    def qemu(self):
        """Wait for the test, and return a pidfd of the run's last descendant."""
        assert os.read(self._ready, 1), finish(self.process)
        child = self.process.pid
        while children := Path(f"/proc/{child}/task/{child}/children").read_text().split():
            (child,) = children
        assert Path(f"/proc/{child}/comm").read_text().startswith("qemu")
        return os.pidfd_open(int(child))

    def resume(self):
        os.write(self._go, b".")


def ends(pidfd):
    return bool(select.select([pidfd], [], [], 30)[0])


def host_network():
    links = [line.split(":")[0] for line in Path("/proc/net/dev").read_text().splitlines()]
    return links, sorted(Path("/run/netns").glob("*"))


@pytest.fixture
def waiting_run(tmp_path, debian):
    write(tmp_path, {"test_mine.py": WAITING_TEST})
    runs = []

    def launch(*command):
        runs.append(WaitingRun(*command))
        return runs[-1]

    yield launch
    for run in runs:
        run.process.kill()


def test_killed_run_leaves_nothing_and_its_neighbour_passes(waiting_run):
    """The neighbour is an ordinary user's own test file under plain pytest."""
    before = host_network()
    victim = waiting_run(BIN / "zcbed", "run", "test_mine.py")
    neighbour = waiting_run(
        *AS_ORDINARY_USER, BIN / "pytest", "--kernel", "debian:6.12", "--out", "out"
    )
    victims_qemu, neighbours_qemu = victim.qemu(), neighbour.qemu()
    # The taps and their namespace are nameless, and last only while these processes hold them.
    assert host_network() == before

    victim.process.kill()
    assert finish(victim.process).returncode == -signal.SIGKILL
    assert ends(victims_qemu)

    neighbour.resume()
    assert finish(neighbour.process).returncode == 0
    assert ends(neighbours_qemu)
    assert outcomes("out") == {"test_mine[virtio-udp-ipv4]": "pass"}
    assert load_run(Path("out")).machine.network == "virtio-net on bridged taps"


@pytest.mark.parametrize(
    "number",
    [
        signal.SIGHUP,
        *(pytest.param(n, marks=pytest.mark.slow) for n in (signal.SIGINT, signal.SIGTERM)),
    ],
)
def test_interrupted_run_gives_no_verdict(waiting_run, number):
    run = waiting_run(BIN / "zcbed", "run", "--out", "out", "test_mine.py")
    qemu = run.qemu()
    run.process.send_signal(number)
    done = finish(run.process)
    assert (done.returncode, done.stderr) == (2, "zcbed: interrupted\n")
    assert ends(qemu)
    assert load_run(Path("out")).verdict().exit_status == 2


@pytest.mark.slow
def test_run_killed_while_it_fills_the_cache_leaves_it_usable(tmp_path, debian, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache, shared"))
    words = ("run", "--kernel", debian.image, ONE_TEST)
    killing = with_stand_in(tmp_path / "bin", "depmod", "kill -9 $PPID")
    assert "ended by signal 9" in zcbed(*words, env=killing).stderr
    assert list(tmp_path.glob("*/zcbed/roots/*.partial"))
    both = [start(BIN / "zcbed", *words) for _ in range(2)]
    assert [finish(process).returncode for process in both] == [0, 0]


def test_without_taps_the_nics_are_e1000_and_the_results_say_so(tmp_path, debian):
    environment = with_stand_in(tmp_path / "bin", "unshare", "echo not permitted >&2; exit 1")
    topologies = ("--topology", "virtio", "--topology", "virtio-no-sg")
    tests = ("paths/test_copied_flag.py", "paths/test_holds.py")
    done = zcbed("run", *topologies, "--out", "out", *tests, env=environment)
    assert (done.returncode, set(outcomes("out").values())) == (0, {"pass"})
    fallback = "e1000 on a hub, since no tap could be made (not permitted)"
    assert f"note: the NICs are {fallback}" in done.stdout
    assert load_run(tmp_path / "out").machine.network == fallback
    assert "There are no taps, since " in done.stdout
    assert "virtio-net was NOT TESTED" in done.stdout.splitlines()[-1]
