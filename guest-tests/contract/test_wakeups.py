"""poll and epoll."""

import select
import socket

import pytest

from zcbed.testing import MSG_ZEROCOPY, Epoll, ids, on


@on("virtio", "loopback")
def test_pollerr_lasts_until_the_queue_is_empty(flow):
    """POLLERR is set, without being asked for, exactly while a notification is unread."""
    assert flow.socket.poll(select.POLLIN) == 0
    flow.send(1000)
    assert flow.socket.poll(select.POLLIN, flow.guest.patience.seconds) == select.POLLERR
    assert flow.socket.poll(select.POLLOUT) == select.POLLOUT | select.POLLERR
    assert ids(flow.read_completions()) == [0]
    assert flow.socket.poll(select.POLLIN) == 0


@on("virtio")
@pytest.mark.parametrize("interest", [0, select.EPOLLIN], ids=["nothing", "input"])
def test_every_completion_is_an_edge(flow, trial, interest):
    """Edge-triggered epoll wakes for each completion, also one that merges into an unread one."""
    epoll = trial.keep(Epoll(flow.socket, interest | select.EPOLLET))
    for _ in range(3):
        with flow.path.held():
            flow.send(1000)
            waiting = epoll.start_waiting()
            assert waiting.blocks()
        assert waiting.finish() == 1
        assert epoll.last_events == select.EPOLLERR
        flow.wait_until_idle()
        epoll.events()
    assert flow.read_completions()[0][:2] == (0, 2)


@on("virtio", protocol="udp")
def test_partial_drain_is_an_edge(flow, trial):
    """Edge-triggered epoll fires again when a read leaves notifications behind."""
    flow.queue_unmerged(2)
    epoll = trial.keep(Epoll(flow.socket, select.EPOLLET))
    assert [epoll.events(), epoll.events()] == [select.EPOLLERR, 0]
    flow.read_one()
    assert epoll.events() == select.EPOLLERR
    flow.read_one()
    assert epoll.events() == 0


@on("virtio")
def test_level_and_oneshot_epoll(flow, trial):
    """Level-triggered epoll reports until the queue is empty, and one-shot epoll once."""
    level = trial.keep(Epoll(flow.socket, 0))
    once = trial.keep(Epoll(flow.socket, select.EPOLLONESHOT))
    for expected in (select.EPOLLERR, 0):
        flow.send(1000)
        flow.wait_until_idle()
        assert [level.events(), level.events()] == [select.EPOLLERR] * 2
        assert [once.events(), once.events()] == [expected, 0]
    flow.completions()
    assert level.events() == 0


@pytest.mark.slow
@on("virtio", family="ipv4")
def test_completion_on_another_cpu_is_not_deferred(cpus, flow):
    """A packet that the NIC frees on another CPU completes, though its own CPU stays idle."""
    with flow.path.held():
        for _ in flow.guest.on_each_cpu():
            flow.send(1000, MSG_ZEROCOPY | socket.MSG_EOR)
    assert sorted(ids(flow.completions())) == list(range(flow.guest.cpus))
