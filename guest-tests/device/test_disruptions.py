"""What happens to a NIC while sends are in its ring and in its qdisc.

The audit after each test finds the page, charge or warning that one of these leaves behind.
"""

import pytest

from zcbed.testing import ids, on

INTEL = ("e1000", "e1000e", "igb")


def link_down_in_the_guest(path):
    path.sender.configure(["ip link set eth0 down"])
    yield
    path.sender.configure(["ip link set eth0 up"])


def link_down_from_qmp(path):
    carrier = f"{path.nic_device.sysfs}/carrier"
    path.set_link(False)
    try:
        path.guest.patience.until(lambda: int(path.guest.read(carrier)) == 0, "the link stays up")
        yield
    finally:
        path.set_link(True)


def link_flapped(path):
    # QEMU stops serving a packed ring that is kicked while the link is down.
    for _ in link_down_from_qmp(path):
        pass
    yield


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


def queue_retired_and_driver_unbound(path):
    path.sender.run("ethtool", "-L", "eth0", "combined", "1")
    yield from driver_unbound(path)


def paused(path):
    path.guest.qemu.command("stop")
    path.guest.qemu.command("cont")
    yield


def use_the_second_queue(path):
    """Or a random hash would choose one for each flow."""
    first, second = (f"{path.nic_device.sysfs}/queues/tx-{n}/xps_cpus" for n in (0, 1))
    path.guest.require("XPS")
    path.spoiled = True
    cpus = int(path.guest.read(first), 16) | int(path.guest.read(second), 16)
    path.guest.write(second, f"{cpus:x}")
    path.guest.write(first, "0")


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


def check_nothing_is_lost(trial, disruption):
    for flow in disrupt(trial, disruption):
        assert sorted(ids(flow.completions())) == list(range(flow.ledger.next_id))
        # A pause makes QEMU drop the one plain frame that it had already taken.
        assert flow.received_so_far().lstrip(b".") == b"".join(flow.sent).lstrip(b".")


@on("virtio", *INTEL)
@pytest.mark.parametrize("disruption", [link_down_in_the_guest, link_down_from_qmp])
def test_link_loss_completes_every_send(trial, path, disruption):
    """Whether its packet leaves or is dropped, each send completes once."""
    check_loss_completes(trial, disruption)


def check_teardown_completes(trial, disruption):
    if disruption is ring_resized:
        # A kernel that cannot do it is skipped now, and not with buffers stuck in its ring.
        trial.path.resize_ring(trial.path.nic_device.tx_ring_size())
    check_loss_completes(trial, disruption)


@on("virtio", "virtio-packed")
@pytest.mark.parametrize("disruption", [ring_resized, driver_unbound, hot_unplugged])
def test_ring_teardown_completes_every_send(trial, path, disruption):
    """Buffers that the device never returns are freed with the ring, and complete once."""
    check_teardown_completes(trial, disruption)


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
@pytest.mark.parametrize("disruption", [channels_changed, queue_retired_and_driver_unbound])
def test_channel_change_completes_every_send(trial, path, disruption):
    """Sends on a queue that is taken out of use complete once, whether or not it comes back."""
    use_the_second_queue(path)
    check_loss_completes(trial, disruption)


@on("virtio", *INTEL)
@pytest.mark.parametrize("disruption", [offloads_switched_off, paused])
def test_harmless_disruption_loses_nothing(trial, path, disruption):
    """An offload change or a pause loses neither data nor notifications."""
    check_nothing_is_lost(trial, disruption)


@pytest.mark.slow
@on("virtio-packed", "virtio-multiqueue", "virtio-plain-ring")
@pytest.mark.parametrize(
    "disruption", [offloads_switched_off, link_down_in_the_guest, link_flapped]
)
def test_other_rings_bear_the_same_disruptions(trial, path, disruption):
    """Neither the layout of virtio-net's rings nor their number changes any of that."""
    harmless = disruption is offloads_switched_off
    (check_nothing_is_lost if harmless else check_loss_completes)(trial, disruption)


@pytest.mark.slow
@on("virtio-multiqueue", "virtio-plain-ring")
@pytest.mark.parametrize("disruption", [ring_resized, driver_unbound, hot_unplugged])
def test_teardown_frees_other_rings(trial, path, disruption):
    """A second queue is emptied too, and so is a ring whose packets are chains of descriptors."""
    if path.topology.name == "virtio-multiqueue":
        use_the_second_queue(path)
    check_teardown_completes(trial, disruption)


@on("virtio", *INTEL, family="ipv4")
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
