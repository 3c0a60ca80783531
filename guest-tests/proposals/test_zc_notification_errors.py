"""SCM_ZC_NOTIFICATION: bad arguments give an errno, and no failure loses a completion."""

import mmap
import socket
import struct

import pytest

from zcbed.testing import PLAIN, ControlMessage, Injection, Pointer, Struct, abi, ids, on
from zcbed.testing.proposals import TYPES, Mailbox

pytestmark = pytest.mark.series("zc-notification")

PROT_NONE = 0
CMSGHDR, ADDRESS = struct.Struct("Nii"), struct.Struct("QQ")


def info_size(capacity):
    """The size of a struct zc_info."""
    return 4 + 12 * capacity


@pytest.fixture(params=TYPES)
def variant(request):
    """The array inside the control message, and the array that it points to, in turn."""
    return request.param


@pytest.fixture
def mailbox(trial, flow, variant):
    return Mailbox(trial, flow, variant)


@pytest.fixture
def owed(flow):
    """Id 0 has completed and is unread."""
    flow.send(1000)
    flow.settle()


def parses_late(flow):
    """6.12's TCP looks at its state before the control messages, and their errors become EINVAL."""
    return flow.protocol == "tcp" and flow.guest.kernel.version < (6, 13)


def fault(flow, variant):
    return "EINVAL" if variant == "address" and parses_late(flow) else "EFAULT"


def message(variant, data):
    return ControlMessage(socket.SOL_SOCKET, TYPES[variant], data)


def assert_nothing_happened(flow):
    """No byte was sent, no id was used, and the unread completion is still there."""
    assert flow.received_so_far() == flow.sent[0]
    assert ids(flow.read_completions()) == [0]
    flow.send(1000)
    assert ids(flow.completions()) == [1]


@on("virtio")
@pytest.mark.parametrize("protection", [mmap.PROT_READ, PROT_NONE], ids=["read-only", "no-access"])
def test_unwritable_array_fails_before_the_send(flow, owed, mailbox, variant, protection):
    """An array that cannot be written fails the call, which sends nothing and takes nothing."""
    mailbox.protect("count", protection)
    assert mailbox.submit(flow.buffer(1000)).outcome() == fault(flow, variant)
    assert_nothing_happened(flow)


@on("virtio")
def test_bad_address_fails_before_the_send(flow, owed):
    """A null, unmapped, kernel or wrapping address fails the call and takes nothing."""
    for address in (0, 0x7000_0000_0000, 0xFFFF_FFFF_8100_0000, 2**64 - 2):
        control = [message("address", ADDRESS.pack(address, info_size(4)))]
        assert flow.try_send(1000, control=control) == fault(flow, "address"), hex(address)
    assert_nothing_happened(flow)


@on("virtio", protocol="udp")
def test_fault_within_the_array_keeps_the_rest(flow, mailbox, variant):
    """If the array runs into read-only memory, what could not be written stays queued, in order.

    A copy-back cannot fail the call, whose data has left.
    """
    flow.queue_unmerged(4)
    mailbox.protect("rest", mmap.PROT_READ)
    outcome = mailbox.submit(flow.buffer(1000), PLAIN).outcome()
    assert outcome == ("ok" if variant == "inline" else "EFAULT")
    assert len(flow.received_so_far()) == (5000 if outcome == "ok" else 4000)
    assert ids(mailbox.take()) == [1]
    assert ids(flow.completions()) == [0, 3, 2]


@on("virtio", protocol="udp")
def test_absent_page_is_faulted_in(flow, mailbox):
    """An array in memory that was never written to is filled like any other."""
    flow.queue_unmerged(4)
    mailbox.evict_rest()
    assert ids(mailbox.send(1000, PLAIN)) == [1, 0, 3, 2]


@on("loopback", protocol="udp", family="ipv4")
def test_failing_copies_are_not_retried_forever(trial, flow):
    """If writing an element fails again and again, the call gives up and leaves it queued."""
    injection, payload, gave_up = trial.keep(Injection(trial.guest)), flow.buffer(100), []
    mailbox = Mailbox(trial, flow, "inline")
    for after in range(10):
        flow.send(100)
        flow.settle()
        call = injection.fail_copies(after, 8, "sendmsg", *mailbox.arguments(payload, PLAIN))
        taken = mailbox.take()
        assert len(taken + flow.completions()) == 1
        if call.outcome() == "ok" and not taken:
            gave_up.append(after)
    assert gave_up


