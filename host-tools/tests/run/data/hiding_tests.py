"""Known faults, each alone and with something else behind it. See test_hiding.py."""

import os

import pytest

from zcbed.testing import Completion, Struct, on

pytestmark = on("virtio", protocol="udp", family="ipv4")


@pytest.fixture(autouse=True)
def _no_long_waits(flow, monkeypatch):
    monkeypatch.setattr(flow.guest.patience, "seconds", 1)


def warn(guest, file="default_smp_affinity"):
    """The kernel tries to allocate the whole length before it reads anything."""
    guest.write("/sys/kernel/debug/clear_warn_once", "1")
    opened = guest.agent.open(f"/proc/irq/{file}", os.O_WRONLY)
    guest.agent.submit("write", opened, 0, 64 << 20).outcome()


def leak_a_page(flow):
    """A pipe that nobody closes keeps it."""
    ends, vector = Struct("ii", 0, 0), Struct("PN", flow.buffer(100).address, 100)
    flow.guest.agent.call("pipe2", ends, 0)
    flow.guest.agent.call("vmsplice", ends.values[1], vector, 1, 0)


def sent(flow, count=1):
    flow.send_each([1000] * count)
    flow.settle()
    return flow.completions()


def test_value_alone(flow, check):
    check.equal(sent(flow), [Completion(0, 0, copied=True)], "the NIC copies")
    assert len(flow.received()) == 1000


def test_value_that_is_another(flow):
    assert sent(flow, 2) == [Completion(0, 0, copied=True)], "the NIC copies"


def test_value_and_a_later_check(flow, check):
    check.equal(sent(flow), [Completion(0, 0, copied=True)], "the NIC copies")
    assert len(flow.received()) == 999


def test_value_and_a_lost_notification(flow):
    completions = sent(flow)
    flow.ledger.issue()
    assert completions == [Completion(0, 0, copied=True)], "the NIC copies"


def test_value_alone_with_all_left_in_place(flow):
    completions = sent(flow)
    flow.path.held().__enter__()
    flow.send(1000)
    flow.cork(True)
    flow.send(1000)
    assert completions == [Completion(0, 0, copied=True)], "the NIC copies"


def test_leak_alone(flow):
    leak_a_page(flow)


def test_leak_and_another(flow):
    leak_a_page(flow)
    flow.path.sender.socket()


def test_splat_and_another(flow):
    warn(flow.guest)
    warn(flow.guest, "1/smp_affinity")


def test_splat_and_a_panic(flow):
    warn(flow.guest)
    flow.guest.write("/proc/sysrq-trigger", "c")


def test_splat_alone(flow):
    warn(flow.guest)
