"""What happens to a NIC while sends are in its ring and in its qdisc.

The audit after each test finds the page, charge or warning that one of these leaves behind.
"""

import pytest

from zcbed.testing import ids, on


def link_down_in_the_guest(path):
    path.sender.configure(["ip link set eth0 down"])
    yield
    path.sender.configure(["ip link set eth0 up"])


def link_down_from_qmp(path):
    carrier = f"{path.nic_device.sysfs}/carrier"
    path.guest.qemu.command("set_link", name=path.nic.name, up=False)
    try:
        path.guest.patience.until(lambda: int(path.guest.read(carrier)) == 0, "the link stays up")
        yield
    finally:
        path.guest.qemu.command("set_link", name=path.nic.name, up=True)


def ring_resized(path):
    # QEMU 7.2 aborts if a stalled queue is reset. A link that is down leaves used buffers there.
    path.sender.configure(["ip link set eth0 down"])
    yield
    path.wire.wait(
        lambda: sum("UDP" in packet and len(packet) > 1000 for packet in path.wire.packets()) >= 4,
        "the device did not send what its ring held",
    )
    path.resize_ring(128)


def driver_unbound(path):
    path.unbind_nic()
    yield


def hot_unplugged(path):
    with path.nic_unplugged():
        yield


def offloads_switched_off(path):
    path.nic_device.set_offloads(sg=False, tx=False)
    yield


def channels_changed(path):
    for count in "12":
        path.sender.run("ethtool", "-L", "eth0", "combined", count)
    yield


def paused(path):
    path.guest.qemu.command("stop")
    path.guest.qemu.command("cont")
    yield


def disrupt(trial, disruption):
    """Return a TCP and a UDP flow whose sends were in flight during the disruption."""
    path = trial.path
    tcp, udp = trial.flow("tcp", path.families[-1]), trial.flow("udp", "ipv4")
    path.spoiled = disruption is not paused
    steps = disruption(path)
    trial.defer(steps.close)
    with udp.device_held(), path.held() as hold:
        for in_ring in (True, False):
            tcp.send_each([1000] * 2)
            udp.send_each([1000] * 4)
            if in_ring:
                hold.mark()
                hold.release_marked()
        assert tcp.completed_so_far() + udp.completed_so_far() == []
        next(steps)
    next(steps, None)
    return tcp, udp


def check_loss_completes(trial, disruption):
    tcp, udp = disrupt(trial, disruption)
    tcp.disconnect()  # It would send what was lost only after its timeout.
    assert sorted(ids(tcp.completions())) == list(range(4))
    assert sorted(ids(udp.completions())) == list(range(8))


@on("virtio")
@pytest.mark.parametrize("disruption", [link_down_in_the_guest, link_down_from_qmp])
def test_link_loss_completes_every_send(trial, path, disruption):
    """Whether its packet leaves or is dropped, each send completes once."""
    check_loss_completes(trial, disruption)


@on("virtio", "virtio-packed")
@pytest.mark.parametrize("disruption", [ring_resized, driver_unbound, hot_unplugged])
def test_ring_teardown_completes_every_send(trial, path, disruption):
    """Buffers that the device never returns are freed with the ring, and complete once."""
    if disruption is ring_resized:
        # A kernel that cannot do it is skipped now, and not with buffers stuck in its ring.
        path.resize_ring(path.nic_device.tx_ring_size())
    check_loss_completes(trial, disruption)


@on("virtio-no-napi-tx", protocol="udp", family="ipv4")
def test_ring_teardown_frees_an_orphaned_packet(own_path, flow, check):
    """Without napi_tx the last packet stays in the ring, and completes when that is torn down."""
    # A lost packet pins its route, which kmemleak would charge to the test that first used it.
    flow.path.spoiled = True
    flow.send(1000)
    assert flow.received() == flow.sent[0]
    flow.path.unbind_nic()
    check.equal(ids(flow.read_completions()), [0], "the ring's last packet was not freed")
    flow.ledger.written_off.add(0)


@on("virtio-multiqueue")
def test_channel_change_completes_every_send(trial, path):
    """Sends on a queue that is taken out of use and back complete once."""
    check_loss_completes(trial, channels_changed)


@on("virtio")
@pytest.mark.parametrize("disruption", [offloads_switched_off, paused])
def test_harmless_disruption_loses_nothing(trial, path, disruption):
    """An offload change or a pause loses neither data nor notifications."""
    for flow in disrupt(trial, disruption):
        assert sorted(ids(flow.completions())) == list(range(flow.ledger.next_id))
        # A pause makes QEMU drop the one plain frame that it had already taken.
        assert flow.received_so_far().lstrip(b".") == b"".join(flow.sent).lstrip(b".")


@on("virtio", family="ipv4")
@pytest.mark.parametrize("offload", ["sg", "tx"])
def test_flag_follows_an_offload_change(flow, offload):
    """On one socket, sends are copied while an offload is off, and zerocopy again afterwards."""
    flags = []
    for enabled in (False, True):
        flow.path.nic_device.set_offloads(**{offload: enabled})
        flow.send(1000)
        flags += [completion.copied for completion in flow.completions()]
    assert flags == [True, False]
    assert flow.received() == b"".join(flow.sent)
