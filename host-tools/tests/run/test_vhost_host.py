"""The vhost tests' own checks can fail, and a failure or a missing feature costs no guest."""

import random
import shutil
import struct

import pytest
from commands import CHECKOUT, outcomes, results, zcbed

from zcbed.errors import KernelFailure
from zcbed.guest.checks import Checks
from zcbed.vhost.frames import Frame
from zcbed.vhost.ledger import Ledger
from zcbed.vhost.vring import Segment, Vring
from zcbed.zerocopy.memory import POISON

VHOST_TESTS = CHECKOUT / "guest-tests/vhost"
FAILS_DURING_A_HOLD = """\
from zcbed.vhost.testing import Frame, only, zerocopy_on

pytestmark = [zerocopy_on, only("tap")]

def test_fails(vhost, ring):
    vhost.hold()
    ring.send(Frame())
    assert vhost.waits(ring.set_backend(None))
    assert ring.outstanding() == []

def test_follows(vhost, ring):
    assert vhost.shared(ring, [Frame()]) == [0]
"""
CUT_SHORT = """\
import socket

from zcbed.testing import on
from zcbed.testing.interfaces import RdsFlow, TxRing, VsockFlow, corked
from zcbed.testing.vhost import Frame, only, routes, zerocopy_on

pytestmark = zerocopy_on

@only("tap")
def test_vhost(vhost, ring):
    vhost.hold(routes.SINK)
    vhost.sender(socket.SOCK_STREAM).send(100)
    ring.send(Frame(to=routes.SINK), Frame())
    assert False

def test_vsock(trial, uring):
    vsock = VsockFlow(trial)
    vsock.send(100)
    uring.register(trial.memory.buffer(1), tag=uring.ledger.issue("release"))
    uring.send(vsock, 100, "fixed")
    assert False

def test_rds(trial):
    local = RdsFlow(trial)
    local.send(1, trial.memory.buffer(100))
    assert False

@on("loopback", protocol="tcp", family="ipv4")
def test_uring_and_tx_ring(trial, flow, uring):
    flow.path.held()
    TxRing(trial).send(0)
    with corked(flow):
        uring.send(flow, 100)
        assert False
"""


def used_ring(ring, elements):
    """What a device writes to return these pairs of head and length."""
    content = bytearray(ring.used_size)
    struct.pack_into("<H", content, 2, (ring.used + len(elements)) % 2**16)
    for position, element in enumerate(elements, ring.used):
        struct.pack_into("<II", content, 4 + 8 * (position % ring.size), *element)
    return bytes(content)


@pytest.mark.parametrize("seed", range(5))
def test_ring_takes_back_any_order_across_both_wraps(seed):
    rng, ring, out, check = random.Random(seed), Vring(8, 2**16 - 20), [], Checks()
    for _ in range(100):
        while ring.room and rng.random() < 0.7:
            out.append(ring.add([Segment(0, 1)] * rng.randint(1, ring.room)))
        assert len(set(out)) == len(out)
        done = rng.sample(out, rng.randint(0, len(out)))
        assert ring.take_used(used_ring(ring, [(head, 0) for head in done]), check) == done
        out = [head for head in out if head not in done]
    ring.take_used(used_ring(ring, [(head, 0) for head in out]), check)
    assert (ring.room, ring.used, check.failures) == (8, ring.available, [])


@pytest.mark.parametrize(
    ("returned", "complaint"),
    [
        (lambda head: [(head, 0)] * 2, "which it did not have"),
        (lambda head: [(head, 0)] * 3, "returned 3 descriptors, but had only 2"),
        (lambda head: [(head, 2)], "written 2 bytes"),
    ],
)
def test_ring_notices_a_broken_rule_once_and_goes_on(returned, complaint):
    ring, check = Vring(8), Checks()
    head, other = (ring.add([Segment(0, 1)]) for _ in range(2))
    assert ring.take_used(used_ring(ring, returned(head)), check) == [head]
    assert ring.take_used(used_ring(ring, [(other, 0)]), check) == [other]
    [breach] = check.failures
    assert complaint in str(breach)


@pytest.mark.parametrize(
    ("arrivals", "complaint"),
    [
        (lambda sent: [sent.data[:-6] + bytes([POISON]) * 6], "written after frame 1 was returned"),
        (lambda sent: [sent.data] * 2, "twice"),
        (lambda sent: [sent.data[:-1]], "arrived with 1399"),
        (lambda sent: [sent.new_data], "bytes that it never had"),
    ],
)
def test_ledger_notices_a_wrong_frame(arrivals, complaint):
    ledger = Ledger()
    with pytest.raises(KernelFailure, match=complaint):
        for data in arrivals(ledger.enter(Frame())):
            ledger.saw(data)
    assert ledger.missing_on_wire() == []


@pytest.mark.slow
def test_failure_during_a_hold_keeps_the_guest(tmp_path, debian):
    (tmp_path / "test_mine.py").write_text(FAILS_DURING_A_HOLD)
    assert zcbed("run", "--out", "out", "test_mine.py").returncode == 1
    assert outcomes("out") == {"test_fails[tap]": "fail", "test_follows[tap]": "pass"}
    [finding] = results("out")["test_fails[tap]"].findings
    assert "[frame 1] == []" in finding.message
    assert len(list(tmp_path.glob("out/console*.log"))) == 1


@pytest.mark.slow
def test_what_a_failed_test_still_holds_is_no_second_finding(tmp_path, debian):
    (tmp_path / "test_mine.py").write_text(CUT_SHORT)
    assert zcbed("run", "--out", "out", "test_mine.py").returncode == 1
    found = [[f.message.splitlines()[0] for f in r.findings] for r in results("out").values()]
    assert found == [["assert False"]] * 4
    assert len(list(tmp_path.glob("out/console*.log"))) == 1


@pytest.mark.slow
def test_kernel_without_vhost_net_skips_and_says_why(tmp_path, debian):
    boot = tmp_path / "kernel/boot"
    boot.mkdir(parents=True)
    shutil.copy(debian.image, boot)
    for directory in debian.image.parents[1].iterdir():
        if directory.name != "boot":
            (boot.parent / directory.name).symlink_to(directory)
    config = (f"CONFIG_{k}={v}\n" for k, v in debian.config.items() if k != "VHOST_NET")
    (boot / f"config-{debian.release}").write_text("".join(config))

    tests = VHOST_TESTS / "test_vhost_default.py"
    done = zcbed("run", "--kernel", boot / debian.image.name, "--out", "out", tests)
    assert set(outcomes("out").values()) == {"skip"}
    assert "the kernel lacks CONFIG_VHOST_NET" in done.stdout
