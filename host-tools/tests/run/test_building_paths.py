"""A path is built whatever the kernel has learnt from packets that arrived meanwhile."""

import re
from pathlib import Path

from commands import CHECKOUT, outcomes, zcbed

STATIC = re.compile(r'(?m)^ *"ip neighbou?r \w+ (\S+) lladdr \S+ dev (\w+)",\n')
LEARNT_FIRST = r'"ip neighbor replace \1 dev \2 nud incomplete",\n\g<0>'


def test_a_neighbour_that_is_being_resolved_gives_way():
    """A late MLD report from the sender's end of a tunnel makes the peer look for it."""
    texts = {
        file.name: STATIC.sub(LEARNT_FIRST, text)
        for file in (CHECKOUT / "topologies").glob("*.toml")
        if STATIC.search(text := file.read_text())
    }
    assert "vxlan.toml" in texts
    for name, text in texts.items():
        Path(f"early-{name}").write_text(text)

    topologies = (f"--topology=./early-{name}" for name in texts)
    test = ("paths/test_copied_flag.py", "-k", "udp-ipv4-one")
    zcbed("run", *topologies, "--out", "out", *test)
    assert list(outcomes("out").values()) == ["pass"] * len(texts)
