"""The rewriting, on a program that gcc builds with the kernel's macros, and the record."""

import re
import subprocess

import pytest
from mutants.record import Record
from mutants.sites import Mutator, functions, parameter_types

from zcbed.resources import data_path

SOURCE = b"""
static int count, zerocopy_base = 100;

static void zcopy_add(int plus, int minus)
{
	count += plus - minus;
}

#define each(i) for (i = 0; i < 2; i++)

static int whole(int size)
{
	int i;

	if (unlikely(size < 0 || size > 9))
		return -EINVAL;
	each(i) {
		count++;
	}
#ifdef NOT_BUILT
	count--;
#endif
	return size;
}

static void other(int size)
{
	int base = zerocopy_base ?: 0;

	count += base;
	if (size)
		zcopy_add(size, 1);
	else
		count += 1000;
}
"""
PROGRAM = """
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#define unlikely(x) __builtin_expect(!!(x), 0)
{header}
unsigned int zcbed_mutant;
unsigned char zcbed_reached[99];
{source}
int main(int argc, char **argv)
{{
	zcbed_mutant = atoi(argv[1]);
	int result = whole(atoi(argv[2]));
	other(5);
	printf("%d %d", result, count);
	for (int n = 0; n < 99; n++)
		if (zcbed_reached[n])
			printf(" %d", n);
}}
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    mutator = Mutator({name: parameter_types(node) for name, node in functions(SOURCE)})
    source = mutator.rewrite("a.c", SOURCE, ["whole"]).decode()
    patch = data_path("vm/patches/faults/mutants.patch").read_text()
    header = "".join(re.findall(r"(?m)^\+(?!\+)(.*\n)", patch.partition("a/net/Makefile")[0]))
    binary = tmp_path_factory.mktemp("mutants") / "program"
    text = PROGRAM.format(header=header, source=source)
    subprocess.run(["gcc", "-O2", "-xc", "-o", binary, "-"], input=text, text=True, check=True)
    numbers = {mutant.name: mutant.number for mutant in mutator.mutants}

    def run(name, size):
        output = subprocess.check_output([binary, str(numbers.get(name, 0)), str(size)])
        result, count, *reached = map(int, output.split())
        return result, count, {name for name in numbers if numbers[name] in reached}

    run.numbers, run.binary = numbers, binary
    return run


EFFECTS = {
    "whole returns at once": (3, 0, 104),
    "whole has true for size < 0": (3, -22, 104),
    "whole has false for size < 0": (-1, -1, 106),
    "whole has true for size > 9": (3, -22, 104),
    "whole has false for size > 9": (10, 10, 106),
    "whole has 0 for the error in return -EINVAL": (10, 0, 104),
    "whole drops count++": (3, 3, 104),
    "other drops zcopy_add(size, 1)": (3, 3, 102),
    "other swaps size and 1 in zcopy_add(size, 1)": (3, 3, 98),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_a_mutant_does_what_its_name_says_and_only_if_selected(program, name):
    size, *effect = EFFECTS[name]
    *unmutated, reached = program(None, size)
    assert unmutated == ([size, 106] if 0 <= size <= 9 else [-22, 104])
    assert list(program(name, size)[:2]) == effect and name in reached


def test_a_condition_that_has_its_value_anyway_is_not_reached(program):
    assert not {name for name in program(None, 3)[2] if "false" in name or "error" in name}


def test_the_binary_names_just_the_mutants_that_are_built(program):
    built = set(map(int, re.findall(rb"zcbed mutant (\d+)\0", program.binary.read_bytes())))
    assert {name for name, number in program.numbers.items() if number in built} == set(EFFECTS)
    assert "whole drops count--" in program.numbers


def test_a_record_that_was_cut_anywhere_goes_on(tmp_path):
    file = tmp_path / "record"
    Record(file).add(mutant=1, survived=["a"], caught_by="b", seconds=1)
    intact = file.stat().st_size
    Record(file).add(mutant=2, survived=[], caught_by="a", seconds=1)
    whole = file.read_bytes()
    for size in range(intact, len(whole)):
        file.write_bytes(whole[:size])
        Record(file).add(mutant=3, survived=[], caught_by="c", seconds=1)
        assert Record(file).caught_by == {1: "b", 3: "c"}
