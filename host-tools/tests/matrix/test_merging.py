"""`zcbed report`, baselines, and the formats for CI services."""

import json
from pathlib import Path
from xml.etree import ElementTree

import kcidb_io
import pytest
from scripted_runs import KERNEL, result, run_of, stored

from zcbed.cli.main import main
from zcbed.report.directory import write_reports
from zcbed.report.model import OUTCOMES
from zcbed.report.overview import Overview
from zcbed.report.runset import MatrixInfo, RunSet, load_runs

STORED = Path(__file__).with_name("matrix-v1.json")
MARKUP = "<script>x</script> `a` | [b](c)\n```\n# d\0"


def shard(index, outcomes, *, of=2, matrix="m", name=None, kernel=KERNEL):
    """`outcomes` has a word for each of the kernels a and b."""
    runs = {
        kernel_name: run_of(result(f"t.py::test[{index}]", outcome), kernel=kernel)
        for kernel_name, outcome in zip("ab", outcomes.split(), strict=True)
    }
    info = MatrixInfo(id=matrix, kernels=["a", "b"], shards=of, present=[index])
    directory = Path(name or f"shard-{index}")
    directory.mkdir()
    write_reports(directory, Overview(RunSet(runs, info)))
    return str(directory)


def report(*words):
    return main(["report", *words, "--out", "out"])


def junit_cases(directory):
    cases = ElementTree.parse(f"{directory}/junit.xml").iter("testcase")
    return [(case.get("classname"), case.get("name"), [c.tag for c in case]) for case in cases]


def test_version_1_of_a_matrix_is_read_and_written_back_unchanged():
    written = json.loads("".join(load_runs(STORED).as_json()))
    assert written == json.loads(STORED.read_text())


def test_shards_merge_to_the_same_files_and_names():
    shards = [shard(2, "pass fail"), shard(1, "pass known:x")]
    assert report(*shards) == 1
    assert {f.name for f in Path("out").iterdir()} == {f.name for f in Path(shards[0]).iterdir()}
    assert sorted(junit_cases("out")) == sorted(junit_cases(shards[0]) + junit_cases(shards[1]))
    assert len({case[:2] for case in junit_cases("out")}) == 4


def test_a_missing_shard_shows_in_every_format(capsys):
    assert report(shard(1, "pass pass", of=3), shard(3, "pass pass", of=3)) == 2
    assert capsys.readouterr().out.endswith("NO VERDICT, INCOMPLETE: 4 pass\n")
    for name in ("junit.xml", "results.ktap", "nipa.json", "summary.md", "report.html"):
        assert "missing shard 2/3" in Path("out", name).read_text()
    Path("out").rename("partial")
    assert report("partial", shard(2, "pass pass", of=3)) == 0


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda: shard(2, "pass pass", matrix="other"), "from another matrix"),
        (lambda: stored(Path("plain"), run_of(result("t", "pass"))), "from another matrix"),
        (lambda: shard(2, "pass pass", of=3), "one of 3 shards"),
        (lambda: shard(1, "pass pass", name="again"), "both hold shard 1"),
        (lambda: "shard-1", "both hold shard 1"),
        (
            lambda: shard(2, "pass pass", kernel=KERNEL.model_copy(update={"release": "7"})),
            "another kernel",
        ),
        (lambda: "nowhere", "cannot read"),
        (lambda: "out", "one of the directories"),
    ],
)
def test_results_that_do_not_belong_together(second, message, capsys):
    assert report(shard(1, "pass pass"), second()) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "upgrade zcbed"),
        ('"run": "a"', '"run": "c"', "belongs to none of the runs"),
        ('"shards": 1', '"shards": "many"', "is damaged"),
        ("]\n}", "", "is damaged"),
    ],
)
def test_damaged_shard(old, new, message, capsys):
    file = Path(shard(1, "pass pass", of=1), "results.json")
    file.write_text(file.read_text().replace(old, new))
    assert report("shard-1") == 2
    assert message in capsys.readouterr().err


