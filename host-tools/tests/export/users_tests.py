"""A user's tests. Those that fail ask for what no kernel promises, so they fail on any."""

from zcbed.testing import MSG_ZEROCOPY, Completion, on

udp = on("virtio", protocol="udp", family="ipv4")


@udp
def test_passes(flow):
    flow.send(1000)
    assert flow.completions() == [Completion(0, 0, copied=False)]


@udp
def test_reads_the_wire(flow):
    flow.send(b"sent")
    assert flow.on_wire() == b"other"


@udp
def test_stalls_the_tap(flow):
    with flow.device_held():
        flow.send(1000)
        assert len(flow.completed_so_far()) == 1


@udp
def test_fails_by_itself(flow):
    flow.send(1000)
    assert flow.completions()
    assert sum(range(3)) == 4


@on("virtio", protocol="tcp", family="ipv6")
def test_wants_a_copy_from_a_nic(flow):
    """It ends a comment */ #error with %s %n, "quotes", $(reboot), ??/ and \\"""
    buffer = flow.buffer(b"A" * 1000)
    with flow.path.held():
        flow.send(buffer, MSG_ZEROCOPY)
        buffer.fill(b"B")
    assert flow.received() == b"A" * 1000, '100%s of `it` @buf1 */ "changed" \\'
