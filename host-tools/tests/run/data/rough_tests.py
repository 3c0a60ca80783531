"""A user's tests that go wrong in every way. test_verdicts.py runs them in this order."""

import os

import pytest

from zcbed.testing import Completion, on

pytestmark = on("virtio", protocol="udp", family="ipv4")


def send_one(flow):
    flow.send(b"a payload to look for")
    assert flow.completions() == [Completion(0, 0, copied=False)]


def test_boot_arguments(flow):
    assert "unknown_word zcbed.mark=1" in flow.guest.read("/proc/cmdline")


def test_wrong_expectation(flow):
    """The NIC <copies> & says so."""
    flow.send(b"a payload to look for")
    assert flow.completions() == [Completion(0, 0, copied=True)]


def test_after_the_failure(flow):
    send_one(flow)


def test_id_that_never_completes(flow, monkeypatch):
    """Only the ledger objects: the test itself checks nothing."""
    monkeypatch.setattr(flow.guest.patience, "seconds", 0.2)
    flow.ledger.issue()


def test_missing_feature(flow):
    flow.guest.require("NO_SUCH_OPTION")


def test_mistake_in_the_test(flow):
    flow.no_such_method()


def test_crash(flow):
    flow.guest.write("/proc/sysrq-trigger", "c")


def test_after_the_crash(flow):
    send_one(flow)


def test_warning(flow):
    # The kernel tries to allocate the whole length before it reads anything.
    agent = flow.guest.agent
    file = agent.open("/proc/irq/default_smp_affinity", os.O_WRONLY)
    assert agent.submit("write", file, 0, 64 << 20).outcome() == "ENOMEM"


def test_after_the_warning(flow):
    send_one(flow)


def test_hang(flow, monkeypatch):
    flow.guest.qemu.command("stop")
    monkeypatch.setattr(flow.guest.patience, "hang_seconds", 1)
    flow.send(1000)
    pytest.fail("a stopped guest answered")


def test_after_the_hang(flow):
    send_one(flow)
