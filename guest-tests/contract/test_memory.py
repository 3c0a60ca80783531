"""The memory that a send may come from, and what may happen to it meanwhile."""

import mmap
import random
import socket

import pytest

from zcbed.testing import PLAIN, Completion, abi, ids, on

pytestmark = on("virtio", "loopback")

MREMAP_MAYMOVE_FIXED = 3


def allow_large_sends(flow):
    if flow.protocol == "udp":
        flow.socket.set_option(socket.IPPROTO_UDP, abi.UDP_SEGMENT, 1400)


@pytest.mark.parametrize("how", ["munmap", "discard", "mremap"])
def test_pages_outlive_their_mapping(flow, how):
    """The kernel holds the pages themselves, so unmapping a buffer in flight is safe."""
    allow_large_sends(flow)
    agent, buffer = flow.guest.agent, flow.buffer(12_000)
    size = len(buffer.mapping.content)
    with flow.path.held():
        flow.send(buffer)
        if how == "munmap":
            buffer.unmap()
        elif how == "discard":
            agent.call("madvise", buffer.address, size, mmap.MADV_DONTNEED)
            buffer.rewrite()
        else:
            target = flow.memory.map(size).address
            agent.call("mremap", buffer.address, size, size, MREMAP_MAYMOVE_FIXED, target)
            buffer.mapping.mapped = False
        flow.memory.buffer(256 << 10)  # Would take the pages, had they been freed.
    assert flow.received() == flow.sent[0]
    assert flow.completions() == [Completion(0, 0, flow.expected().copied)]


@on("virtio", "virtio-no-tso", "virtio-no-csum", "loopback")
def test_any_alignment_and_size(flow):
    """Buffers may start and end anywhere in a page."""
    page, rng = flow.guest.page_size, random.Random(1)
    sizes = (1, 2, 1000) if flow.protocol == "udp" else (1, 1000, page - 1, page, page + 1, 70_000)
    shapes = [(size, offset) for size in sizes for offset in (0, 1, page - 1, rng.randrange(page))]
    flow.send_each([flow.buffer(size, offset) for size, offset in shapes])
    assert sorted(ids(flow.completions())) == list(range(len(shapes)))
    assert flow.received() == b"".join(flow.sent)


@on("virtio", "virtio-no-tso", "virtio-plain-ring", "loopback")
def test_vector_of_odd_pieces(flow):
    """Adjacent, overlapping, repeated and empty iovecs arrive in their order, as one send."""
    allow_large_sends(flow)
    page = flow.guest.page_size
    data = flow.buffer(2 * page)
    cuts = [(0, 10), (10, 700), (701, 900), (900, 900), (0, 700), (page - 5, page + 2000), (5, 6)]
    flow.send([data[start:end] for start, end in cuts])
    assert flow.completions() == [Completion(0, 0, flow.expected().copied)]
    assert flow.received() == flow.sent[0]


@on("virtio", "virtio-plain-ring", "loopback", protocol="tcp")
@pytest.mark.parametrize("corked", [False, True], ids=["one-send", "many-sends"])
def test_more_fragments_than_a_packet_has(flow, corked):
    """TCP starts a new packet when the fragments run out, and stays zerocopy."""
    limit = flow.guest.max_skb_frags
    for count in (limit, limit + 1, 3 * limit + 1):
        buffers, first = flow.memory.scattered(count, 31), flow.ledger.next_id
        with flow.path.held():
            flow.cork(True)
            flow.send_each(buffers if corked else [buffers])
            flow.cork(False)
            assert flow.completed_so_far() == []
        completions = flow.completions()
        assert sorted(ids(completions)) == list(range(first, flow.ledger.next_id))
        assert {completion.copied for completion in completions} == {flow.expected().copied}
    assert flow.received() == b"".join(flow.sent)


def test_adjacent_pieces_take_one_fragment(flow):
    """Consecutive pieces of one page are joined, so they do not count against the limit."""
    buffer = flow.buffer(1000)
    with flow.path.held() as hold:
        flow.send([buffer[at : at + 20] for at in range(0, 1000, 20)])
        assert hold.packets() == 1
    assert flow.completions() == [Completion(0, 0, flow.expected().copied)]
    assert flow.received() == buffer.data


@on("virtio", protocol="tcp", family="ipv4")
def test_plain_sends_leave_the_fragments_to_shared_pages(flow):
    """Consecutive copied sends are joined too, so that pages still fit into their packet."""
    with flow.path.held() as hold:
        flow.cork(True)
        flow.send_each([flow.buffer(10)] * flow.guest.max_skb_frags, PLAIN)
        flow.send(100)
        flow.cork(False)
        assert hold.packets() == 1
    assert flow.received() == b"".join(flow.sent)


