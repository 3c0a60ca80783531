"""With the real gcc and gcov, on a program that stands in for a kernel."""

import subprocess

import pytest
from fake_kernels import write

from zcbed.kernel.gcov import add_hits, keep_notes, zerocopy_functions
from zcbed.report.coverage import describe_coverage, describe_patch, measure
from zcbed.resources import data_path

FILE = "net/core/skbuff.c"
COMMAND_RECORD = "obj/net/core/.skbuff.o.cmd"
SOURCE = """\
int total;
static int skb_copy_ubufs(int n);
static int skb_copy_ubufs(int n)
{
	/* total = 0; */
	if (n == 2)
		total += 2;
	if (n == 3)
		total += 3;
#ifdef ABSENT
	total = 4;
#endif
	return 0;
}
int main(int argc, char **argv)
{
	return skb_copy_ubufs(argc);
}
"""


@pytest.fixture
def guest_counters(tmp_path):
    write(tmp_path, {f"src/{FILE}": SOURCE, COMMAND_RECORD: "gcc -ftest-coverage"})
    for command in (
        f"gcc --coverage -c ../src/{FILE} -o net/core/skbuff.o",
        "gcc --coverage net/core/skbuff.o -o kernel",
    ):
        subprocess.run(command.split(), cwd=tmp_path / "obj", check=True)
    keep_notes(tmp_path / "src", tmp_path / "obj", [FILE], tmp_path / "notes")

    def run(*arguments):
        subprocess.run([tmp_path / "obj/kernel", *arguments], check=True)
        data = tmp_path / "obj/net/core/skbuff.gcda"
        counters = {f"/sys/kernel/debug/gcov{data}": data.read_bytes()}
        data.unlink()
        return counters

    return run


def test_guests_add_up_and_missed_lines_are_named(guest_counters, tmp_path):
    hits = {}
    for arguments in (["a"], []):
        add_hits(hits, tmp_path / "notes", guest_counters(*arguments))
    coverage = measure(tmp_path / "notes", hits, {FILE: range(5, 13), "README": [1]})
    assert describe_coverage(coverage.model_copy(update={"patch": []})) == [
        f"{FILE}: skb_copy_ubufs(): 5 of 6 lines reached (83.3%)",
        "  missed 9: total += 3;",
        "Coverage of the zerocopy functions: 5 of 6 lines reached (83.3%)",
    ]
    assert describe_patch(coverage) == [
        "Coverage of the patch: 3 of 4 lines reached (75.0%)",
        f"  missed {FILE}:9: total += 3;",
        f"  uncounted {FILE}:11: total = 4;",
    ]


def test_an_object_without_counters_counts_as_missed(guest_counters, tmp_path):
    hits = {}
    add_hits(hits, tmp_path / "notes", {})
    (function,) = measure(tmp_path / "notes", hits, {}).functions
    assert (function.reached, len(function.missed)) == ([], 6)


@pytest.mark.parametrize(
    ("command", "config", "counts"),
    [
        ("gcc", "", False),
        ("gcc -ftest-coverage -DMODULE", "", False),
        ("gcc -ftest-coverage -DMODULE", "CONFIG_CONSTRUCTORS=y\n", True),
    ],
)
def test_a_line_that_cannot_count_is_not_missed(guest_counters, tmp_path, command, config, counts):
    write(tmp_path, {COMMAND_RECORD: command, "obj/.config": config})
    keep_notes(tmp_path / "src", tmp_path / "obj", [FILE], notes := tmp_path / "later notes")
    hits = {}
    add_hits(hits, notes, {})
    (region,) = measure(notes, hits, {FILE: [7]}).patch
    assert (len(region.missed), len(region.uncounted)) == (counts, not counts)


def test_the_docs_list_every_function():
    page = data_path("docs/patches.md").read_text()
    names = [name for names in zerocopy_functions().values() for name in names]
    assert [name for name in names if f"`{name}`" not in page] == []
