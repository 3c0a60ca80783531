"""Kernel configurations and fragments."""

import re
from collections.abc import Mapping
from pathlib import Path

from zcbed.errors import ZcbedError

MAX_FRAGMENT = 4 << 20

_SET = re.compile(r"^CONFIG_(\w+)=(.*?)\r?$", re.MULTILINE)
_UNSET = re.compile(r"#\s*CONFIG_(\w+)\s+is\s+not\s+set", re.IGNORECASE)
_SETTING = re.compile(r'CONFIG_(\w+)\s*=\s*(".*"|[\w-]+)\s*(#.*)?', re.IGNORECASE)


def parse_config(text: str) -> dict[str, str]:
    """Return the options that a .config sets, without `CONFIG_` and without quotes."""
    return {name: value.strip('"') for name, value in _SET.findall(text) if value != "n"}


def read_fragment(path: Path) -> dict[str, str]:
    """Return what a fragment asks for: values as .config spells them, and "n" for off."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_FRAGMENT + 1)
    except OSError as error:
        raise ZcbedError(f"cannot read the config fragment {path}: {error.strerror}") from error
    if len(text) > MAX_FRAGMENT:
        raise ZcbedError(
            f"{path} is larger than {MAX_FRAGMENT >> 20} MiB, the limit for a fragment"
        )
    options = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if unset := _UNSET.fullmatch(line):
            options[_option_name(unset[1])] = "n"
        elif setting := _SETTING.fullmatch(line):
            value = setting[2]
            options[_option_name(setting[1])] = value.lower() if len(value) == 1 else value
        elif line and not line.startswith("#"):
            raise ZcbedError(f"{path}:{number}: expected CONFIG_NAME=value, not {line[:60]!r}")
    return options


def format_options(options: Mapping[str, str]) -> str:
    return "".join(
        f"# CONFIG_{name} is not set\n" if value == "n" else f"CONFIG_{name}={value}\n"
        for name, value in options.items()
    )


def _option_name(typed: str) -> str:
    # A few real names have small letters, as in MT76x2E.
    return typed.upper() if typed.islower() else typed