@on("virtio")
@pytest.mark.parametrize("failure", ["EFAULT", "EPIPE"])
def test_failed_send_loses_nothing(flow, owed, mailbox, variant, failure):
    """After a failed send, a completion is in the addressed array or else in the error queue."""
    payload = flow.buffer(1000)
    if failure == "EFAULT":
        payload.unmap()
    else:
        flow.socket.process.call("shutdown", flow.socket.fd, socket.SHUT_WR)
    assert mailbox.submit(payload, PLAIN).outcome() == failure
    handled = variant == "address" and not (failure == "EPIPE" and parses_late(flow))
    places = ids(mailbox.take()), ids(flow.completed_so_far())
    assert places == (([0], []) if handled else ([], [0]))


@on("virtio")
def test_malformed_arguments_are_refused(flow, owed, mailbox, variant):
    """Too small an array, a count beyond it or a wrong length gives EINVAL."""
    if variant == "inline":
        malformed = [bytes(size) for size in (0, 3, info_size(1) - 1)]
    else:
        sizes = (0, info_size(1) - 1, 2**31, 2**64 - 1)
        malformed = [ADDRESS.pack(mailbox.address, size) for size in sizes]
        malformed += [ADDRESS.pack(mailbox.address, info_size(1)) + b"x", bytes(8), b""]
    for data in malformed:
        assert flow.try_send(1000, control=[message(variant, data)]) == "EINVAL", data
    for count in (17, 2**31, 2**32 - 1):
        mailbox.set_count(count)
        assert mailbox.submit(flow.buffer(1000)).outcome() == "EINVAL", count
    assert_nothing_happened(flow)


@on("virtio")
def test_length_beyond_the_control_buffer_is_refused(flow, owed, mailbox, variant):
    """A cmsg_len that overruns msg_controllen gives EINVAL, and nothing is written."""
    mailbox.control.write(CMSGHDR.pack(len(mailbox.control) + 8, socket.SOL_SOCKET, TYPES[variant]))
    assert mailbox.submit(flow.buffer(1000)).outcome() == "EINVAL"
    assert mailbox.take() == []
    assert_nothing_happened(flow)


@on("virtio")
def test_socket_must_have_opted_in(flow, owed, mailbox):
    """Without SO_ZEROCOPY the control message gives EINVAL."""
    flow.opt_in(False)
    assert mailbox.submit(flow.buffer(1000)).outcome() == "EINVAL"
    flow.opt_in(True)
    assert_nothing_happened(flow)


def test_socket_without_zerocopy_is_refused(trial, guest, variant):
    """A Unix socket, which has no completions, gives EINVAL."""
    array = trial.memory.buffer(bytes(info_size(1)))
    data = array.data if variant == "inline" else ADDRESS.pack(array.address, len(array))
    with guest.initial_namespace.socket(socket.AF_UNIX) as sock:
        control = CMSGHDR.pack(CMSGHDR.size + len(data), socket.SOL_SOCKET, TYPES[variant]) + data
        vector = Pointer(Struct("PN", Pointer(b"."), 1))
        header = Struct(abi.MSGHDR, 0, 0, vector, 1, Pointer(control), len(control), 0)
        assert guest.agent.submit("sendmsg", sock.fd, header, 0).outcome() == "EINVAL"


@on("loopback", protocol="udp")
def test_only_the_address_works_without_option_memory(trial, flow):
    """With option memory used up, a large inline array gives ENOBUFS, and loses nothing.

    sendmsg charges its copy of the control buffer to the memory that unread completions hold.
    """
    flow.send(1000)
    flow.settle()
    trial.limit_option_memory(flow.socket.memory().optmem + 64)
    assert Mailbox(trial, flow, "inline").submit(flow.buffer(1000)).outcome() == "ENOBUFS"
    assert ids(Mailbox(trial, flow, "address").send(1000)) == [0]
