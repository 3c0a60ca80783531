import pytest


@pytest.fixture
def largest_mtu(trial):
    """For loopback. Name it before a flow, whose route keeps the MTU."""
    mtu = f"{trial.path.device.sysfs}/mtu"
    trial.defer(trial.guest.write, mtu, trial.guest.read(mtu))
    trial.guest.write(mtu, "65536")
