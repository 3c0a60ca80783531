"""The error queue: order, merging, and company from other kinds of entry."""

import itertools
import select
import socket
import struct

import pytest

from zcbed.testing import (
    PLAIN,
    Completion,
    ControlMessage,
    Lane,
    Out,
    Pointer,
    Struct,
    abi,
    ids,
    inet_address,
    on,
    parse_control,
)

TIMESTAMP = abi.SOF_TIMESTAMPING_SOFTWARE | abi.SOF_TIMESTAMPING_OPT_ID
FRAGMENTED = 3000


def set_recverr(flow, enabled):
    flow.socket.set_option(*flow.ledger.channel, enabled)


def send_and_settle(flow, *sizes):
    for size in sizes:
        flow.send(size)
        flow.wait_until_idle()


@on("virtio", protocol="udp")
@pytest.mark.parametrize("order", ["021", "102", "120", "201", "210"])
def test_datagrams_complete_in_the_order_they_leave(flow, order):
    """Completions are not reordered, and one merges only if it continues the last unread one."""
    order = [int(id_) for id_ in order]
    lanes = dict(zip(order, (Lane.BYPASS, Lane.FIRST, Lane.SECOND), strict=True))
    with flow.path.held(Lane.SECOND), flow.path.held(Lane.FIRST):
        for id_ in range(3):
            flow.use_lane(lanes[id_])
            flow.send(1000)
    flow.wait_until_idle()
    runs = itertools.groupby(enumerate(order), key=lambda item: item[1] - item[0])
    ranges = [[id_ for _, id_ in run] for _, run in runs]
    assert flow.completions() == [Completion(run[0], run[-1], copied=False) for run in ranges]


@on("virtio", protocol="udp")
def test_merging_extends_the_last_entry_only(flow):
    """With several entries unread, a completion joins the newest, and the others stay."""
    with flow.path.held() as hold:
        flow.send(1000)
        flow.use_lane(Lane.BYPASS)
        flow.send_each([1000] * 2)
        flow.path.barrier()
        hold.release()
    flow.wait_until_idle()
    send_and_settle(flow, 1000, 1000)
    assert [(first, last) for first, last, _ in flow.completions()] == [(1, 2), (0, 0), (3, 4)]


@on("virtio", "virtio-no-csum")
def test_ranges_merge_with_ranges(flow):
    """A completion that covers several sends extends an unread one by all of them."""
    for count in (2, 3, 1):
        flow.cork(True)
        flow.send_each([100] * count)
        flow.cork(False)
        flow.wait_until_idle()
    assert [(first, last) for first, last, _ in flow.completions()] == [(0, 5)]


@on("virtio", protocol="udp")
@pytest.mark.parametrize("sizes", [(1000, FRAGMENTED), (FRAGMENTED, 1000)], ids=["z-c", "c-z"])
def test_merged_range_tells_of_a_copy(flow, sizes):
    """ee_code is true of every send in a range, so a copied send is never reported as zerocopy."""
    send_and_settle(flow, *sizes)
    copied = [c.copied for c in flow.completions() for _ in range(c.first, c.last + 1)]
    assert copied == [size == FRAGMENTED for size in sizes]


@on("virtio", protocol="udp")
def test_copy_does_not_stick_to_the_socket(flow):
    """Each send has its own flag."""
    for id_, size in enumerate((FRAGMENTED, 1000, FRAGMENTED, 1000)):
        flow.send(size)
        assert flow.completions() == [Completion(id_, id_, copied=size == FRAGMENTED)]


@on("virtio")
def test_reading_the_error_queue_never_blocks(flow):
    """An empty error queue gives EAGAIN, on a blocking socket and with a send in flight."""
    with flow.path.held():
        flow.send(1000)
        arguments = (flow.socket.fd, None, 0, socket.MSG_ERRQUEUE, None, None)
        reading = flow.guest.agent.start("recvfrom", *arguments)
        assert not reading.blocks()
        assert reading.outcome() == "EAGAIN"


