"""MSG_ZEROCOPY through Open vSwitch and a bridge's netfilter queue, which both ask user space."""

import pytest

from zcbed.testing import Completion, NetfilterQueue, on

pytestmark = pytest.mark.slow
on_udp = on("openvswitch.toml", protocol="udp")
each_shape = pytest.mark.parametrize("segments", ["one", "many"])


@pytest.fixture
def switch(flow, trial):
    trial.defer(flow.path.switch.act, "output")
    return flow.path.switch


def send_through(switch, actions, flow, payload):
    """Only this send meets the actions, and no barrier or ACK after it."""
    switch.act(*actions)
    try:
        flow.send(payload)
    finally:
        switch.act("output")


@on("openvswitch.toml")
@each_shape
def test_switch_forwards_the_pages(flow, segments):
    """Behind Open vSwitch a packet still shares its pages, and keeps its send pending."""
    buffer, head = flow.shaped_buffer(segments, count=2), flow.copied_head()
    with flow.path.held(device=flow.path.nic_device):
        flow.send(buffer)
        assert flow.completed_so_far() == []
        new = buffer.rewrite()
    assert flow.received() == flow.sent[0][:head] + new[head:]
    assert flow.completions() == [Completion(0, 0, copied=False)]


@on_udp
def test_switch_that_drops_a_datagram_completes_it(flow, switch):
    """A datagram whose flow has no action completes once, without a copy."""
    send_through(switch, [], flow, 1000)
    assert flow.completions() == [Completion(0, 0, copied=False)]
    assert flow.received_so_far() == b""


@on_udp
@each_shape
@pytest.mark.parametrize("action", ["miss", "upcall"])
def test_unread_upcall_is_a_copy(flow, switch, action, segments):
    """An upcall's checksum copies the datagram, so an idle daemon delays no completion."""
    buffer = flow.shaped_buffer(segments, count=2)
    with switch.listen() as upcalls:
        send_through(switch, [action], flow, buffer)
        assert flow.completions() == [Completion(0, 0, copied=True)]
        payloads = [upcalls.read()[-1000:] for _ in range(len(buffer) // 1000)]
    assert b"".join(payloads) == flow.sent[0]


@on("openvswitch.toml", protocol="tcp")
@pytest.mark.parametrize("action", ["miss", "upcall"])
def test_failed_upcall_leaves_the_packet_pending(flow, switch, action):
    """An upcall that nobody takes completes nothing, while its packet goes on to the output."""
    buffer = flow.shaped_buffer("many", count=2)
    with flow.path.held(device=flow.path.nic_device) as hold:
        send_through(switch, [action, "output"], flow, buffer)
        assert hold.packets() == 1
        assert flow.completed_so_far() == []
        new = buffer.rewrite()
    assert flow.received() == new
    assert flow.completions() == [Completion(0, 0, copied=True)]


@on("bridge", protocol="udp")
@pytest.mark.parametrize("accept", [True, False], ids=["accept", "drop"])
@pytest.mark.parametrize("content", [True, False], ids=["content", "name"])
def test_bridge_queue_keeps_the_send_pending(flow, content, accept):
    """A frame that waits for a verdict on the bridge shares its pages until that comes."""
    flow.guest.require("NF_TABLES_BRIDGE")
    buffer, head = flow.buffer(1000), flow.copied_head()
    with (
        NetfilterQueue(flow.guest, flow.path.sender, gso=True, content=content) as queue,
        flow.path.firewall(f"udp sport {flow.port} queue", family="bridge"),
    ):
        flow.send(buffer)
        number, _ = queue.read()
        assert flow.completed_so_far() == []
        new = buffer.rewrite()
        queue.decide(number, accept=accept)
        assert flow.completions() == [Completion(0, 0, copied=False)]
    assert flow.received_so_far() == (flow.sent[0][:head] + new[head:] if accept else b"")
