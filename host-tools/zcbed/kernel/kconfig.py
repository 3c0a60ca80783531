"""Kernel configurations and fragments."""

import re

_SET = re.compile(r"^CONFIG_(\w+)=(.*?)\r?$", re.MULTILINE)


def parse_config(text: str) -> dict[str, str]:
    """Return the options that a .config sets, without `CONFIG_` and without quotes."""
    return {name: value.strip('"') for name, value in _SET.findall(text) if value != "n"}
