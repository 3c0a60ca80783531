"""Each allocation of a send, failed in turn. Debian's kernels have no fault injection."""

import itertools
import socket

import pytest

from zcbed.testing import MSG_ZEROCOPY, MSS, PLAIN, Completion, Injection, Tap, abi, ids, on

NO_MEMORY = ("ENOBUFS", "ENOMEM", "EAGAIN", "EFAULT")


def send_failing(injection, nth, flow, buffer, flags=MSG_ZEROCOPY, address=None, allowed=NO_MEMORY):
    """Make and enter a send. Return its outcome, and whether it had an nth allocation to fail."""
    arguments = (
        buffer.address,
        len(buffer),
        flags | socket.MSG_DONTWAIT,
        address,
        len(address or b""),
    )
    call, failed = injection.fail_nth(nth, "sendto", flow.socket.fd, *arguments)
    if call.outcome() == "ok":
        flow.record(call, [buffer], flags)
    else:
        assert call.outcome() in allowed
    return call.outcome(), failed


@on("virtio", "virtio-no-tso", "virtio-no-sg")
@pytest.mark.parametrize("situation", ["idle", "corked", "captured"])
def test_failed_allocation_loses_and_doubles_nothing(new_flow, trial, situation):
    """Whichever allocation fails, a successful send completes once and a failed one never."""
    injection = trial.keep(Injection(trial.guest))
    if situation == "captured":
        trial.keep(Tap(trial.guest, trial.path.device))
    for nth in itertools.count(1):
        flow = new_flow()
        buffer = flow.shaped_buffer("many", count=2)
        if situation == "corked":
            flow.send(100, MSG_ZEROCOPY | socket.MSG_MORE)
        _, failed = send_failing(injection, nth, flow, buffer)
        assert b"".join(flow.sent).startswith(flow.received_so_far())
        flow.cork(False)
        flow.disconnect()  # TCP would send a dropped packet again only after its timeout.
        assert sorted(ids(flow.completions())) == list(range(len(flow.sent)))
        if not failed:
            # A corked TCP send joins the tracker and the packet of the one before it.
            joins = (situation, flow.protocol) == ("corked", "tcp")
            assert nth > 2 or joins, "the send allocated less than a tracker and a packet"
            break


@on("loopback", "veth", protocol="udp")
def test_packet_that_cannot_be_copied_is_dropped(flow, trial):
    """Without memory for the copy, a local receiver gets nothing rather than the user's pages."""
    injection = trial.keep(Injection(trial.guest))
    with injection.no_atomic_pages():
        flow.send(1000)
        assert ids(flow.completions()) == [0]
    assert flow.received_so_far() == b""


@on("bridge", protocol="udp")
@pytest.mark.parametrize("captures", [1, 2])
def test_capture_that_cannot_copy_gets_nothing(flow, trial, captures):
    """Without memory for the copy, a capture misses the packet, which still leaves intact."""
    injection = trial.keep(Injection(trial.guest))
    sockets = [trial.keep(Tap(trial.guest, flow.path.device)) for _ in range(captures)]
    # The packet waits behind the capture, because the receiving NIC needs memory too.
    with flow.path.held(device=flow.path.nic_device), injection.no_atomic_pages():
        flow.send(1000)
    assert flow.completions() == [Completion(0, 0, copied=False)]
    assert flow.received() == flow.sent[0]
    assert [sock.receive() for sock in sockets] == [None] * captures


@on("bridge", protocol="udp", family="ipv4")
def test_failed_capture_leaves_the_packet_shared(flow, trial):
    """Whichever allocation a capture lacks, it changes only its clone, and keeps no pages."""
    injection = trial.keep(Injection(trial.guest))
    trial.keep(Tap(trial.guest, flow.path.device))
    for nth in itertools.count(1):
        buffer = flow.buffer(1000)
        arguments = (buffer.address, len(buffer), MSG_ZEROCOPY | socket.MSG_DONTWAIT, None, 0)
        with flow.path.held(device=flow.path.nic_device) as hold:
            call, failed = injection.fail_nth(nth, "sendto", flow.socket.fd, *arguments)
            if call.outcome() == "ok":
                flow.record(call, [buffer], MSG_ZEROCOPY)
            if hold.packets():
                assert flow.read_completions() == []
        flow.completions()
        if not failed:
            break


@pytest.fixture
def jumbo(trial):
    """Before 5.11 lo segments in software, and a failure there is udp-late-failure-uses-an-id."""
    trial.set_mtu(65536)


