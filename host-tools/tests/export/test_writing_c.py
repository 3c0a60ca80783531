"""Scripts, and the C that is written for them. None of these programs touches the network."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zcbed.export import literals, shrink, structures
from zcbed.export.program import program
from zcbed.export.script import Check, Claim, Script, Step
from zcbed.export.subject import Subject
from zcbed.resources import data_path

seeded = settings(derandomize=True, database=None, deadline=None)
HOSTILE = ["*/ #error", "/* a", "??/\n#error", "%s%n%", "@buf1 \\", '" \0 \udc80', "\r\x1b[2J é"]


def built_and_run(source):
    Path("repro.c").write_text(source)
    warnings = ("-Wall", "-Wextra", "-Werror", "-trigraphs")
    subprocess.run(["gcc", "-O2", *warnings, "-pthread", "repro.c"], check=True)
    return subprocess.run(["./a.out"], capture_output=True)


def subject(text=""):
    return Subject(f"test_a.py::test[{text}]", text, text, "6.12", (), (), (), None)


def script_of(*steps, claim=("1", "==", "0"), universal=False):
    check = Check((Claim(*claim, position=len(steps)),), universal)
    return Script.ending_in(check, list(steps), "sender")


def test_the_helpers_compile_together():
    flags = ("-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-Wno-unused")
    subprocess.run(["gcc", *flags, data_path("vm/export/helpers.c")], check=True)


def test_each_name_has_its_value_in_the_headers():
    tables = [t for name, t in vars(literals).items() if name.isupper() and isinstance(t, dict)]
    tables = [*(t for t in tables if t is not literals.OPTIONS), *literals.OPTIONS.values()]
    pairs = [(value, name) for table in tables for value, name in table.items() if name[0] != "\\"]
    assert len(pairs) > 200
    asserts = "".join(f'_Static_assert({name} == {int(value)}, "");\n' for value, name in pairs)
    Path("names.c").write_text(data_path("vm/export/helpers.c").read_text() + asserts)
    subprocess.run(["gcc", "-fsyntax-only", "names.c"], check=True)


@pytest.mark.parametrize("text", HOSTILE)
def test_a_users_text_stays_text(text):
    check = Check((Claim("@ret1", "==", "0"),))
    script = Script.ending_in(check, [Step("7 % 4", variable="@ret1")], None)
    done = built_and_run(program(script, subject(text)))
    assert done.returncode == 1
    complaint = f"{text}\nexpected ret == 0, got 3".replace("\0", " ")
    assert done.stderr == b"a.out: %s\n" % complaint.encode(errors="backslashreplace")


pieces = st.one_of(
    st.binary(max_size=12),
    st.builds(structures.ramp, st.integers(0, 500), st.integers(0, 300)),
    st.builds(lambda byte, size: bytes([byte]) * size, st.integers(0, 255), st.integers(0, 40)),
)


@seeded
@given(st.lists(pieces).map(b"".join))
def test_runs_give_the_data_back(data):
    written = b""
    for offset, function, part in structures.runs(data):
        assert offset == len(written)
        made = {"memset": part[:1] * len(part), "fill": structures.ramp(len(part), part[0])}
        written += made.get(function, part)
    assert written == data


def test_fill_in_c_is_the_ramp():
    steps = [Step("map(4096)", variable="@buf1", type="char *"), Step("fill(@buf1, 1000, 200)")]
    steps.append(Step("must(write(1, @buf1, 1000))"))
    done = built_and_run(program(script_of(*steps, claim=("1", "==", "1")), subject()))
    assert (done.returncode, done.stdout) == (0, structures.ramp(1000, 200))


def test_a_step_that_goes_wrong_gives_no_verdict():
    done = built_and_run(program(script_of(Step("must(close(-1))")), subject()))
    assert done.returncode == 4


def test_only_a_look_that_no_action_has_followed_is_repeated():
    before, after = (Step(f"look({n})", variable=f"@size{n}", look=True) for n in (1, 2))
    unused = Step("look(3)", variable="@size3", look=True)
    steps = [before, Step("act()"), unused, after, Step("later()")]
    script = Script.ending_in(Check((Claim("@size2 - @size1", "==", "0"),)), steps, None)
    assert [step.code for step in script.steps] == ["look(1)", "act()"]
    assert (str(script.check.claims[0]), script.repeated) == ("look(2) - @size1 == 0", True)


ACTIONS = [Step(f"act({n})") for n in range(40)]
WAIT = Step("settle()", role="wait")


@seeded
@given(st.sets(st.sampled_from(ACTIONS)))
def test_shrinking_keeps_what_the_failure_needs_and_the_waits(needed):
    script = shrink.shrunk(script_of(*ACTIONS, WAIT), lambda s: needed <= {*s.steps}, checked=True)
    assert set(script.steps) == needed | {WAIT}


@pytest.mark.parametrize(("universal", "left"), [(False, 40), (True, 0)])
def test_without_a_sound_kernel_actions_go_only_if_the_check_holds_for_any(universal, left):
    script = script_of(*ACTIONS, Step("fill()", role="payload"), universal=universal)
    assert len(shrink.shrunk(script, lambda _: True, checked=False).steps) == left


@pytest.mark.parametrize(
    ("left", "checked", "wirings"),
    [
        ("completion(@peer1, 0).times", False, ["veth"]),
        ("completion(3, 0).times", False, ["dummy", "veth"]),
        ("completion(3, 0).ee.ee_code", False, ["dummy"]),
        ("byte_received(@peer1, 0)", False, []),
        ("byte_received(@peer1, 0)", True, ["veth"]),
    ],
)
def test_a_stand_in_must_not_change_the_right_answer(left, checked, wirings):
    script = script_of(Step("socket()", "peer", "@peer1"), claim=(left, "==", "0"))
    stand_ins = shrink.stand_ins(script, checked=checked, plain_nic=True)
    assert [each.wiring for each in stand_ins] == wirings
