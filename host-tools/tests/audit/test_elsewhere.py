"""The audit on other kernels and paths, and the shell's share of it."""

import re
import subprocess
import sys

import pytest
from audited import SINK, auditing, build
from test_senders import MISTAKES, check_caught

from zcbed.net.capture import read_pcap

pytestmark = pytest.mark.slow

SCRIPT = """
zcbed-hold
echo held > /dev/udp/$ZCBED_ADDRESS/$ZCBED_PORT
tc -s qdisc show dev eth0 | grep -o 'backlog [0-9]*b [0-9]*p'
zcbed-release
echo stream > /dev/tcp/$ZCBED_ADDRESS/$ZCBED_PORT
zcbed-hold
echo never > /dev/udp/$ZCBED_ADDRESS/$ZCBED_PORT
"""


def check_both_versions(audit, directory, name, *flags, **options):
    mistake = MISTAKES[name]
    flags = (*mistake.flags, *flags)
    check_caught(audit, mistake, build(directory, mistake.source, *flags, **options))
    corrected = build(directory, mistake.source, *flags, fixed=True, **options)
    assert audit(corrected, *SINK).outcomes == {"pass"}


@pytest.mark.parametrize("series", ["6.1", "latest"])
def test_other_kernels(tmp_path, series):
    with auditing(f"debian:{series}") as audit:
        for name in ("watermark-tcp", "counts_refusal", "ring_polled"):
            check_both_versions(audit, tmp_path, name)
        assert audit(build(tmp_path, "unusual"), *SINK).outcomes == {"pass"}


def test_a_notification_that_5_10_discards_is_its_own_fault(tmp_path):
    with auditing("debian:5.10") as audit:
        for name in ("watermark-tcp", "counts_refusal"):
            check_both_versions(audit, tmp_path, name)
        [finding] = audit(build(tmp_path, "mishaps"), *SINK, "discard").findings("held")
    assert finding.kind == "ledger" and "no notification for ids 0" in finding.message


def test_arm64(tmp_path):
    with auditing(arch="arm64") as audit:
        for name in ("counts_refusal", "ring_polled"):
            check_both_versions(audit, tmp_path, name, "-static", compiler="aarch64-linux-gnu-gcc")


def test_a_kernel_without_seccomp(tmp_path, monkeypatch):
    monkeypatch.setattr("zcbed.audit.auditor._FILTER_OPTION", "NO_SUCH_OPTION")
    with auditing() as audit:
        check_both_versions(audit, tmp_path, "sleeps_for_reaper")
        assert audit(build(tmp_path, "unusual"), *SINK).outcomes == {"pass"}


@pytest.mark.parametrize(
    ("topology", "place"),
    [
        ("loopback", "skb_copy_ubufs, for local delivery"),
        ("virtio-no-sg", "__pskb_pull_tail, for a device without scatter-gather"),
        ("ipsec-transport", ".*ESP.*"),
    ],
)
def test_copies_are_counted_and_placed(tmp_path, topology, place):
    with auditing(topology=topology) as audit:
        report = audit(build(tmp_path, "watermark", "-DTYPE=SOCK_STREAM", fixed=True), *SINK)
        faulty = audit(build(tmp_path, "watermark", "-DTYPE=SOCK_STREAM"), *SINK)
    assert report.outcomes == {"pass"}
    # ESP copies before the qdisc, where a clone then holds nothing of the sender's.
    reorders = not topology.startswith("ipsec")
    assert bool(faulty.findings("out-of-order")) == reorders
    assert ("no completion was seen to overtake another" not in faulty.notes) == reorders
    assert report.notes[0] == "of 4 sends, 0 zerocopy and 4 copied"
    assert re.fullmatch(f"4 copied in {place}", report.notes[1])


def test_the_shell_has_a_sink_a_hold_and_a_capture(tmp_path):
    command = [sys.executable, "-m", "zcbed", "shell", "--out", "out", "--", "bash", "-ec", SCRIPT]
    output = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)
    assert re.fullmatch(r"backlog \d+b 1p\n", output)
    wire = b"".join(read_pcap((tmp_path / "out/wire.pcap").read_bytes()))
    assert b"held\n" in wire and b"stream\n" in wire and b"never\n" not in wire