@on("virtio")
def test_notification_is_no_error(flow):
    """A queued notification sets no SO_ERROR, and disturbs neither send nor receive."""
    with flow.path.held():
        flow.send(1000)
        flow.use_lane(Lane.FIRST)
    flow.wait_until_idle()
    assert flow.socket.receive() is None
    flow.send(1000, PLAIN)
    flow.receiver.send(b"reply", 0, flow.own_address if flow.protocol == "udp" else None)
    flow.path.barrier()
    assert flow.socket.next_message().data == b"reply"
    assert flow.socket.option(socket.SOL_SOCKET, socket.SO_ERROR) == 0
    assert ids(flow.completions()) == [0]


@on("virtio", protocol="udp")
def test_reading_one_notification_leaves_no_error(flow):
    """Taking one of several entries leaves POLLERR set, and no error on the socket."""
    flow.queue_unmerged(2)
    assert flow.read_one() == Completion(1, 1, copied=False)
    assert flow.socket.poll() == select.POLLERR
    assert flow.socket.option(socket.SOL_SOCKET, socket.SO_ERROR) == 0
    assert flow.read_one() == Completion(0, 0, copied=False)
    assert flow.socket.poll() == 0


@on("virtio", protocol="udp", family="ipv4")
def test_long_error_queue_loses_no_notification(flow, trial):
    """Hundreds of notifications that cannot merge are all kept, in the order that they came."""
    count = 600
    trial.limit_option_memory(4 << 20)
    flow.use_lane(Lane.BYPASS)
    with flow.path.held() as hold:
        hold.also_catch(b"H")
        flow.send_each([flow.buffer(b"H" * 200), flow.buffer(b"." * 200)] * (count // 2))
        flow.received(200 * count // 2)
    flow.wait_until_idle()
    assert ids(flow.completions()) == [*range(1, count, 2), *range(0, count, 2)]


@on("virtio")
def test_notification_carries_nothing_else(flow):
    """A notification has no type, sender or offender, even if the socket asks for packet data."""
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, abi.SOF_TIMESTAMPING_OPT_CMSG)
    if flow.family == "ipv4":
        channel, option = (socket.IPPROTO_IP, abi.IP_RECVERR), socket.IP_RECVTOS
    else:
        channel, option = (socket.IPPROTO_IPV6, abi.IPV6_RECVERR), socket.IPV6_RECVHOPLIMIT
    flow.socket.set_option(channel[0], option, 1)
    flow.send(1000)
    assert flow.socket.poll(0, flow.guest.patience.seconds) == select.POLLERR
    name, control = Out(128), Out(256)
    header = Struct(abi.MSGHDR, Pointer(name), name.size, 0, 0, Pointer(control), control.size, 0)
    flow.guest.agent.call("recvmsg", flow.socket.fd, header, socket.MSG_ERRQUEUE)
    _, name_size, *_, control_size, _ = header.values
    error = struct.pack("IBBBxII", 0, abi.SO_EE_ORIGIN_ZEROCOPY, 0, 0, 0, 0)
    report = ControlMessage(*channel, error + bytes(len(flow.own_address)))
    assert (name_size, parse_control(control.data[:control_size])) == (0, [report])
    flow.ledger.complete(report)


@on("virtio", protocol="udp")
def test_recvmmsg_reads_several_notifications(flow, check):
    """One recvmmsg returns each unmerged notification in a message of its own."""
    flow.queue_unmerged(4)
    controls = [Out(256) for _ in range(8)]
    fields = (field for out in controls for field in (0, 0, 0, 0, Pointer(out), out.size, 0, 0))
    vector = Struct(abi.MMSGHDR * len(controls), *fields)
    flags = socket.MSG_ERRQUEUE | socket.MSG_DONTWAIT
    assert flow.guest.agent.call("recvmmsg", flow.socket.fd, vector, len(controls), flags, 0) == 4
    check.equal(vector.values[6::8][:4], (socket.MSG_ERRQUEUE,) * 4)
    for out, size, id_ in zip(controls, vector.values[5::8], [1, 0, 3, 2], strict=False):
        reports = parse_control(out.data[:size])
        check.equal(list(map(flow.ledger.complete, reports)), [Completion(id_, id_, copied=False)])


@on("virtio", family="ipv4")
def test_mapped_address_reports_through_ipv6(new_flow, trial):
    """An IPv6 socket that talks to an IPv4 address is zerocopy, and reports as IPV6_RECVERR."""
    flow = new_flow(connect=False)
    trial.guest.require("IPV6")
    kind = flow.socket.option(socket.SOL_SOCKET, socket.SO_TYPE)
    sock = flow.path.sender.socket(socket.AF_INET6, kind)
    mapped = trial.sender(sock)
    sock.queue_connect(inet_address(f"::ffff:{flow.path.peer_station.ipv4}", flow.peer_port))
    mapped.send(1000)
    assert mapped.completions() == [Completion(0, 0, copied=False)]


@on("virtio")
def test_clearing_recverr_keeps_notifications(flow, check):
    """Switching IP_RECVERR or IPV6_RECVERR off discards network errors, and no notification."""
    set_recverr(flow, True)
    send_and_settle(flow, 1000)
    set_recverr(flow, False)
    check.equal(ids(flow.read_completions()), [0])
    flow.ledger.pending.pop(0, None)  # If it was discarded, it must have left nothing behind.
    flow.send(1000)
    assert flow.completions() == [Completion(1, 1, copied=False)]


@on("virtio", protocol="udp")
def test_full_receive_buffer_loses_no_notification(flow):
    """Notifications need no room in the receive buffer."""
    flow.socket.set_option(socket.SOL_SOCKET, socket.SO_RCVBUF, 0)
    for _ in range(8):
        flow.receiver.send(bytes(1000), 0, flow.own_address)
    flow.guest.patience.until(lambda: flow.socket.memory().drops, "the buffer did not fill")
    flow.queue_unmerged(8)
    assert sorted(ids(flow.completions())) == list(range(8))


@on("virtio")
def test_timestamp_is_not_merged_into(flow):
    """A timestamp whose key precedes an id stays a timestamp, and the id is still reported."""
    flow.send(1000)
    flow.completions()
    flags = TIMESTAMP | abi.SOF_TIMESTAMPING_OPT_TSONLY | abi.SOF_TIMESTAMPING_TX_SCHED
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, flags)
    size = 1 if flow.protocol == "tcp" else flow.path.least_shared  # TCP's keys count bytes.
    send_and_settle(flow, size, size)
    assert flow.completions() == [Completion(1, 1, copied=False), Completion(2, 2, copied=False)]
    assert [entry.data for entry in flow.ledger.other_errors] == [0, 1]


@on("virtio", protocol="udp")
def test_local_error_is_not_merged_into(flow):
    """A queued network error stays as it is, between the notifications around it."""
    set_recverr(flow, True)
    send_and_settle(flow, 1000)
    assert flow.try_send(65528, PLAIN) == "EMSGSIZE"
    send_and_settle(flow, 1000)
    assert flow.completions() == [Completion(0, 0, copied=False), Completion(1, 1, copied=False)]
    assert [entry.data for entry in flow.ledger.other_errors] == [0]


@on("virtio")
@pytest.mark.parametrize("when", ["SCHED", "SOFTWARE"])
def test_timestamp_with_payload_is_a_copy(flow, when):
    """A timestamp that loops the packet back gets a copy, so it delays no completion."""
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, TIMESTAMP)
    wanted = struct.pack("I", getattr(abi, f"SOF_TIMESTAMPING_TX_{when}"))
    buffer = flow.buffer(1000)
    flow.send(buffer, control=[ControlMessage(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, wanted)])
    flow.wait_until_idle()
    buffer.rewrite()
    assert flow.socket.receive(flags=socket.MSG_ERRQUEUE).data.endswith(flow.sent[0])
    assert flow.completions() == [Completion(0, 0, copied=True)]


@on("virtio")
def test_unread_timestamp_does_not_keep_the_socket(flow):
    """Closing frees a socket whose error queue holds a timestamp of a zerocopy packet."""
    flags = TIMESTAMP | abi.SOF_TIMESTAMPING_TX_SCHED
    flow.socket.set_option(socket.SOL_SOCKET, abi.SO_TIMESTAMPING, flags)
    send_and_settle(flow, 1000)
    assert flow.socket.poll() == select.POLLERR
    flow.close()


@on("virtio", protocol="tcp")
def test_pollerr_without_a_notification_is_an_error(flow):
    """After a reset POLLERR stands for SO_ERROR, and the error queue is empty."""
    flow.send(1000)
    flow.completions()
    flow.receiver.close()  # With unread data, this resets.
    assert flow.socket.poll(0, flow.guest.patience.seconds) & select.POLLERR
    assert flow.read_completions() == []
    assert flow.socket.pending_error() == "ECONNRESET"
