"""Written against the first release, with what its manual offered."""

import pytest

from zcbed.testing import (
    MSG_ZEROCOPY,
    PLAIN,
    Completion,
    GuestError,
    Lane,
    Tcpdump,
    Walk,
    flood,
    ids,
    on,
)

pytestmark = on("virtio", protocol="udp", family="ipv4")


def test_rewrite(flow):
    buffer = flow.buffer(b"A" * 1000)
    with flow.path.held() as hold:
        flow.send(buffer, MSG_ZEROCOPY)
        assert (flow.completed_so_far(), hold.packets()) == ([], 1)
        buffer.fill(b"B")
    assert flow.received() == flow.on_wire() == b"B" * 1000
    assert flow.completions() == [Completion(0, 0, flow.expected().copied)]


def test_vocabulary(new_flow, trial, guest, path, kernel, cell, topology):
    flow = new_flow()
    trial.set_sysctl(path.sender, "net.ipv4.ip_default_ttl", 9)
    flow.use_lane(Lane.BYPASS)
    assert ids(flood(flow, 10, 100)) == list(range(10))
    with path.firewall("udp length 1008 drop"), pytest.raises(GuestError):
        flow.send(1000, PLAIN)
    with Tcpdump(guest, path.device) as tcpdump:
        flow.send(b"look for this", PLAIN)
        tcpdump.wait_for(b"look for this")
    assert guest.run("uname", "-r").strip() == kernel.release
    assert cell.topology is topology and Walk(trial, cell.protocol, cell.family)


def test_known_check(flow):
    flow.send(1000)
    assert flow.completions()[0].copied, "the NIC copies"


def test_known_loss(flow, monkeypatch):
    monkeypatch.setattr(flow.guest.patience, "seconds", 0.5)
    flow.ledger.issue()


@pytest.mark.xfail(reason="not yet")
def test_marked(flow):
    assert flow.try_send(1 << 17) == "sent"


def test_failure(flow):
    flow.send(1000)
    assert flow.completions() == [Completion(0, 0, copied=True)]


def test_skip(flow):
    flow.guest.require("NO_SUCH_OPTION")
