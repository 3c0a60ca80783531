"""The other ways for MSG_ZEROCOPY to enter the kernel. Each builds its own struct msghdr."""

import socket

import pytest

from zcbed.testing import MSG_ZEROCOPY, Completion, ids, on
from zcbed.testing.interfaces import Caller, Ring

pytestmark = on("virtio", family="ipv4")

IORING_OP_SENDMSG = 9


def test_32_bit_program_sends_without_a_copy(trial, flow):
    """A 32-bit sendmsg or sendmmsg shares its pages, and takes an id for each message."""
    caller, flags = Caller(trial, compat=True), MSG_ZEROCOPY | socket.MSG_DONTWAIT
    first, *others = buffers = [caller.memory.buffer(400) for _ in range(3)]
    with flow.path.held():
        call = caller.submit("sendmsg", flow.socket, caller.headers([first]), flags)
        assert flow.record(call, [first], flags) == 400
        call = caller.submit("sendmmsg", flow.socket, caller.headers(others), 2, flags)
        flow.record_batch(others, [400] * call.result())
        assert flow.completed_so_far() == []
        head = flow.copied_head()
        expected = b"".join(buffer.data[:head] + buffer.rewrite()[head:] for buffer in buffers)
    assert flow.received() == expected
    assert ids(flow.completions()) == [0, 1, 2]


@pytest.mark.parametrize("compat", [False, True], ids=["64bit", "32bit"])
def test_flag_on_an_ordinary_uring_sendmsg_uses_an_id(trial, flow, compat):
    """io_uring's SENDMSG with MSG_ZEROCOPY completes on the error queue, also after a SEND_ZC."""
    caller, worker = Caller(trial, compat), trial.worker()
    uring = Ring(trial, worker, compat=compat)
    uring.finish(uring.send(flow, 1000))  # The ring keeps its msghdr for the next request.
    assert flow.received() == flow.sent[0]
    buffer = caller.memory.buffer(1000, process=worker)
    fields = {"fd": int(flow.socket.fd), "addr": caller.headers([buffer]).address, "len": 1}
    with flow.path.held():
        request = uring.prepare_other(IORING_OP_SENDMSG, msg_flags=MSG_ZEROCOPY, **fields)
        assert uring.results(request) == [1000]
        flow.record_batch([buffer], [1000])
        assert flow.completed_so_far() == []
        new = buffer.rewrite()
    assert flow.received() == new
    assert flow.completions() == [Completion(0, 0, copied=False)]
