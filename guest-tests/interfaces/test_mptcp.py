"""MPTCP refuses zerocopy, but its listener hands out a TCP socket to a client without MPTCP."""

import socket

from zcbed.testing import Completion, inet_address, on


@on("virtio")
def test_mptcp_fallback_shares_pages(trial, path):
    """A connection that fell back to TCP takes MSG_ZEROCOPY, and keeps its contract."""
    trial.guest.require("MPTCP")
    address = inet_address(path.sender_station.address("ipv4"), path.new_port())
    listener = path.sender.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_MPTCP)
    trial.keep(listener).queue_bind(address)
    listener.queue_listen()
    client = trial.keep(path.peer.socket(socket.AF_INET, socket.SOCK_STREAM))
    client.queue_connect(address)
    server = trial.sender(listener.queue_accept())
    with path.held():
        server.send(buffer := server.buffer(1000))
        path.barrier()
        assert server.read_completions() == []
        new = buffer.rewrite()
    assert client.next_message().data == new
    assert server.completions() == [Completion(0, 0, copied=False)]
