"""From the text of a trace to the copy that it shows. test_explain.py traces real kernels."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zcbed.errors import ZcbedError
from zcbed.explain.causes import ORPHAN, PIN, RECEIVE, SEND, TRANSMIT, first_copy, without_strays
from zcbed.explain.events import MARK, Event, parse_trace
from zcbed.explain.model import Send, Survey
from zcbed.explain.text import describe_survey

PREFIX = "     zcbed-agent-134     [000] ..s1.    21.503717:"
PINNED = [Event(SEND[0], stack=["tcp_sendmsg_locked"]), Event(PIN)]
CAPTURE = Event(ORPHAN, stack=["dev_queue_xmit_nit", "dev_hard_start_xmit"])

names = st.from_regex(r"[a-z_][a-z0-9_]{0,20}", fullmatch=True)
events = st.builds(Event, names, st.just("len=1000"), st.lists(names, max_size=5))


def read(size, *callers):
    return Event("skb_copy_bits", f"len={size}", list(callers))


def lines_of(event, interruptions=()):
    frames = [f" => {name}.isra.0+0x1/0x2 [module]" for name in event.stack]
    return [
        f"{PREFIX} {event.name}: {event.text}",
        *interruptions,
        f"{PREFIX} <stack trace>",
        *frames,
    ]


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(st.tuples(events, st.lists(events, max_size=2)), max_size=4))
def test_each_event_gets_its_own_stack_across_interrupts(trace):
    lines, expected = ["# tracer: nop"], []
    for event, interrupts in trace:
        lines += lines_of(event, [line for inner in interrupts for line in lines_of(inner)])
        expected += [event, *interrupts]
    assert parse_trace("\n".join(lines)) == expected


def test_a_trace_with_lost_events_is_refused():
    with pytest.raises(ZcbedError, match="kept 5 of 9"):
        parse_trace("# entries-in-buffer/entries-written: 5/9   #P:1\n")


@pytest.mark.parametrize(
    "stack", [["validate_xmit_skb"], ["__pskb_pull_tail", "validate_xmit_skb"]]
)
def test_the_direct_caller_is_known_with_either_unwinder(stack):
    event = Event("skb_copy_bits", "caller=__pskb_pull_tail+0x5/0x9", ["skb_copy_bits", *stack])
    assert event.callers == ["__pskb_pull_tail", "validate_xmit_skb"]


def test_headers_and_what_the_peers_nic_received_are_not_the_payload():
    arrival = Event(RECEIVE, "len=1040", ["virtnet_poll"])
    assert first_copy([*PINNED, read(176, "a"), arrival, read(1000, "b")], 1000) is None
    assert first_copy([*PINNED, read(120, "a")], 120).function == "a"


def test_a_frame_that_arrives_during_the_hold_does_not_hide_a_later_copy():
    arrival, copy = Event(RECEIVE, "len=140", ["virtnet_poll"]), read(120, "a")
    assert first_copy(without_strays([*PINNED, arrival, Event(MARK), copy]), 120).function == "a"
    assert first_copy(without_strays([*PINNED, Event(MARK), arrival, copy]), 120) is None


def test_nor_does_one_that_arrives_between_the_mark_and_the_release():
    arrival, copy = Event(RECEIVE, "len=140", ["virtnet_poll"]), read(120, "a")
    marked, leaves = [*PINNED, Event(MARK)], Event(TRANSMIT, "len=174 data_len=120")
    assert first_copy(without_strays([*marked, arrival, leaves, copy]), 120).function == "a"
    assert first_copy(without_strays([*marked, leaves, arrival, copy]), 120) is None


def test_the_packets_own_copy_counts_before_an_onlookers():
    linearised = read(1000, "__pskb_pull_tail", "validate_xmit_skb")
    assert str(first_copy([*PINNED, CAPTURE])) == "skb_copy_ubufs, for a packet capture"
    copy = first_copy([*PINNED, CAPTURE, Event(MARK), linearised])
    assert (copy.behalf, copy.after_mark) == ("a device without scatter-gather", True)


def test_an_unknown_caller_is_named_and_not_guessed():
    interrupted = ["new_hook", "outer", "handle_softirqs", "tun_net_xmit"]
    copy = first_copy([*PINNED, Event(ORPHAN, stack=interrupted)])
    assert str(copy) == "skb_copy_ubufs, called from new_hook < outer"


@pytest.mark.parametrize(
    ("ee_code", "peer_got", "trace", "flag", "where"),
    [
        ("zerocopy", "new", [], " ", "- (not copied)"),
        ("copied", "new", [], "?", "unknown: no probe saw a copy"),
        ("zerocopy", "old", [], "?", "unknown: no probe saw a copy"),
        ("copied", "new", [CAPTURE], " ", "for a packet capture"),
        ("copied", "new", [read(1000, "esp_output")], "?", "esp_output, for ESP"),
        ("zerocopy", "old", [read(1000, "esp_output")], "!", "esp_output, for ESP"),
    ],
)
def test_a_row_is_flagged_where_probes_witness_and_ee_code_differ(
    ee_code, peer_got, trace, flag, where
):
    seen = {"ee_code": ee_code, "peer_got": peer_got, "first_copy": first_copy([*PINNED, *trace])}
    send = Send(protocol="tcp", family="ipv4", shape="one call", size=1000, pinned=True, **seen)
    row = describe_survey(Survey(topology="t", description="d", sends=[send])).splitlines()[-1]
    assert row[0] == flag and row.endswith(where)
