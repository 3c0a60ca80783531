"""Reading the TOML files that users write, and the JSON files that zcbed stored."""

import difflib
import functools
import io
import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic
from packaging.specifiers import SpecifierSet

from zcbed.errors import ZcbedError

SIZE_LIMIT = 1 << 20
_CLAUSE = re.compile(r"(==|!=|[<>]=?)?\s*v?(\d+)\.(\d+)(?:(\.\d+)|\.[*xy])?", re.ASCII)
_RECORDS_LIMIT, _KEY_PARTS_LIMIT = 8_000_000, 100
# tomllib needs memory by the square of a key's parts.
_ENDLESS_KEY = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+)"""
    + f"{{{_KEY_PARTS_LIMIT}}}"
)
_IN_TOML_TERMS = {
    "tuple_type": "should be a list; a list of tables is written [[name]]",
    "model_type": "should be a table",
}


class Record(pydantic.BaseModel):
    """A part of a JSON file. Keys that a later release adds are ignored."""

    model_config = pydantic.ConfigDict(defer_build=True)


class Table(pydantic.BaseModel):
    """A TOML table. Keys may be in any case, and an unknown one is an error."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        checked = {}
        for key, value in table.items():
            name = key.lower().replace("-", "_")
            if name in checked:
                raise ValueError(f"the key '{name}' is given twice")
            if name not in cls.model_fields:
                nearest = difflib.get_close_matches(name, cls.model_fields, n=1)
                known = ", ".join(cls.model_fields)
                hint = f"did you mean '{nearest[0]}'?" if nearest else f"the keys are {known}"
                raise ValueError(f"unknown key '{key}'; {hint}")
            checked[name] = value
        return checked


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    if any(isinstance(item, float) for item in (value if isinstance(value, list) else [value])):
        raise ValueError("put a version in quotes: as a number, 5.10 is 5.1")
    return [value] if isinstance(value, str) else value


def _option_name(name: str) -> str:
    return name.strip().upper().removeprefix("CONFIG_")


def _first_version(version: int) -> int:
    if version != 1:
        raise ValueError(f"this zcbed reads version 1 of the format, not version {version}")
    return version


@functools.cache
def _specifiers(kernels: str) -> SpecifierSet:
    try:
        return SpecifierSet(",".join(_specifier(clause) for clause in kernels.split(",")))
    except ValueError:
        raise ValueError(f"'{kernels}' is not like '6.1', '6.1, <6.1.195' or '>=7.3'") from None


def _specifier(clause: str) -> str:
    """Two numbers name a whole stable series: 6.1.195 is `<=6.1`, and is not `>6.1`."""
    found = _CLAUSE.fullmatch(clause.strip().lower())
    if found is None:
        raise ValueError(clause)
    operator, major, minor, sublevel = found[1] or "==", found[2], int(found[3]), found[4]
    if sublevel:
        return f"{operator}{major}.{minor}{sublevel}"
    if operator in ("==", "!="):
        return f"{operator}{major}.{minor}.*"
    beyond = {"<=": "<", ">": ">="}
    return f"{beyond.get(operator, operator)}{major}.{minor + (operator in beyond)}"


def _checked_range(kernels: str) -> str:
    _specifiers(kernels)
    return kernels


AnyCase = pydantic.BeforeValidator(_lower)
OneOrMany = pydantic.BeforeValidator(_listed)
FirstVersion = Annotated[int, pydantic.AfterValidator(_first_version)]
KconfigOption = Annotated[str, pydantic.AfterValidator(_option_name)]
KernelRange = Annotated[str, pydantic.AfterValidator(_checked_range)]
Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]


def in_range(version: tuple[int, ...], *ranges: str) -> bool:
    """Whether a kernel is in any of the ranges, such as `6.1`, `6.1, <6.1.195` or `>=7.3`."""
    return any(".".join(map(str, version)) in _specifiers(kernels) for kernels in ranges)


TableT = TypeVar("TableT", bound=Table)


def load_toml(path: Path, model: type[TableT]) -> TableT:
    try:
        text = io.StringIO(_read(path, SIZE_LIMIT).decode("utf-8-sig"), None).read()
        if _ENDLESS_KEY.search(text):
            raise ZcbedError(f"{path}: a key has more than the limit of {_KEY_PARTS_LIMIT} parts")
        return model.model_validate(tomllib.loads(text))
    except UnicodeDecodeError as error:
        raise ZcbedError(f"{path}: not UTF-8 text, as TOML must be") from error
    except pydantic.ValidationError as error:
        raise ZcbedError(f"{path}: {describe(error)}") from error
    except (ValueError, RecursionError) as error:
        raise ZcbedError(f"{path}: not valid TOML: {str(error).partition(';')[0]}") from error


StoredT = TypeVar("StoredT")


def load_json(path: Path, newest: int, limit: int, parse: Callable[[Any], StoredT]) -> StoredT:
    """`newest` is the highest format version that this release reads."""
    content = _read(path, limit)
    if content.count(b"{") + content.count(b"[") > _RECORDS_LIMIT:
        raise ZcbedError(f"{path}: more than the limit of {_RECORDS_LIMIT:,} objects and lists")
    try:
        stored = json.loads(content)
        content.clear()
        version = stored.get("version") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > newest:
            raise ZcbedError(f"{path} has format version {version}; upgrade zcbed to read it")
        return parse(stored)
    except pydantic.ValidationError as error:
        raise ZcbedError(f"{path} is damaged: {describe(error)}") from error
    except (ValueError, RecursionError) as error:
        raise ZcbedError(f"{path} is damaged: {error}") from error


def _read(path: Path, limit: int) -> bytearray:
    content = bytearray()
    try:
        with path.open("rb") as file:  # A pipe or a device has no size to ask for.
            while len(content) <= limit and (chunk := file.read(1 << 20)):
                content += chunk
    except OSError as error:
        raise ZcbedError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > limit:
        raise ZcbedError(f"{path}: larger than the limit of {limit >> 20} MiB")
    return content


def describe(error: pydantic.ValidationError) -> str:
    first = error.errors()[0]
    where = "".join(
        f" #{part + 1}" if isinstance(part, int) else f".{part}" for part in first["loc"]
    )
    problem = _IN_TOML_TERMS.get(first["type"]) or first["msg"].removeprefix("Value error, ")
    if first["type"] == "literal_error":
        problem += f", not {first['input']!r}"
    return f"{where.lstrip('.')}: {problem}" if where else problem