def test_pieces_of_different_pages_are_not_joined(flow):
    """A piece that starts at the offset where the last one ended keeps to its own page."""
    pieces = [flow.buffer(200, offset) for offset in range(0, 1000, 200)]
    flow.send(pieces)
    flow.cork(True)
    flow.send_each([flow.buffer(200, offset) for offset in range(0, 1000, 200)])
    flow.cork(False)
    assert flow.received() == b"".join(flow.sent)


@on("virtio")
def test_send_buffer_is_charged_for_every_page_touched(flow):
    """A send counts against SO_SNDBUF with whole pages, so one that straddles two costs both."""
    page, charges = flow.guest.page_size, []
    for offset in (0, page - 1000, page - 999):
        with flow.path.held():
            flow.send(flow.buffer(1000, offset))
            memory = flow.socket.memory()
        charges.append(memory.wmem_queued if flow.protocol == "tcp" else memory.wmem_alloc)
        flow.wait_until_idle()
    assert charges[0] > page
    assert charges == [charges[0], charges[0], charges[0] + page]


@on("virtio", protocol="tcp")
def test_tcp_shares_sends_of_every_size(flow):
    """No send is too small to be shared, and a large one is shared to its last byte."""
    page = flow.guest.page_size
    shapes = [(1, 0), (2, page - 1), (63, 5), (255, 0), (page, 0), (page + 1, 1), (600_000, 9)]
    buffers = [flow.buffer(size, offset) for size, offset in shapes]
    with flow.path.held():
        flow.send_each(buffers)
        assert flow.completed_so_far() == []
        new = b"".join(buffer.rewrite() for buffer in buffers)
    assert flow.received() == new
    assert not any(completion.copied for completion in flow.completions())


@pytest.mark.parametrize("kind", ["read-only", "untouched", "shared"])
def test_other_kinds_of_memory(flow, kind):
    """Read-only, never-written and shared memory is zerocopy too."""
    flags = mmap.MAP_SHARED if kind == "shared" else mmap.MAP_PRIVATE
    buffer = flow.memory.map(1000, flags=flags | mmap.MAP_ANONYMOUS)[:1000]
    if kind != "untouched":
        buffer.write(flow.memory.generate(1000))
    if kind == "read-only":
        buffer.protect(mmap.PROT_READ)
    flow.send(buffer)
    assert flow.completions() == [Completion(0, 0, flow.expected().copied)]
    assert flow.received() == buffer.data


@on("virtio", "virtio-no-tso", "loopback")
def test_huge_pages(flow, trial):
    """Sends from a huge page, and across two, arrive intact and give the pages back."""
    allow_large_sends(flow)
    huge = trial.huge_pages(2)
    middle = len(huge) // 2
    parts = [huge[start:][:60_000] for start in (0, 70_001, middle - 30_000)]
    for part in parts:
        part.write(flow.memory.generate(len(part)))
    ordinary = flow.buffer(100)
    flow.send_each([*parts, [parts[0][:9000], ordinary, parts[2][21_000:39_000], parts[1][:1]]])
    completions = flow.completions()
    assert {completion.copied for completion in completions} == {flow.expected().copied}
    assert flow.received() == b"".join(flow.sent)


@on(
    *("virtio-no-sg", "virtio-no-csum", "veth-gro", "tun", "ipsec-transport", "vxlan", "nfqueue"),
    protocol="tcp",
    family="ipv4",
)
def test_huge_fragment_survives_every_copy(flow, trial):
    """One fragment of many pages is copied or cut exactly, though the copy needs more fragments."""
    buffer = trial.huge_pages(1)[777:][: 20 * flow.segment_size()]
    buffer.write(flow.memory.generate(len(buffer)))
    flow.send(buffer)
    assert ids(flow.completions()) == [0]
    assert flow.received() == flow.sent[0]


@on("veth", protocol="tcp")
def test_big_tcp_packet_is_copied_whole(new_flow, trial):
    """A packet too large for MAX_SKB_FRAGS single pages is copied for a local receiver."""
    trial.keep(trial.path.device.big_tcp(256 << 10))
    trial.set_sysctl(trial.path.sender, "net.ipv4.tcp_min_tso_segs", 255)
    flow = new_flow()
    flow.send(1000)  # The window is scaled from the first ACK on.
    assert ids(flow.completions()) == [0]
    buffer = trial.huge_pages(1)[100:][:200_000]
    buffer.write(flow.memory.generate(len(buffer)))
    with flow.path.held() as hold:
        flow.send(buffer)
        assert hold.packets() <= 2, "TCP built no large packet"
    assert flow.completions() == [Completion(1, 1, copied=True)]
    assert flow.received() == b"".join(flow.sent)
