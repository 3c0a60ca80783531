"""Each mistake is caught under the condition that provokes it, and its correction passes."""

import re
from typing import NamedTuple

import pytest
from audited import SINK, build

CHANGED = r"the buffer of send \d+ \(.*\) changed before the program had read its completion"
UNREAD = r"had never read the completion of send \d+"
ENDLESS = r"waits in {}, and nothing can end that wait"


class Mistake(NamedTuple):
    source: str
    condition: str
    message: str
    evidence: str = ""
    flags: tuple[str, ...] = ()
    only_there: bool = False


def on_wire(text):
    return f"reached the wire: +'{text}"


MISTAKES = {
    "watermark-tcp": Mistake(
        "watermark", "out-of-order", CHANGED, on_wire("aaa"), ("-DTYPE=SOCK_STREAM",), True
    ),
    "watermark-udp": Mistake(
        "watermark", "out-of-order", CHANGED, on_wire("XXX"), ("-DTYPE=SOCK_DGRAM",), True
    ),
    "reuse_after_pollerr": Mistake("reuse_after_pollerr", "held", CHANGED, on_wire("aaa")),
    "early_free": Mistake("early_free", "held", CHANGED, on_wire(r"\\xdb\\xdb")),
    "header_on_stack": Mistake("header_on_stack", "held", CHANGED, r"from byte 10[01]\d"),
    "counts_notifications": Mistake(
        "counts_notifications", "merged", ENDLESS.format("epoll_wait"), "3 sends, in 1 notif"
    ),
    "counts_refusal": Mistake(
        "counts_refusal", "enobufs", ENDLESS.format("p?poll"), "send 2 .* ENOBUFS", (), True
    ),
    "expects_one_more": Mistake("expects_one_more", "prompt", "waits until it gives up", "lost"),
    "wrong_queue": Mistake("wrong_queue", "held", ENDLESS.format("recvfrom"), "is unread"),
    "no_option": Mistake("no_option", "held", "has MSG_ZEROCOPY, but its socket lacks SO_ZEROCOPY"),
    "child_looks_once": Mistake("child_looks_once", "held", UNREAD),
    "trusts_copied": Mistake("trusts_copied", "copied", CHANGED, on_wire("ccc"), (), True),
    "partial_sends": Mistake("partial_sends", "held", CHANGED, on_wire("XXX")),
    "batch_as_one": Mistake("batch_as_one", "out-of-order", CHANGED),
    "select_exceptions": Mistake(
        "select_exceptions", "held", ENDLESS.format("p?select6?"), "has come, and is unread"
    ),
    "sleeps_for_reaper": Mistake("sleeps_for_reaper", "held", CHANGED, on_wire("ccc")),
    "short_timeout": Mistake("short_timeout", "held", CHANGED, on_wire("bbb")),
    "corked": Mistake("corked", "held", ENDLESS.format("poll"), "is it corked"),
    "ring_result_as_end": Mistake(
        "ring_result_as_end", "held", CHANGED, on_wire("ccc"), ("-DFLAGS=0",)
    ),
    "ring_polled": Mistake(
        "ring_result_as_end", "held", CHANGED, on_wire("ccc"), ("-DFLAGS=IORING_SETUP_SQPOLL",)
    ),
    "ring_frees_in_order": Mistake("ring_frees_in_order", "out-of-order", CHANGED),
    "ring_exits_early": Mistake("ring_exits_early", "held", UNREAD, "not yet in the CQ"),
}
QUICK = ("counts_refusal", "ring_frees_in_order")


def check_caught(audit, mistake, program):
    report = audit(program, *SINK)
    found = [f for f in report.findings(mistake.condition) if re.search(mistake.message, f.message)]
    assert found and {finding.kind for finding in found} == {"program"}
    assert f"under the condition '{mistake.condition}'" in found[0].message
    assert re.search(mistake.evidence, found[0].evidence or "")
    assert re.search(rf"main \({mistake.source}\.c:\d+\)", found[0].place)
    assert report.outcomes <= {"pass", "fail"}
    if mistake.only_there:
        assert [name for name in report.results if report.findings(name)] == [mistake.condition]


@pytest.mark.parametrize("name", QUICK)
def test_a_mistake_is_caught(audit, tmp_path, name):
    mistake = MISTAKES[name]
    check_caught(audit, mistake, build(tmp_path, mistake.source, *mistake.flags))


@pytest.mark.slow
@pytest.mark.parametrize("run", range(5))
@pytest.mark.parametrize("name", MISTAKES)
def test_every_run_catches_the_mistake_and_passes_its_correction(audit, tmp_path, name, run):
    mistake = MISTAKES[name]
    flags = (*mistake.flags, *["-O0"] * (run % 2), *["-static"] * (run // 2 % 2))
    check_caught(audit, mistake, build(tmp_path, mistake.source, *flags))
    corrected = build(tmp_path, mistake.source, *flags, fixed=True)
    assert audit(corrected, *SINK).outcomes == {"pass"}


def test_what_only_looks_like_a_mistake_passes(audit, tmp_path):
    assert audit(build(tmp_path, "unusual"), *SINK).outcomes == {"pass"}
