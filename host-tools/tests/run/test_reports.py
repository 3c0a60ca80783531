"""The stored formats."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from zcbed.errors import ZcbedError
from zcbed.report.directory import remove_earlier_run, write_run
from zcbed.report.finding import Finding
from zcbed.report.model import OUTCOMES, Result
from zcbed.report.runset import load_run
from zcbed.report.text import failures, summary

STORED = Path(__file__).with_name("data") / "results-v1.json"
TEXT = st.lists(
    st.characters(exclude_categories=["Cs"])
    | st.sampled_from(["\x1b[2J", "\0", "\udcff", "]]>", "<a>", "\nok 9 x", "\u2028", " # SKIP"]),
    max_size=6,
).map("".join)


def run_with(tests, selected=None):
    changes = {"tests": tests, "selected": len(tests) if selected is None else selected}
    return load_run(STORED).model_copy(update=changes)


def test_version_1_is_read_and_written_back_unchanged(tmp_path):
    run = load_run(STORED)
    assert set(run.counts()) == set(OUTCOMES)
    write_run(tmp_path, run)
    written, stored = (json.loads(f.read_text()) for f in (tmp_path / "results.json", STORED))
    assert {key: written[key] for key in stored} == stored


def test_keys_that_a_later_release_adds_are_ignored():
    stored = json.loads(STORED.read_text())
    stored["shard"] = stored["tests"][0]["worker"] = "new"
    Path("results.json").write_text(json.dumps(stored))
    assert load_run(Path()) == load_run(STORED)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace('"version": 1', '"version": 2'), "upgrade zcbed"),
        (lambda text: text[:-50], "is damaged"),
        (lambda text: text.replace('"pass"', '"fine"'), "is damaged: tests #2.outcome"),
        (lambda text: "[]", "is damaged"),
    ],
)
def test_unreadable_results(edit, message):
    Path("results.json").write_text(edit(STORED.read_text()))
    with pytest.raises(ZcbedError, match=message):
        load_run(Path())


@pytest.mark.parametrize(
    ("outcomes", "selected", "status"),
    [
        ("pass skip known", 3, 0),
        ("known", 1, 0),
        ("pass fail error", 9, 1),
        ("pass error", 2, 2),
        ("skip", 1, 2),
        ("pass", 2, 2),
        ("", 0, 2),
    ],
)
def test_exit_status(outcomes, selected, status):
    tests = [Result(id="a::b", outcome=outcome) for outcome in outcomes.split()]
    assert run_with(tests, selected).verdict().exit_status == status


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(st.sampled_from(OUTCOMES), TEXT, TEXT), max_size=5))
def test_any_text_stays_text_in_every_format(entries):
    tests = [
        Result(id=f"a.py::b[{name}]", outcome=outcome, message=text, splat=text, timeline=[text])
        for outcome, name, text in entries
    ]
    run = run_with(tests)
    write_run(Path(), run)
    assert load_run(Path()) == run

    children = {"pass": [], "fail": ["failure"], "error": ["error"]}
    cases = ElementTree.parse("junit.xml").iter("testcase")
    assert [[child.tag for child in case] for case in cases] == [
        children.get(test.outcome, ["skipped"]) for test in tests
    ]

    ktap = [line for line in Path("results.ktap").read_text().splitlines() if line[0] != "#"]
    assert ktap[:2] == ["KTAP version 1", f"1..{len(tests)}"]
    shapes = {
        "pass": "ok {} [^#]+",
        "fail": "not ok {} [^#]+",
        "known": "ok {} [^#]+ # XFAIL[^#]*",
        "skip": "ok {} [^#]+ # SKIP[^#]*",
        "error": "not ok {} [^#]+ # ERROR",
    }
    for number, (line, test) in enumerate(zip(ktap[2:], tests, strict=True), 1):
        assert re.fullmatch(shapes[test.outcome].format(number), line)

    assert not re.search("[\0\x1b\udcff]", "\n".join([*failures(run), *summary(run)]))


def test_every_report_shows_every_finding():
    test = Result(id="a.py::b", outcome="pass")
    long_report = "WARNING: CPU: 0 first_report\n" + " frame+0x1/0x2\n" * 5000
    test.enter(
        [
            Finding(kind="splat", message="complaint", report=long_report, known_fault="excuse"),
            Finding(kind="splat", message="complaint", report="BUG: KASAN: second_report"),
            Finding(kind="ledger", message="third_breach"),
        ]
    )
    run = run_with([test])
    write_run(Path(), run)
    assert (test.outcome, test.known_fault, test.splat) == ("fail", None, test.findings[1].report)
    names = ("results.json", "junit.xml", "results.ktap", "kcidb.json", "summary.md", "report.html")
    for text in ("\n".join(failures(run)), *(Path(name).read_text() for name in names)):
        assert all(word in text for word in ("first_report", "second_report", "third_breach"))
    assert len(json.loads(Path("nipa.json").read_text())["results"][0]["crashes"]) == 2


def test_run_that_stopped_early_is_not_green_in_junit():
    write_run(Path(), run_with([Result(id="a::b", outcome="pass")], selected=5))
    assert "1 of 5 tests" in ElementTree.parse("junit.xml").find(".//error").get("message")


def test_new_run_removes_only_what_the_earlier_one_wrote(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    write_run(out, load_run(STORED).model_copy(update={"files": ["a.pcap", "../outside"]}))
    for name in ("a.pcap", "mine.pcap", "console-mine.log", "../outside"):
        (out / name).touch()
    remove_earlier_run(out)
    assert {file.name for file in out.iterdir()} == {"mine.pcap", "console-mine.log"}
    assert (tmp_path / "outside").exists()