def test_plain_runs_merge_to_a_plain_run_and_keep_their_evidence_apart():
    Path("secret").write_text("not theirs")
    for name in "ab":
        failure = result(f"t.py::{name}", "fail", console="console-1.log", pcap="../secret")
        stored(Path(name), run_of(failure, files=["console-1.log", "../secret"]))
        Path(name, "console-1.log").write_text(name)
    assert report("a", "b") == 1
    assert junit_cases("out") == junit_cases("a") + junit_cases("b")
    tests = json.loads(Path("out/results.json").read_text())["tests"]
    assert [Path("out", test["console"]).read_text() for test in tests] == ["a", "b"]
    assert not list(Path("out").rglob("secret"))
    assert report("a", "a") == 2


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ("pass fail", "pass fail", 0),
        ("fail fail", "pass pass", 0),
        ("pass fail", "fail pass", 1),
        ("pass pass", "pass known:x", 1),
        ("pass pass", "pass error", 2),
        ("pass skip", "pass fail", 2),
    ],
)
def test_only_regressions_fail_against_a_baseline(before, after, status):
    baseline = shard(1, before, of=1, name="baseline")
    assert report(shard(1, after, of=1), "--baseline", baseline) == status
    assert main(["compare", baseline, "shard-1"]) == status


def test_a_baseline_of_other_kernels_is_refused(capsys):
    baseline = stored(Path("plain"), run_of(result("t", "pass")))
    assert report(shard(1, "pass pass", of=1), "--baseline", baseline) == 2
    assert "the baseline is from another matrix" in capsys.readouterr().err


@pytest.fixture
def every_outcome():
    kernel = KERNEL.model_copy(update={"commit": "ab" * 20, "spec": MARKUP})
    tests = [
        result(f"a/t.py::t[{name}-é{MARKUP}]", name, message=MARKUP, splat=MARKUP * 900)
        for name in OUTCOMES
    ]
    write_reports(Path(), Overview(RunSet({MARKUP: run_of(*tests, kernel=kernel), "b": run_of()})))


def test_kcidb_report_fits_the_published_schema(every_outcome):
    data = kcidb_io.schema.V5_3.validate_exactly(json.loads(Path("kcidb.json").read_text()))
    assert [test["status"] for test in data["tests"]] == ["PASS", "FAIL", "PASS", "SKIP", "ERROR"]
    assert len({test["id"] for test in data["tests"]}) == len(OUTCOMES)
    assert {test["build_id"] for test in data["tests"]} == {data["builds"][0]["id"]}


def test_nipa_report(every_outcome):
    data = json.loads(Path("nipa.json").read_text())
    assert set(data) == {"executor", "branch", "start", "end", "link", "results"}
    assert [entry["result"] for entry in data["results"]] == [
        "pass",
        "fail",
        "pass",
        "skip",
        "fail",
    ]
    assert all({"group", "test", "link"} < set(entry) for entry in data["results"])


def test_markup_stays_text_in_the_job_summary(every_outcome):
    lines = Path("summary.md").read_text().splitlines()
    prose = "\n".join(line for line in lines if not line.startswith("    "))
    assert "&lt;script" in prose
    assert not any(markup in prose for markup in ("<script", "```", "[b](c)", "\n# d", "\0"))


def test_nipa_report_takes_its_branch_and_address(every_outcome, capfd):
    def report(branch, url):
        return main(["report", ".", "--out", "nipa", "--branch", branch, "--url", url])

    assert report("net-next-2026-01-31--12-00", "https://ci.invalid/7/") == 1
    data = json.loads(Path("nipa/nipa.json").read_text())
    assert data["branch"] == "net-next-2026-01-31--12-00"
    links = {entry["link"] for entry in (data, *data["results"])}
    assert links == {"https://ci.invalid/7/report.html"}
    assert report("net-next", "https://ci.invalid") == report(data["branch"], "results/7") == 2
    assert "NIPA dates a branch" in capfd.readouterr().err
