"""What a write to a buffer in flight can do: the tocttou scenarios of `zcbed repro`."""

from zcbed.testing import on, play_and_expect

SHARED = {"wire": "new", "peer": "new", "ee_code": "zerocopy"}
PRIVATE = {"wire": "old", "peer": "old"}
RESENT_SHARED = {
    "transmission": "old",
    "before the ACK": "pending",
    "retransmission": "new",
    "peer": "new",
}
RESENT_PRIVATE = {"transmission": "old", "retransmission": "old", "peer": "old"}


@on("virtio")
def test_tocttou_rewrite(path, trial):
    """Bytes written after a zerocopy send are what the peer receives; after a plain one, never."""
    expected = {"TCP": SHARED, "UDP": SHARED, "plain TCP": PRIVATE, "plain UDP": PRIVATE}
    play_and_expect(trial, "tocttou-rewrite", "reproduced", expected)


@on("virtio")
def test_tocttou_filter(path, trial):
    """Netfilter and tc read a payload in place: they neither copy it nor see a later write."""
    expected = {
        "TCP": SHARED,
        "UDP": SHARED,
        "plain UDP": PRIVATE,
        "new bytes shown to netfilter": {"result": "EPERM", "peer": "nothing"},
        "new bytes shown to tc": {"result": "sent", "peer": "nothing"},
    }
    play_and_expect(trial, "tocttou-filter", "reproduced", expected)


@on("bridge")
def test_tocttou_checksum(path, trial):
    """A software checksum is taken over a private copy, so no later write can falsify it."""
    at_checksum = {"wire": "new", "checksum": "valid", "peer": "new", "ee_code": "copied"}
    at_send = {"wire": "old", "checksum": "valid", "peer": "old"}
    expected = {
        "TCP": at_checksum,
        "TCP, two segments": at_checksum,
        "UDP": at_send | {"ee_code": "copied"},
        "UDP, offload lost": at_checksum,
        "UDP_SEGMENT, offload lost": at_checksum,
        "plain TCP": at_send,
        "edited after the checksum": {"wire": "garbled", "checksum": "bad"},
    }
    play_and_expect(trial, "tocttou-checksum", "not reproduced", expected)


@on("virtio")
def test_tocttou_retransmit(path, trial):
    """TCP retransmits from the user's pages, and reports nothing before the ACK."""
    expected = {"TCP": RESENT_SHARED | {"ee_code": "zerocopy"}, "plain TCP": RESENT_PRIVATE}
    play_and_expect(trial, "tocttou-retransmit", "reproduced", expected)


@on("ipsec-transport", "ipsec-tunnel", "ipsec-offload")
def test_tocttou_ipsec(path, trial, kernel):
    """ESP encrypts a private copy of each transmission, and TCP keeps the pages until the ACK."""
    frozen = {"peer": "old", "ee_code": "copied"}
    for family in path.families:
        gso = path.topology.expectation(kernel, "tcp", family, "many")
        expected = {
            "TCP": frozen,
            "TCP, two segments": frozen if gso.copied else {"peer": "new", "ee_code": "zerocopy"},
            "UDP": frozen,
            "TCP, retransmitted": RESENT_SHARED | {"ee_code": "copied"},
            "plain TCP, retransmitted": RESENT_PRIVATE,
        }
        play_and_expect(trial, "tocttou-ipsec", "reproduced", expected, [family])
