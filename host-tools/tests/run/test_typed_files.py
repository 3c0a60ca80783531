"""Topologies and known faults, as people type them and editors save them."""

import contextlib
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from zcbed.errors import ZcbedError
from zcbed.net.topology import TopologyFile, load_topologies, load_topology
from zcbed.report.known_faults import FaultFile
from zcbed.resources import data_path
from zcbed.schema import load_toml

SHIPPED = [(file, TopologyFile) for file in sorted(data_path("topologies").rglob("*.toml"))]
SHIPPED += [
    (file, FaultFile) for file in sorted(data_path("guest-tests").rglob("known-faults.toml"))
]
MINIMAL = 'description = "x"\n[nic]\n[[expect]]\nresult = "zerocopy"\nreason = "x"\n'
_KEY, _TABLE = r"(?m)^(\w+) = ", r"(?m)^\[\[?\w+\]\]?$"
HABITS = {
    "capitalised keys": lambda text: re.sub(_KEY, lambda key: key[0].capitalize(), text),
    "shouted tables": lambda text: re.sub(_TABLE, lambda table: table[0].upper(), text),
    "shouted values": lambda text: re.sub(
        r'= "(tcp|udp|ipv4|ipv6|copied|zerocopy)"', lambda value: value[0].upper(), text
    ),
    "dashes in keys": lambda text: re.sub(_KEY, lambda key: key[0].replace("_", "-"), text),
    "no version": lambda text: re.sub(r"(?im)^version = 1$", "", text),
    "blank lines": lambda text: "\n\n" + re.sub(_TABLE, r"\n \n\g<0>  # naïve\n", text),
    "indented": lambda text: re.sub(_KEY, r"\t\1   =", text),
    "no final newline": str.rstrip,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "BOM": lambda text: "\ufeff" + text,
}
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def load(content, model=TopologyFile):
    Path("typed.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_toml(Path("typed.toml"), model)


@seeded
@given(st.sampled_from(SHIPPED), st.sets(st.sampled_from(list(HABITS))))
def test_habits_change_nothing(shipped, habits):
    file, model = shipped
    text = file.read_text()
    for name in (name for name in HABITS if name in habits):
        text = HABITS[name](text)
    assert load(text, model) == load_toml(file, model)


@seeded
@given(st.sampled_from(SHIPPED), st.data())
def test_any_value_anywhere_is_read_or_refused_in_one_line(shipped, data):
    file, model = shipped
    text = file.read_text()
    line = data.draw(st.sampled_from(list(re.finditer(r"(?m)^\w+ = (.*)$", text))))
    values = [
        "-1",
        "5.10",
        "true",
        '""',
        "'\"'",
        "[]",
        "[[1]]",
        "{}",
        "{ a = 1 }",
        "2020-01-01",
        "",
    ]
    try:
        load(text[: line.start(1)] + data.draw(st.sampled_from(values)) + text[line.end() :], model)
    except ZcbedError as error:
        assert re.fullmatch(r"typed\.toml: .+", str(error))


@seeded
@given(st.sampled_from(SHIPPED), st.data())
def test_damage_raises_only_a_refusal(shipped, data):
    file, model = shipped
    content = file.read_bytes()
    start = data.draw(st.integers(0, len(content)))
    end = data.draw(st.integers(start, len(content)))
    with contextlib.suppress(ZcbedError):
        assert isinstance(
            load(content[:start] + data.draw(st.binary()) + content[end:], model), model
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MINIMAL.encode("utf-16"), "not UTF-8"),
        (MINIMAL.replace('"', "“"), "not valid TOML: .*line 1"),
        (MINIMAL.replace("zerocopy", "zero-copy"), "expect #1.result: .*'zerocopy'.*'zero-copy'"),
        (MINIMAL + 'protocol = "tcp"\n', r"no \[\[expect\]\] covers udp over ipv4"),
        (MINIMAL + 'Reason = "y"\n', "expect #1: the key 'reason' is given twice"),
        (MINIMAL.replace("[[expect]]", "[expect]"), r"expect: should be a list.*\[\[name\]\]"),
        (MINIMAL.replace("[nic]", "[[nic]]"), "nic: should be a table"),
        ("", "description: Field required"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=range(9),
)
def test_mistake_is_named(content, message):
    with pytest.raises(ZcbedError, match=f"^typed.toml: {message}"):
        load(content)


def test_topology_names_in_any_case_and_files_with_any_name():
    assert list(load_topologies([" VirtIO ", "virtio"])) == ["virtio"]
    Path("my nic [2].TOML").write_text(MINIMAL)
    assert load_topology("my nic [2].TOML").name == "my_nic_2_"
    Path("veth.toml").write_text(MINIMAL)
    with pytest.raises(ZcbedError, match="have the same name"):
        load_topologies(["veth", "veth.toml"])
