"""GRO's lists: the one packet whose frag_list holds other sends' pages and their ubuf_info."""

import contextlib
import enum
import socket
import struct

import pytest

from zcbed.testing import MSG_ZEROCOPY, MSS, Device, Lane, ids, inet_address, on

pytestmark = [pytest.mark.slow, on("gro-list.toml", protocol="tcp", family="ipv4")]

SEGMENTS = 5
NO_PUSH = socket.MSG_MORE | socket.MSG_EOR
"""A packet of its own, without the PSH that would end GRO's batch."""
RDS_TCP_PORT, RDS_PORT = 16385, 4000
RDS_HEADER = struct.Struct("!QQIHH24x")
SOL_RDS, SO_RDS_TRANSPORT, TRANSPORT_TCP = 276, 8, 2


class Mark(enum.IntEnum):
    SEGMENT, DELIVER, DELIVER_PULLED = range(1, 4)


@contextlib.contextmanager
def chained(path, sock, mark):
    """Make one list of the block's segments, which goes where the mark says."""
    exit_device = Device(path.sender, "br0" if mark is Mark.SEGMENT else "side")
    with path.held(device=exit_device) as behind:
        with path.held(device=Device(path.sender, "cutter")):
            sock.set_option(socket.SOL_SOCKET, socket.SO_MARK, mark)
            yield
            sock.set_option(socket.SOL_SOCKET, socket.SO_MARK, 0)
        path.guest.patience.until(behind.packets, "GRO never passed the segments on")
        packets = behind.packets()
    path.barrier()
    if packets > 2:  # The last segment of a large send has PSH, and stays apart.
        pytest.skip("GRO makes no list of TCP segments (6.10)")


@pytest.mark.parametrize("held", [1, 3], ids=["pulled", "whole"])
@pytest.mark.parametrize("sends", [1, SEGMENTS], ids=["one-send", "many-sends"])
def test_segment_of_a_list_keeps_its_own_send_pending(trial, cell, sends, held):
    """After skb_segment() has cut a list, a queued segment delays its own send and no other."""
    peer, size = trial.scripted(cell.family), SEGMENTS * MSS // sends
    buffer = peer.buffer(SEGMENTS * MSS)
    buffer[held * MSS :][:MSS].write(b"H" * MSS)
    with peer.path.held(Lane.SECOND, peer.path.nic_device) as hold:
        hold.also_catch(b"H")
        with chained(peer.path, peer.socket, Mark.SEGMENT):
            for start in range(0, len(buffer), size):
                peer.send(buffer[start:][:size], MSG_ZEROCOPY | NO_PUSH)
        assert hold.packets() == 1
        peer.acknowledge(len(buffer))
        peer.expect_completed(*(id_ for id_ in range(sends) if id_ != held * MSS // size))
    (last,) = peer.completions()
    if sends == 1:  # Where the owner changes, skb_zerocopy_clone() reports a copy of no bytes.
        assert not last.copied
    assert b"".join(data for _, data in sorted(peer.segments())) == buffer.data


def connect_to_rds(trial):
    """Return a TCP socket that the peer's RDS has accepted, and the RDS socket behind that."""
    trial.guest.require("RDS", "RDS_TCP")
    path, address = trial.path, trial.path.peer_station.address("ipv4")
    path.spoiled = True  # RDS keeps a connection for as long as its namespace.
    receiver = trial.keep(path.peer.socket(socket.AF_RDS, socket.SOCK_SEQPACKET))
    receiver.queue_option(SOL_RDS, SO_RDS_TRANSPORT, TRANSPORT_TCP)
    receiver.queue_bind(inet_address(address, RDS_PORT))
    trial.set_sysctl(path.sender, "net.ipv4.tcp_timestamps", 0)  # GRO wants equal options.
    sock = path.sender.socket(socket.AF_INET, socket.SOCK_STREAM)
    sender = trial.sender(sock)
    sock.queue_option(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.queue_option(socket.IPPROTO_TCP, socket.TCP_MAXSEG, MSS)
    sock.queue_deadline()
    sock.queue_connect(inet_address(address, RDS_TCP_PORT)).result()
    return sender, receiver


def rds_stream(trial):
    """Messages that begin in each part of each segment, and the TCP stream that carries them."""
    messages = [trial.memory.generate(size) for size in (1052, 652, 252, 852, 1952)]
    return messages, b"".join(
        RDS_HEADER.pack(sequence, 0, len(message), RDS_PORT, RDS_PORT) + message
        for sequence, message in enumerate(messages, 1)
    )


@pytest.mark.parametrize("mark", [Mark.DELIVER, Mark.DELIVER_PULLED], ids=["paged", "pulled"])
def test_message_carved_from_a_list_outlives_no_completion(trial, cell, mark):
    """What pskb_extract() cuts out of a list for RDS is either a copy or keeps its send pending."""
    sender, receiver = connect_to_rds(trial)
    messages, stream = rds_stream(trial)
    with chained(trial.path, sender.socket, mark):
        for start in range(0, len(stream), MSS):
            sender.send(stream[start:][:MSS], MSG_ZEROCOPY | NO_PUSH)
    sender.wait_until_idle()
    completed = []
    for message in messages:
        completed += sender.read_completions()
        assert receiver.next_message().data == message
    assert sorted(ids(completed + sender.completions())) == list(range(SEGMENTS))


def test_message_carved_from_a_list_counts_registered_pages(trial, cell, uring):
    """pskb_extract() neither leaks nor frees registered pages, which no packet has counted."""
    sender, receiver = connect_to_rds(trial)
    messages, stream = rds_stream(trial)
    with trial.path.held(), chained(trial.path, sender.socket, Mark.DELIVER):
        for start in range(0, len(stream), MSS):
            uring.send(sender, stream[start:][:MSS], "fixed", NO_PUSH)
        # veth would count the pages of a clone. So TCP drops its packets, and its reset is held.
        sender.socket.set_option(socket.SOL_SOCKET, socket.SO_MARK, 0)
        sender.disconnect()
    for message in messages:
        uring.notified_so_far()
        assert receiver.next_message().data == message
    uring.finish()
