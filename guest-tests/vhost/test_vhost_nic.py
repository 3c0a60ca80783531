"""A macvtap on a NIC, whose driver is the last to hold the guest's pages."""

import pytest

from zcbed.testing import on
from zcbed.testing.vhost import GOODCOPY_LEN, Frame, only, routes, zerocopy_on

pytestmark = [zerocopy_on, only("macvtap")]

FRAME = Frame(to=routes.NOWHERE)


@pytest.fixture
def ring(vhost, path, trial):
    if trial.guest.fabric.driver_feature != "VIRTIO_NET":
        pytest.skip("a macvtap shares only above a NIC with highdma, which e1000 lacks")
    trial.defer(path.nudge)
    return vhost.ring(vhost.new_backend(lower=path.nic_device))


def copied_bytes(path, sent):
    def seen():
        return [frame.data for frame in path.wire.frames() if frame.data[:14] == sent.data[:14]]

    path.wire.wait(seen, f"{sent} never left the NIC")
    return sent.copied_bytes(seen()[0])


@on("virtio")
def test_nic_keeps_the_descriptor(ring, path):
    """A descriptor stays out while the NIC has its pages, and comes back with no error counted."""
    with path.device_stalled():
        sent = ring.send(FRAME, FRAME)
        path.barrier()
        ring.rewrite()
        assert ring.outstanding() == sent
    ring.drain()
    assert copied_bytes(path, sent[1]) == GOODCOPY_LEN
    with path.held():
        assert ring.send(FRAME) == ring.outstanding()


@on("virtio-no-napi-tx")
def test_nic_that_frees_late_copies(ring, path, check):
    """Without napi_tx, virtio-net copies a shared frame, or it would pin it until the next one."""
    [sent] = ring.send(FRAME)
    check.equal(ring.outstanding(), [], "an idle NIC pins the descriptor")
    path.nudge()
    assert copied_bytes(path, sent) == FRAME.size