@on("loopback", protocol="udp", family="ipv4")
def test_copy_that_fails_half_way_harms_nothing(jumbo, flow, trial):
    """Whichever page of a capture's copy is missing, the packet arrives intact and completes."""
    injection = trial.keep(Injection(trial.guest))
    capture = trial.keep(Tap(trial.guest, flow.path.device))
    for nth in itertools.count(1):
        buffer = flow.buffer(13_000)
        outcome, failed = send_failing(injection, nth, flow, buffer)
        if outcome == "ok":
            assert flow.received() == buffer.data
        flow.completions()
        if not failed:
            break
    sizes = [len(message.data) for message in iter(capture.receive, None)]
    assert max(sizes) > len(buffer), "the capture saw no packet of several pages"


@on("loopback", protocol="udp", family="ipv4")
def test_copy_that_fails_half_way_frees_its_pages(jumbo, flow, trial):
    """Whichever page of a copy is missing, those that it has got so far are freed."""
    guest, injection, rounds = trial.guest, trial.keep(Injection(trial.guest)), 3
    for sock in (trial.keep(Tap(guest, flow.path.device)), flow.receiver):
        sock.reject_everything()
    buffer = flow.buffer(60_000)
    arguments = (buffer.address, len(buffer), MSG_ZEROCOPY | socket.MSG_DONTWAIT, None, 0)
    before = guest.pages_accounted_for()
    for _ in range(rounds):
        for nth in itertools.count(1):
            call, failed = injection.fail_nth(nth, "sendto", flow.socket.fd, *arguments)
            if call.outcome() == "ok":
                flow.record(call, [buffer], MSG_ZEROCOPY)
            if not failed:
                break
    flow.completions()
    half = rounds * sum(range(len(buffer) // guest.page_size)) // 2
    guest.patience.until(
        lambda: before - guest.pages_accounted_for() < max(half, 128), "the pages are never freed"
    )


@on("virtio", protocol="udp")
def test_timestamp_that_cannot_copy_is_dropped(flow, trial):
    """Without memory for the copy, no timestamp is queued with the user's pages in it."""
    injection = trial.keep(Injection(trial.guest))
    flags = abi.SOF_TIMESTAMPING_SOFTWARE | abi.SOF_TIMESTAMPING_TX_SCHED
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, flags)
    with flow.path.held(), injection.no_atomic_pages():
        flow.send(1000)
    assert flow.completions() == [Completion(0, 0, copied=False)]
    assert flow.ledger.other_errors == []
    assert flow.received() == flow.sent[0]


@on("virtio", protocol="tcp", family="ipv4")
@pytest.mark.parametrize(
    "flags", [MSG_ZEROCOPY, pytest.param(PLAIN, marks=pytest.mark.slow)], ids=["zerocopy", "plain"]
)
def test_failed_allocation_in_a_stream_completes_nothing_early(trial, cell, flags):
    """Whichever allocation fails as TCP appends, splits and clones, ids wait for their ACKs."""
    injection = trial.keep(Injection(trial.guest))
    for nth in itertools.count(1):
        peer = trial.scripted(cell.family, window=0)
        peer.send(100, MSG_ZEROCOPY | socket.MSG_MORE)
        peer.cork(True)
        peer.acknowledge(0, window=2048)
        _, failed = send_failing(injection, nth, peer, peer.buffer(4 * MSS), flags)
        peer.cork(False)
        peer.expect_completed()
        total = sum(map(len, peer.sent))
        peer.acknowledge_up_to((total if flags == MSG_ZEROCOPY else 100) - 1)
        peer.expect_completed()
        peer.acknowledge_up_to(total)
        assert ids(peer.completions()) == list(range(peer.ledger.next_id))
        if not failed:
            assert nth > 2, "the send split and cloned nothing"
            break


@on("virtio", protocol="tcp", family="ipv4")
def test_failed_allocation_in_fast_open_uses_an_id_only_with_data(new_flow, trial):
    """Whichever allocation fails, an opening send has an id exactly if its SYN took data."""
    injection, flags = trial.keep(Injection(trial.guest)), MSG_ZEROCOPY | socket.MSG_FASTOPEN
    for nth in itertools.count(1):
        flow = new_flow(connect=False)
        flow.socket.set_option(socket.IPPROTO_TCP, abi.TCP_FASTOPEN_NO_COOKIE, 1)
        with flow.path.held() as hold:
            allowed = (*NO_MEMORY, "EINPROGRESS", "ENETUNREACH")
            arguments = (flow.buffer(500), flags, flow.peer_address, allowed)
            _, failed = send_failing(injection, nth, flow, *arguments)
            assert flow.completed_so_far() == []
            flow.disconnect()
            hold.drop()
        flow.socket.pending_error()
        flow.connect()
        flow.send(1000)
        assert ids(flow.completions()) == list(range(len(flow.sent)))
        if not failed:
            assert nth > 3, "the send allocated less than a tracker, a request and a SYN"
            break
