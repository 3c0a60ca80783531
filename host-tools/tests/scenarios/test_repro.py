"""`zcbed repro`: its outcomes, its evidence and its refusals."""

import dataclasses
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zcbed.cli.main import main
from zcbed.net.capture import captured_payload, read_pcap
from zcbed.net.topology import load_topology
from zcbed.repro.catalog import SCENARIOS
from zcbed.repro.evidence import perform
from zcbed.repro.scenario import play
from zcbed.repro.take import CONTENTS, content, name_content
from zcbed.repro.text import describe_report
from zcbed.resources import data_path
from zcbed.zerocopy.trial import Trial

PREVENTED = {
    "tocttou-checksum": "__pskb_pull_tail, for software checksumming",
    "tcpdump-stalled": "skb_copy_ubufs, for a packet capture",
}


def path_for(lab, scenario):
    return lab.path(load_topology(scenario.topologies[0]))


def perform_in(lab, name, out=None):
    return perform(SCENARIOS[name], path_for(lab, SCENARIOS[name]), "ipv4", out)


def test_without_a_name_the_scenarios_are_listed(capsys):
    assert main(["repro"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(SCENARIOS)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["toctou-rewrite"], "did you mean 'tocttou-rewrite'?"),
        (["x"], "choose from tcpdump-clone, "),
        ([" TOCTTOU-IPsec", "--topology", "ipsec-tunel"], "did you mean 'ipsec-tunnel'?"),
        (["tocttou-ipsec", "--topology", "a", "--topology", "b"], "takes one --topology"),
        (["tcpdump-clone", "--out", __file__], "is a file, not a directory"),
        (["tcpdump-clone", "--kernel", "./absent"], "absent"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(capsys, words, message):
    assert main(["repro", *words]) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(CONTENTS)), st.integers(200, 3000), st.integers(0, 148), st.data())
def test_one_wrong_byte_is_never_taken_for_a_content(name, size, head, data):
    payload = bytearray(content("old", head) + content(name, size)[head:])
    assert name_content(bytes(payload), size, head) == name
    assert name_content(bytes(payload[:-1]), size, head) == "garbled"
    payload[data.draw(st.integers(0, size - 1))] ^= 0x80
    assert name_content(bytes(payload), size, head) == "garbled"


@pytest.mark.parametrize("name", PREVENTED)
def test_what_prevented_an_effect_is_traced(lab, name):
    report = perform_in(lab, name)
    assert report.outcome == "not reproduced"
    assert report.cases[0].prevented_by == f"the payload was copied in {PREVENTED[name]}"
    assert all(case.first_copy for case in report.cases if case.role == "experiment")


def test_without_kprobes_the_outcome_stands_and_no_cause_is_guessed(lab, monkeypatch):
    monkeypatch.delitem(lab.kernel.config, "KPROBE_EVENTS")
    report = perform_in(lab, "tcpdump-stalled")
    assert report.outcome == "not reproduced"
    assert "cause unknown, since the kernel lacks CONFIG_KPROBE_EVENTS" in describe_report(report)


def test_a_control_that_shows_the_effect_voids_the_outcome(lab):
    scenario = SCENARIOS["tocttou-rewrite"]
    cases = (scenario.cases[0], scenario.cases[0]._replace(role="control"))
    report = perform(dataclasses.replace(scenario, cases=cases), path_for(lab, scenario), "ipv6")
    assert report.outcome == "control failed"
    assert "CONTROL FAILED" in describe_report(report)


def test_the_files_hold_the_evidence_and_replace_only_earlier_ones(tmp_path, capsys):
    stale, notes = (tmp_path / f"tcpdump-mismatch{end}" for end in ("-9-wire.pcap", "-notes.txt"))
    stale.touch()
    notes.touch()
    assert main(["repro", "tcpdump-mismatch", "--out", str(tmp_path)]) == 0
    assert (stale.exists(), notes.exists()) == (False, True)
    assert (tmp_path / "tcpdump-mismatch.txt").read_text() == capsys.readouterr().out
    report = json.loads((tmp_path / "tcpdump-mismatch.json").read_text())
    assert (report["version"], report["outcome"]) == (1, "reproduced")

    def payloads(case):
        files = (read_pcap((tmp_path / name).read_bytes()) for name in case["pcaps"])
        return [b"".join(captured_payload(frames, port) for port in ports) for frames in files]

    ports = range(20000, 20050)
    old, new = (2 * content(name, 1000) for name in ("old", "new"))
    assert list(map(payloads, report["cases"])) == [[new, old], [old, old]]


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_twenty_times_the_same(lab, name):
    scenario = SCENARIOS[name]
    path, seen = path_for(lab, scenario), []
    with scenario.setting(path):
        for _ in range(20):
            with Trial(path.guest, path) as trial:
                cases = [play(case, trial, "ipv4") for case in scenario.cases]
            outcome = scenario.report(path, "ipv4", cases).outcome
            assert outcome == ("not reproduced" if name in PREVENTED else "reproduced")
            seen.append([case.seen for case in cases])
    assert seen == [seen[0]] * 20
    path.guest.check_health()


@pytest.mark.slow
def test_a_patch_that_copies_closes_the_windows_behind_it(new_lab):
    patch = str(data_path("vm/patches/copy-before-qdisc.patch"))
    with new_lab("debian-source:6.12", (patch,)) as lab:
        for name in ("tocttou-rewrite", "tocttou-filter", "tcpdump-mismatch"):
            report = perform_in(lab, name)
            assert report.outcome == "not reproduced"
            assert "skb_copy_ubufs, called from __dev_queue_xmit" in report.cases[0].prevented_by
        assert perform_in(lab, "tocttou-retransmit").outcome == "reproduced"
