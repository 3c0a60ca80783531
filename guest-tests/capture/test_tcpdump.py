"""A capture in the guest makes the kernel copy."""

from zcbed.testing import Completion, Tap, Tcpdump, on


def open_flows(trial):
    families = trial.path.families
    return [trial.flow(protocol, family) for protocol in ("tcp", "udp") for family in families]


def send_on_all(flows):
    for flow in flows:
        flow.send(1000)
    return [flow.completions() for flow in flows]


def undisturbed(flows, id_):
    return [[Completion(id_, id_, flow.expected().copied)] for flow in flows]


@on(
    *("virtio", "virtio-no-sg", "virtio-no-csum", "virtio-no-offload"),
    *("ipsec-transport", "ipsec-tunnel", "veth", "loopback"),
)
def test_tcpdump_turns_zerocopy_into_copied(path, trial):
    """A running tcpdump turns zerocopy into copied, and only while it runs."""
    flows = open_flows(trial)
    assert send_on_all(flows) == undisturbed(flows, 0)
    with Tcpdump(trial.guest, path.device) as tcpdump:
        assert send_on_all(flows) == [[Completion(1, 1, copied=True)]] * len(flows)
        if not path.topology.file.encrypted:
            tcpdump.wait_for(flows[-1].sent[-1])
    assert send_on_all(flows) == undisturbed(flows, 2)


def test_packet_socket_turns_zerocopy_into_copied(path, trial):
    """On every path, an unread packet socket causes copies until it is closed, and no delay."""
    flows = open_flows(trial)
    with Tap(trial.guest, path.device):
        assert send_on_all(flows) == [[Completion(0, 0, copied=True)]] * len(flows)
    assert send_on_all(flows) == undisturbed(flows, 1)
    for flow in flows:
        assert flow.received() == b"".join(flow.sent)
