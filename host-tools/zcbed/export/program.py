"""Write a script as repro.c."""

import functools
import re
import textwrap
from collections import Counter
from collections.abc import Iterator

from zcbed.export.literals import comment, string
from zcbed.export.script import VARIABLE, Command, Script
from zcbed.export.subject import Subject
from zcbed.resources import data_path

_WIDTH = 100
_NOT_CODE = re.compile(r'"(\\.|[^"\\])*"|/\*.*?\*/', re.DOTALL)
_DEFINED = re.compile(
    r"(?m)^(?:#define (\w+)|static [^(\[]*?(\w+)[(\[]|struct (\w+) \{|enum \{ (\w+))"
)


def _words(code: str) -> set[str]:
    return set(re.findall(r"\w+", _NOT_CODE.sub("", code)))


@functools.cache
def _helpers() -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """The headers with their patterns, and the definitions with their names."""
    head, body = data_path("vm/export/helpers.c").read_text().split("\n\n", 1)
    definitions = re.split(r"\n\n(?=\S)", body.strip())
    names = ["".join(filter(None, _DEFINED.findall(text)[0])) for text in definitions]
    return re.findall(r"(#include \S+)\s+/\* (.*) \*/", head), list(
        zip(names, definitions, strict=True)
    )


def program(script: Script, subject: Subject) -> str:
    body = "\n".join(map(_wrapped, _named([*_statements(script), "", *_check(script, subject)])))
    parts = [f"int main(void)\n{{\n{body}\n}}"]
    headers, definitions = _helpers()
    words = _words(parts[0])
    for name, text in reversed(definitions):
        if name in words:
            parts.insert(0, text)
            words |= _words(text)
    includes = [line for line, users in headers if any(re.fullmatch(users, w) for w in words)]
    about = [subject.promise, f"Fails on Linux {subject.release}. From zcbed's {subject.test}."]
    paragraphs = (
        textwrap.wrap(comment(text), 77, break_long_words=False, break_on_hyphens=False)
        for text in about
        if text
    )
    lines = "\n *\n".join("\n".join(f" * {line}" for line in each) for each in paragraphs)
    top = f"// SPDX-License-Identifier: GPL-2.0-only\n/*\n{lines}\n */\n#define _GNU_SOURCE"
    return "\n\n".join(["\n".join([top, *includes]), *parts]) + "\n"


def _statements(script: Script) -> Iterator[str]:
    steps, namespace = (
        [step for step in script.steps if step.role != "setup"],
        script.first_namespace,
    )
    used = script.checked.union(*(step.uses for step in steps))
    for step in steps:
        if step.namespace not in (None, namespace):
            namespace = step.namespace or namespace
            yield from ("", f"enter_netns({string(namespace)});")
        if isinstance(step.code, Command):
            yield f"sh({string(str(step.code))});"
        elif step.variable in used:
            yield f"{step.type} {step.variable} = {step.code};".replace("* @", "*@", 1)
        else:
            yield f"{step.otherwise or step.code};"


def _check(script: Script, subject: Subject) -> list[str]:
    claims = script.check.claims
    condition = " || ".join(map(str, claims))
    wanted = " or ".join(map(str, claims))
    # The names of variables go into this literal, so it must keep their marks.
    expected = string(wanted.replace("@", "\0").replace("%", "%%")).replace("\\000", "@")
    text = subject.complaint.replace("%", "%%").replace("\0", " ")
    complaint = string(f"{text}\n") if text else ""
    got = f"({left})" if re.search(r" [-+*/%>]", left := claims[0].left) else left
    message = f'{complaint} "expected {expected[1:-1]}, got %ld"'.strip()
    return [
        f"if (!eventually({condition}))" if script.repeated else f"if (!({condition}))",
        f"\terrx(KSFT_FAIL, {message}, (long){got});",
        "return KSFT_PASS;",
    ]


def _named(lines: list[str]) -> list[str]:
    """A variable is numbered only if another has the same stem."""
    variables = list(dict.fromkeys(found[0] for found in VARIABLE.finditer("\n".join(lines))))
    stems = [VARIABLE.sub(r"\1", variable) for variable in variables]
    taken = _words(VARIABLE.sub("", "\n".join(lines)))
    seen, names = Counter[str](), {}
    for variable, stem in zip(variables, stems, strict=True):
        seen[stem] += 1
        alone = stems.count(stem) == 1 and stem not in taken
        names[variable] = stem if alone else f"{stem}{seen[stem]}"
    return [VARIABLE.sub(lambda found: names[found[0]], line) for line in lines]


def _wrapped(line: str) -> str:
    """Break after commas and between literals, as deep in no bracket as possible."""
    indent = "\t" * (1 + len(line) - len(line.lstrip("\t")))
    lines, rest = [], indent + line.lstrip("\t")
    while len(rest.expandtabs()) > _WIDTH:
        masked = _NOT_CODE.sub(lambda found: '"' * len(found[0]), rest)
        gaps = [found.start() for found in re.finditer(r'(?<=[,"{]) |(?<=&&|\|\|) ', masked)]
        fitting = [gap for gap in gaps if len(rest[:gap].expandtabs()) <= _WIDTH] or gaps[:1]
        if not fitting:
            break
        depth = functools.partial(_depth, masked)
        cut = min(reversed([gap for gap in fitting if gap >= fitting[-1] // 2]), key=depth)
        lines.append(rest[:cut])
        rest = f"{indent}\t{rest[cut + 1 :]}"
    return "\n".join([*lines, rest.rstrip()])


def _depth(code: str, position: int) -> int:
    return sum((char in "({") - (char in ")}") for char in code[:position])
