"""A capture in the guest makes the kernel copy."""

from zcbed.testing import Completion, Tcpdump


def test_tcpdump_turns_zerocopy_into_copied(path, trial):
    """A running tcpdump turns zerocopy into copied, and only while it runs."""
    flows = [
        trial.flow(protocol, family) for protocol in ("tcp", "udp") for family in path.families
    ]

    def send_on_all():
        for flow in flows:
            flow.send(1000)
        return [flow.completions() for flow in flows]

    assert send_on_all() == [[Completion(0, 0, flow.expected().copied)] for flow in flows]
    with Tcpdump(trial.guest, path.device) as tcpdump:
        assert send_on_all() == [[Completion(1, 1, copied=True)]] * len(flows)
        if not path.topology.file.encrypted:
            tcpdump.wait_for(flows[-1].sent[-1])
    assert send_on_all() == [[Completion(2, 2, flow.expected().copied)] for flow in flows]
