"""MPTCP refuses zerocopy, but its listener hands out a TCP socket to a client without MPTCP."""

import socket

from zcbed.testing import Completion, inet_address, on


def fall_back(trial, path):
    """The accepted socket, and its plain TCP client."""
    trial.guest.require("MPTCP")
    address = inet_address(path.sender_station.address("ipv4"), path.new_port())
    listener = path.sender.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_MPTCP)
    trial.keep(listener).queue_bind(address)
    listener.queue_listen()
    client = trial.keep(path.peer.socket(socket.AF_INET, socket.SOCK_STREAM))
    client.queue_connect(address)
    return listener.queue_accept(), client


@on("virtio")
def test_mptcp_fallback_shares_pages(trial, path):
    """A connection that fell back to TCP takes MSG_ZEROCOPY, and keeps its contract."""
    accepted, client = fall_back(trial, path)
    server = trial.sender(accepted)
    with path.held():
        server.send(buffer := server.buffer(1000))
        path.barrier()
        assert server.read_completions() == []
        new = buffer.rewrite()
    assert client.next_message().data == new
    assert server.completions() == [Completion(0, 0, copied=False)]


@on("virtio")
def test_mptcp_fallback_takes_uring_sends(trial, path, uring):
    """A connection that fell back to TCP takes io_uring's zerocopy sends, as any other does."""
    accepted, client = fall_back(trial, path)
    server = trial.sender(accepted)
    (request,) = uring.finish(uring.send(server, buffer := server.buffer(1000)))
    assert request.result == 1000, "the accepted TCP socket refuses SEND_ZC"
    assert (request.copied, client.next_message().data) == (False, buffer.data)
