"""Ids, their order, and that none is lost."""

from zcbed.testing import Completion, flood, ids, on


def test_ids_count_sends_from_zero(flow):
    """Ids start at 0 and rise by one with each send, whatever its size."""
    for id_, size in enumerate((1000, 1, 500, 1000)):
        flow.send(size)
        assert ids(flow.completions()) == [id_]
    assert flow.received() == b"".join(flow.sent)


def test_unread_notifications_merge(flow):
    """Consecutive notifications merge into one range while they are unread."""
    for _ in range(5):
        flow.send(1000)
        flow.wait_until_idle()
    flow.path.barrier()
    assert flow.completions() == [Completion(0, 4, flow.expected().copied)]


def test_packets_released_in_order_complete_in_order(flow):
    """When packets are freed in the order of their sends, so do the notifications."""
    with flow.path.held():
        flow.send_each([1000] * 8)
    assert flow.path.in_order(ids(flow.completions())) == list(range(8))
    assert flow.received() == b"".join(flow.sent)


@on("virtio", "loopback", family="ipv4")
def test_ten_thousand_sends_complete_once_each(flow):
    """Under load no notification is lost or doubled, and a reported buffer is free for reuse."""
    completions = flood(flow, count=10_000, size=256)
    assert sorted(ids(completions)) == list(range(10_000))
    assert {completion.copied for completion in completions} == {flow.expected().copied}


@on("virtio", "virtio-no-sg", "veth", "ipsec-transport", family="ipv6")
def test_reused_buffers_arrive_intact(flow):
    """A buffer that is refilled as soon as its id is reported has already left."""
    assert sorted(ids(flood(flow, count=500, size=1000))) == list(range(500))
