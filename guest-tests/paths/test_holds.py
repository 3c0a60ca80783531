"""What a send does while its packet is parked in the sender's qdisc."""

import select

import pytest

from zcbed.testing import Completion, Struct, ids, on


def test_completion_waits_for_the_packet_and_wakes_poll(flow):
    """Nothing completes while a packet is held, and POLLERR wakes a blocked poll on release."""
    watched = Struct("ihh", int(flow.socket.fd), 0, 0)
    with flow.path.held() as hold:
        flow.send(1000)
        if flow.expected().completes_early:
            assert hold.packets() == 1
        else:
            assert flow.completed_so_far() == []
        poll = flow.guest.agent.start("ppoll", watched, 1, None, None, 0)
        assert poll.blocks() != flow.expected().completes_early
    flow.path.nudge()
    assert poll.finish() == 1
    assert watched.values[2] == select.POLLERR
    assert flow.completions() == [Completion(0, 0, flow.expected().copied)]


def check_write_during_a_hold(flow, check, segments):
    # TCP small queues would keep a third segment back until the release.
    expected, buffer = flow.expected(segments), flow.shaped_buffer(segments, count=2)
    if expected.result == "refused":
        with flow.path.held() as hold:
            assert flow.try_send(buffer) == "EIO", expected.reason
            assert hold.packets() == 0
            check.equal(flow.stray_ids(), [], "the failed send used an id, and reported it")
            buffer.rewrite()
        assert flow.received_so_far() == b""
        return
    old = buffer.data
    with flow.path.held():
        flow.send(buffer)
        new = buffer.rewrite()
    head = flow.copied_head() if expected.shares_pages else len(old)
    assert flow.received() == old[:head] + new[head:], expected.reason
    if flow.path.readable_on_wire:
        assert flow.on_wire() == old[:head] + new[head:]
    assert flow.completions() == [Completion(0, 0, expected.copied)], expected.reason


@pytest.mark.parametrize("segments", ["one", "many"])
def test_write_during_a_hold(flow, check, segments):
    """A write after send reaches the peer where pages are shared, and nowhere else."""
    check_write_during_a_hold(flow, check, segments)


@on("rtl8139")
@pytest.mark.parametrize("segments", ["one", "many"])
def test_only_the_checksummed_ip_version_is_zerocopy(flow, check, segments):
    """A device that checksums IPv4 alone gets the pages of IPv4 sends, and copies of the others."""
    check_write_during_a_hold(flow, check, segments)


def test_write_after_the_completion_never_leaves(flow):
    """Once its id is reported, a buffer belongs to the application again."""
    buffer = flow.buffer(1000)
    old = buffer.data
    flow.send(buffer)
    assert ids(flow.completions()) == [0]
    buffer.rewrite()
    assert flow.received() == old
    if flow.path.readable_on_wire:
        assert flow.on_wire() == old
