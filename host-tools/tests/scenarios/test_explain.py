"""`zcbed explain` on real kernels."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from zcbed.cli.main import main
from zcbed.explain.survey import Selection, take_surveys, trace_sends
from zcbed.explain.tracer import PROBES, Probe, Tracer, Untraceable
from zcbed.net.capture import Tap
from zcbed.net.topology import load_topologies, load_topology, shipped_names

TCP = Selection(["tcp"], ["ipv4"])
WRONG_EXPECTATION = """
description = "Loopback, wrongly expected to share its pages"
sender = { device = "lo" }
expect = [{ result = "zerocopy", reason = "A mistake." }]
"""


def trace(lab, topology, wanted):
    path = lab.path(load_topology(topology))
    with Tracer(path.guest) as tracer:
        sends = list(trace_sends(path, tracer, wanted))
    assert all(send.explained for send in sends)
    return sends


@pytest.mark.parametrize("size", ["119", "60001", "-5", "4k", "²", "9" * 5000])
def test_a_size_that_cannot_be_traced_is_refused(capsys, size):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", f"--size={size}"])
    assert "from 120 to 60000" in capsys.readouterr().err


def test_an_unknown_topology_is_refused(capsys):
    assert main(["explain", "--topology", "virtoi"]) == 2
    assert "did you mean 'virtio'?" in capsys.readouterr().err


def test_a_missing_probe_point_is_named_and_leaves_no_probe_behind(lab):
    with pytest.raises(Untraceable, match="no probe point no_such_function"):
        Tracer(lab.guest(), (*PROBES, Probe(("no_such_function",))))
    sends = trace(lab, "virtio", Selection(sizes=[120, 60000]))
    assert [send.first_copy and send.first_copy.behalf for send in sends] == [
        *[None] * 6,
        *["the send call itself"] * 2,
    ]


def test_a_capture_is_named_as_the_cause(lab):
    path = lab.path(load_topology("virtio"))
    with Tap(path.guest, path.device), Tracer(path.guest) as tracer:
        sends = list(trace_sends(path, tracer, TCP))
    assert {str(send.first_copy) for send in sends} == {"skb_copy_ubufs, for a packet capture"}


def test_a_copy_that_ee_code_hides_is_flagged(lab):
    sends = trace(lab, "virtio-no-sg", TCP)
    assert [(s.ee_code, s.first_copy.function, s.unreported_copy) for s in sends] == [
        ("copied", "__pskb_pull_tail", False),
        ("copied", "__pskb_pull_tail", False),
        ("zerocopy", "skb_segment", True),
    ]


def test_a_failure_on_ee_code_prints_a_command_that_explains_it(tmp_path, capsys):
    (topology := tmp_path / "my wrong.toml").write_text(WRONG_EXPECTATION)
    test = "paths/test_copied_flag.py::test_ee_code_follows_the_path[my_wrong-udp-ipv6-one]"
    command = [Path(sys.executable).with_name("zcbed"), "run", "--topology", topology, test]
    run = subprocess.run(command, capture_output=True, text=True)
    (line,) = (line for line in run.stdout.splitlines() if line.startswith("explain:"))
    assert main([*shlex.split(line)[2:], "--stacks", "--out", "."]) == 0
    printed = capsys.readouterr().out
    assert "skb_copy_ubufs, for local delivery" in printed and " net_rx_action\n" in printed
    (survey,) = json.loads(Path("explain.json").read_text())["surveys"]
    assert {(send["protocol"], send["family"]) for send in survey["sends"]} == {("udp", "ipv6")}


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec", ["debian:5.10", "debian:6.1", "debian:6.12", "debian:latest", "debian-source:6.12"]
)
def test_probes_and_witness_agree_on_every_topology(new_lab, spec):
    with new_lab(spec) as lab:
        surveys = list(take_surveys(lab, load_topologies(shipped_names()).values(), Selection()))
    untraced = [s.topology for s in surveys if len(s.sends) < len(list(Selection().sends()))]
    assert untraced == ["virtio-small-ring"] * (spec == "debian:5.10")  # It cannot resize a ring.
    doubtful = [
        (survey.topology, send)
        for survey in surveys
        for send in survey.sends
        if not send.explained or (send.first_copy and not send.first_copy.behalf)
    ]
    assert doubtful == []
