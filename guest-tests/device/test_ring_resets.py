"""Each way in which an Intel driver gives up its TX ring while the device is still owed it."""

import socket

import pytest

from zcbed.testing import Pointer, Struct, ids, on

INTEL = ("e1000", "e1000e", "igb")
SIOCSHWTSTAMP, HWTSTAMP_TX_ON, SO_TIMESTAMPING = 0x89B0, 1, 37
TX_HARDWARE, RAW_HARDWARE, OPT_TSONLY = 1 << 0, 1 << 6, 1 << 11


def closed(path):
    path.sender.configure(["ip link set eth0 down"])


def mtu_changed(path):
    path.sender.configure(["ip link set eth0 mtu 4000"])


def renegotiated(path):
    path.sender.run("ethtool", "-r", "eth0")


def receive_feature_changed(path):
    path.sender.run("ethtool", "-K", "eth0", "rx-all", "on")


def ring_resized(path):
    path.resize_ring(128)


def queue_added(path):
    path.sender.run("ethtool", "-L", "eth0", "combined", str(path.nic_device.channels() + 1))


def driver_unbound(path):
    path.unbind_nic()


def hot_unplugged(path):
    with path.nic_unplugged():
        pass


def check_reset(trial, reset):
    path = trial.path
    tcp, udp = trial.flow("tcp", path.families[-1]), trial.flow("udp", "ipv4")
    # Enough to fill the ring round its end, and to leave some in the qdisc.
    pieces, count = udp.memory.scattered(8, 100), path.nic_device.tx_ring_size() // 6
    udp.send_each([pieces] * 8)
    udp.completions()
    path.spoiled = True
    with udp.device_held():
        tcp.send_each([1000] * 2)
        udp.send_each([pieces] * count)
        assert tcp.completed_so_far() + udp.completed_so_far() == []
        reset(path)
    assert sorted(ids(udp.completions())) == list(range(8, 8 + count))
    assert tcp.read_completions() == [], "TCP must keep what it has yet to retransmit"
    tcp.disconnect()
    assert sorted(ids(tcp.completions())) == [0, 1]


@on(*INTEL)
@pytest.mark.parametrize(
    "reset",
    [
        *(closed, mtu_changed, renegotiated, receive_feature_changed),
        *(ring_resized, driver_unbound, hot_unplugged),
    ],
)
def test_reset_frees_a_full_ring(trial, path, reset):
    """Each datagram that a reset drops completes once, and no TCP send does before its time."""
    check_reset(trial, reset)


@on("igb")
def test_new_queue_frees_a_full_ring(trial, path):
    """So it is when the driver replaces all its rings, to have more of them."""
    check_reset(trial, queue_added)


@on("e1000e", "igb", protocol="udp", family="ipv4")
@pytest.mark.parametrize("removed", [False, True], ids=["sent", "removed"])
def test_packet_kept_for_its_timestamp_completes(flow, removed):
    """The driver's reference to a packet that awaits a hardware timestamp is given up too."""
    flow.path.spoiled = True
    config = Struct("3i", 0, HWTSTAMP_TX_ON, 0)
    flow.socket.ioctl(SIOCSHWTSTAMP, Struct("16sP16x", b"eth0", Pointer(config)))
    with flow.device_held():
        flags = TX_HARDWARE | RAW_HARDWARE | OPT_TSONLY
        flow.socket.set_option(socket.SOL_SOCKET, SO_TIMESTAMPING, flags)
        flow.send_each([1000] * 2)
        assert flow.completed_so_far() == []
        if removed:
            driver_unbound(flow.path)
    completions = flow.completions()
    assert sorted(ids(completions)) == [0, 1]
    assert not any(completion.copied for completion in completions)
