"""Sockets and processes that end with sends in flight.

The audit after each test is what finds a socket, page or charge that outlives them.
"""

import select
import socket
import struct

import pytest

from zcbed.testing import MSG_ZEROCOPY, Completion, ids, on

pytestmark = on("virtio", "loopback")


def test_close_keeps_sending_from_the_pages(flow, trial):
    """close() does not end a send: the pages stay shared, and charged, until the packet is gone."""
    buffer = flow.buffer(1000)
    with flow.path.held():
        flow.send(buffer)
        flow.close()
        trial.expect_locked(2)
        new = buffer.rewrite()
    head = flow.copied_head()
    assert flow.received() == flow.sent[0][:head] + new[head:]


def test_close_with_unread_notifications(flow):
    """Unread notifications go with the socket."""
    flow.send(1000)
    assert flow.socket.poll(0, flow.guest.patience.seconds) == select.POLLERR
    flow.close()


@pytest.mark.parametrize("fate", ["released", "dropped"])
@on("virtio", protocol="udp")
def test_closed_socket_outlives_its_last_packet(flow, trial, fate):
    """Each packet of a closed socket refunds its own charge when it goes."""
    with flow.path.held() as hold:
        flow.send(1000)
        hold.mark()
        flow.send(1000)
        flow.close()
        trial.expect_locked(4)
        hold.release_marked()
        trial.expect_locked(2)
        if fate == "dropped":
            hold.drop()


@on("virtio", "virtio-no-sg")
def test_close_with_corked_data(flow, trial):
    """Closing a corked socket frees what it had gathered."""
    flow.cork(True)
    flow.send_each([100] * 3)
    trial.expect_locked(6)
    flow.close()


@on("virtio", protocol="tcp")
def test_abortive_close_frees_unsent_data_at_once(trial, cell):
    """With zero linger, close frees unsent data at once, and queued clones when they leave."""
    peer = trial.scripted(cell.family, window=1024)
    with peer.path.held():
        peer.send(1000, MSG_ZEROCOPY | socket.MSG_EOR)
        peer.send(600_000)
        peer.socket.reset_on_close()
        peer.close()
        trial.expect_locked(2)


@on("virtio", protocol="tcp")
def test_lingering_close_waits_for_the_data(flow):
    """A lingering close returns once the data is acknowledged."""
    flow.socket.set_option(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 600))
    with flow.path.held():
        flow.send(1000)
        flow.socket.closed = True
        closing = flow.guest.agent.start("close", flow.socket.fd)
        assert closing.blocks()
    assert closing.finish() == 0
    assert flow.received() == flow.sent[0]


def test_exit_with_a_send_in_flight(new_flow, trial):
    """A dead process's data still arrives as it was."""
    worker = trial.worker()
    flow = new_flow(process=worker)
    with flow.path.held():
        flow.send(1000)
        worker.kill().finish()
        trial.expect_locked(2)
        flow.memory.buffer(64 << 10)  # Would take the pages, had they been freed.
    assert flow.received() == flow.sent[0]


def test_child_shares_the_counter_and_the_queue(flow, trial):
    """After fork both processes draw on one counter, and either can read the notifications."""
    flow.send(1000)
    with flow.path.held(), trial.guest.agent.fork() as child:
        buffer = flow.memory.buffer(1000, process=child)
        arguments = (int(flow.socket.fd), buffer.address, 1000, MSG_ZEROCOPY, None, 0)
        flow.record(child.submit("sendto", *arguments), [buffer], MSG_ZEROCOPY)
    assert ids(flow.completions()) == [0, 1]
    assert flow.received() == b"".join(flow.sent)


def test_childs_write_does_not_reach_the_wire(flow, trial):
    """A child that writes to its copy of a buffer in flight changes nothing."""
    buffer = flow.buffer(1000)
    with flow.path.held():
        flow.send(buffer)
        with trial.guest.agent.fork() as child:
            child.poke(buffer.address, bytes(1000))
            child.sync()
    assert flow.received() == flow.sent[0]
    assert flow.completions() == [Completion(0, 0, flow.expected().copied)]
