"""Programs that end badly or not at all, and faults of the kernel."""

import pytest
from audited import SINK, build

from zcbed.errors import ZcbedError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mishaps(tmp_path_factory):
    return build(tmp_path_factory.mktemp("mishaps"), "mishaps")


def test_a_crash_under_one_condition_is_a_finding(audit, mishaps):
    report = audit(mishaps, *SINK, "dislike-copies")
    [finding] = report.findings("copied")
    assert finding.kind == "program" and "killed by signal 6" in finding.message
    assert [name for name in report.results if report.findings(name)] == ["copied"]


@pytest.mark.parametrize(
    ("mishap", "message", "output"),
    [
        ("crash", "killed by signal 6", "last words"),
        ("pause", "never ends: it waits in pause", "last words"),
        ("chatter", "did not end in 2 s", "still here"),
    ],
)
def test_trouble_that_no_condition_causes_gives_no_verdict(audit, mishaps, mishap, message, output):
    report = audit(mishaps, *SINK, mishap, "last words", seconds=2)
    assert report.outcomes == {"error"}
    [finding] = report.findings("prompt")
    assert message in finding.message and output in finding.evidence


def test_polling_for_ever_is_an_endless_wait(audit, mishaps):
    [finding] = audit(mishaps, *SINK, "poll-for-ever", seconds=4).findings("prompt")
    assert "waits in a loop, and nothing can end that wait" in finding.message
    assert "main (mishaps.c:" in finding.place


def test_giving_up_at_a_refusal_is_only_noted(audit, mishaps):
    report = audit(mishaps, *SINK, "give-up")
    assert report.outcomes == {"pass"}
    assert report.notes[-1].endswith("out of buffers")


def test_an_id_too_many_is_the_kernels_fault(audit, mishaps):
    [finding] = audit(mishaps, *SINK, "empty").findings("held")
    assert finding.kind == "ledger" and finding.message.startswith("the kernel's fault")
    assert "send 1 (UDP send of 0 bytes) was empty" in finding.evidence


def test_without_a_zerocopy_send_there_is_nothing_to_judge(audit):
    with pytest.raises(ZcbedError, match=r"(?s)no zerocopy send.*status 3.*output:\nhello"):
        audit("sh", "-c", "echo hello; exit 3")


def test_a_peer_that_does_not_start_is_named(audit, mishaps):
    with pytest.raises(ZcbedError, match=r"(?s)receiver exited with 127.*no-such-receiver"):
        audit(mishaps, *SINK, "", peer="no-such-receiver {port}")


def test_a_program_that_waits_for_its_peers_answer_passes(audit, tmp_path):
    """The peer takes longer over it than a wait needs to be called endless without one."""
    peer = build(tmp_path, "answers_late")
    report = audit(
        build(tmp_path, "wrong_queue", "-DASKS", fixed=True), *SINK, peer=f"{peer} {{port}}"
    )
    assert report.outcomes == {"pass"}


def test_a_server_passes_with_a_peer_that_connects(audit, tmp_path):
    peer = "until bash -c 'cat < /dev/tcp/192.0.2.1/{port}'; do sleep 0.1; done > /dev/null"
    assert audit(build(tmp_path, "serves"), "{port}", peer=peer).outcomes == {"pass"}


def test_a_sender_is_followed_through_a_script_and_over_ipv6(audit, tmp_path):
    program = build(tmp_path, "short_timeout")
    report = audit("sh", "-c", '"$0" "$@"; exit', program, *SINK, family="ipv6")
    [finding] = report.findings("held")
    assert "reached the wire:   'bbb" in finding.evidence


def test_a_panic_is_the_kernels_fault_and_hides_no_other_condition(audit, mishaps):
    report = audit(mishaps, *SINK, "panic-if-copied")
    [finding] = report.findings("copied")
    assert finding.kind == "crash" and "sysrq triggered crash" in finding.report
    assert finding.evidence.startswith("the kernel's fault")
    assert report.results["enobufs"].outcome == "pass"
