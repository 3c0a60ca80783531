"""System call numbers, from the headers that the agent is compiled against."""

import functools
import json
import re
from pathlib import Path

from zcbed.kernel.arch import Architecture
from zcbed.resources import cached, digest
from zcbed.tools import find_tool, run_tool

NATIVE_CALLS = (
    "nothing",
    "fork_worker",
    "spawn",
    "fill",
    "unmap",
    "flood",
    "relay",
    "accept_queued",
    "bench",
    "exchange",
    "stream",
    "i386_call",
    "partner",
    "race",
    "read_errors",
    "publish",
)
"""The agent's own calls, in the order of its table."""


@functools.cache
def call_numbers(arch: Architecture) -> dict[str, int]:
    compiler = find_tool(arch.tool("gcc"))

    def extract(directory: Path) -> None:
        macros = run_tool([compiler, "-dM", "-E", "-"], stdin="#include <asm/unistd.h>")
        found = re.findall(r"#define __NR(?:3264)?_(\w+) (\d+)\n", macros)
        numbers = {name: int(number) for name, number in found}
        (directory / "numbers.json").write_text(json.dumps(numbers))

    entry = cached("agents", digest(arch.name, str(compiler.stat().st_mtime)), extract)
    numbers: dict[str, int] = json.loads((entry / "numbers.json").read_text())
    return numbers | {name: -1 - index for index, name in enumerate(NATIVE_CALLS)}
