"""The tcpdump scenarios of `zcbed repro`. Over IPv4: test_taps.py has both families."""

from zcbed.testing import on, play_and_expect


def both(observations):
    """The same for TCP and UDP."""
    return {
        f"{name} {point}": seen for point, seen in observations.items() for name in ("TCP", "UDP")
    }


UNDISTURBED = both({"before": "zerocopy", "during": "zerocopy", "after": "zerocopy"})
COPIED = UNDISTURBED | both({"during": "copied"})


@on("virtio")
def test_tcpdump_clone(path, trial):
    """One socket's sends are copied while tcpdump runs, and neither before nor after."""
    expected = {
        "tcpdump on the sender's NIC": COPIED | {"capture": "old"},
        "no capture": UNDISTURBED,
    }
    play_and_expect(trial, "tcpdump-clone", "reproduced", expected, ["ipv4"])


@on("bridge")
def test_tcpdump_mismatch(path, trial):
    """A capture copies only its clone: the packet keeps the pages, and the id waits for it."""
    shared = {"capture": "old", "id": "pending", "wire": "new", "peer": "new", "ee_code": "copied"}
    expected = {
        "MSG_ZEROCOPY": both(shared),
        "plain sends": both({"capture": "old", "wire": "old", "peer": "old"}),
    }
    play_and_expect(trial, "tcpdump-mismatch", "reproduced", expected, ["ipv4"])


@on("virtio")
def test_tcpdump_stalled(path, trial):
    """A capture that nobody reads delays no completion, and keeps the bytes that were sent."""
    expected = {
        "suspended tcpdump": both({"id": "copied", "capture": "old"}),
        "unread packet socket": both({"id": "copied", "capture": "old"}),
        "no capture": both({"id": "zerocopy"}),
        "packet held in the qdisc": {"TCP id": "pending"},
    }
    play_and_expect(trial, "tcpdump-stalled", "not reproduced", expected, ["ipv4"])


@on("virtio")
def test_tcpdump_elsewhere(path, trial, kernel):
    """A capture elsewhere causes no copy; before 6.15, one on `any` does, in every namespace."""
    taps_are_global = kernel.version < (6, 15)
    expected = {
        "another interface": UNDISTURBED,
        "another namespace": UNDISTURBED,
        "another namespace, all interfaces": COPIED if taps_are_global else UNDISTURBED,
        "no capture": UNDISTURBED,
        "the sender's NIC": COPIED | {"capture": "old"},
    }
    outcome = "reproduced" if taps_are_global else "not reproduced"
    play_and_expect(trial, "tcpdump-elsewhere", outcome, expected, ["ipv4"])
