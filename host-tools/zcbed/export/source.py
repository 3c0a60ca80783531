"""Write a script as repro.c and run.sh."""

import functools
import itertools
import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import jinja2

from zcbed.export.literals import comment, string
from zcbed.export.script import HOST, VARIABLE, Command, Script, Step
from zcbed.net.topology import NicSettings, Topology
from zcbed.resources import data_path

_WIDTH = 100
_BATCH_TOOLS = ("ip", "tc", "bridge")
_NOT_CODE = re.compile(r'"(\\.|[^"\\])*"|/\*.*?\*/', re.DOTALL)
_DEFINED = re.compile(
    r"(?m)^(?:#define (\w+)|static [^(\[]*?(\w+)[(\[]|struct (\w+) \{|enum \{ (\w+))"
)
_NIC_NAMES = ("$1", "$2")


@dataclass(frozen=True)
class Subject:
    """What the two files say besides the script."""

    test: str
    promise: str
    complaint: str
    release: str
    boot_arguments: tuple[str, ...]
    modules: tuple[str, ...]
    namespaces: tuple[str, ...]
    topology: Topology | None

    @property
    def nic(self) -> NicSettings | None:
        return self.topology.file.nic if self.topology else None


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
        textwrap.wrap(comment(text), 77, break_long_words=False) for text in about if text
    )
    lines = "\n *\n".join("\n".join(f" * {line}" for line in each) for each in paragraphs)
    top = f"// SPDX-License-Identifier: GPL-2.0-only\n/*\n{lines}\n */\n#define _GNU_SOURCE"
    return "\n\n".join(["\n".join([top, *includes]), *parts]) + "\n"


def _own_steps(script: Script) -> list[Step]:
    return [step for step in script.steps if step.role != "setup"]


def _first_namespace(script: Script) -> str:
    return next((step.namespace for step in _own_steps(script) if step.namespace), HOST)


def _statements(script: Script) -> Iterator[str]:
    steps, namespace = _own_steps(script), _first_namespace(script)
    used = script.checked.union(*(step.uses for step in steps))
    for step in steps:
        if step.namespace not in (None, namespace):
            namespace = step.namespace or namespace
            yield from ("", f"enter_netns({string(namespace)});")
        if isinstance(step.code, Command):
            yield f"sh({string(_shell(step.code))});"
        elif step.variable in used:
            yield f"{step.type}{'' if step.type.endswith('*') else ' '}{step.variable} = {step.code};"
        else:
            yield f"{step.otherwise or step.code};"


def _check(script: Script, subject: Subject) -> list[str]:
    claims = script.check.claims
    condition = " || ".join(map(str, claims))
    wanted = " or ".join(f"{claim.left} {claim.operator} {claim.right}" for claim in claims)
    # The names of variables go into this literal, so it must keep their marks.
    expected = string(wanted.replace("@", "\0").replace("%", "%%")).replace("\\000", "@")
    complaint = string(f"{subject.complaint.replace('%', '%%')}\n") if subject.complaint else ""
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
    helpers = {name for name, _ in _helpers()[1]} | _words(VARIABLE.sub("", "\n".join(lines)))
    seen, names = Counter[str](), {}
    for variable, stem in zip(variables, stems, strict=True):
        seen[stem] += 1
        alone = stems.count(stem) == 1 and stem not in helpers and stem in _SAFE_STEMS
        names[variable] = stem if alone else f"{stem}{seen[stem]}"
    return [VARIABLE.sub(lambda found: names[found[0]], line) for line in lines]


_SAFE_STEMS = {
    *("sender", "peer", "sock", "accepted", "buf", "ret", "res", "ring", "queue", "frame"),
    *("vhost_net", "wire", "tap", "macvtap", "kmsg", "sockets", "pages", "held", "event", "call"),
}
"""A namespace, and so a socket, could be named `int`."""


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


def _shell(command: Command) -> str:
    tool, *rest = command.words
    inside = [tool, "-n", command.namespace, *rest]
    if tool not in _BATCH_TOOLS:
        inside = ["ip", "netns", "exec", command.namespace, *command.words]
    feed = f"printf %s {shlex.quote(command.stdin)} | " if command.stdin else ""
    return feed + shlex.join(inside)


def _setup(script: Script) -> Iterator[str]:
    """In few processes, since an emulated CPU is slow to start one."""

    def batch(command: Command) -> object:
        plain = all(shlex.quote(word) == word for word in command.words) and not command.stdin
        batched = plain and command.words[0] in (*_BATCH_TOOLS, "sysctl")
        return (command.namespace, command.words[0]) if batched else object()

    commands = [s.code for s in script.steps if s.role == "setup" and isinstance(s.code, Command)]
    for _, members in itertools.groupby(commands, batch):
        first, *others = group = list(members)
        namespace = shlex.quote(first.namespace)
        if not others:
            yield _shell(first)
        elif first.words[0] == "sysctl":
            yield f"ip netns exec {namespace} sysctl -qw \\"
            yield " \\\n\t".join(f"\t{command.words[-1]}" for command in group)
        else:
            yield f"{first.words[0]} -n {namespace} -batch - <<-END"
            yield from (f"\t{' '.join(command.words[1:])}" for command in group)
            yield "END"


def _wiring(script: Script) -> tuple[list[str], list[str]]:
    """The commands that give each end its eth0, and those that give a NIC back."""
    if script.nic_namespace is None:
        return [], []
    ends = list(zip(_NIC_NAMES, (script.nic_namespace, "peer"), strict=True))
    if script.wiring == "dummy":
        return [f"ip -n {script.nic_namespace} link add eth0 type dummy"], []
    if script.wiring == "veth":
        return [
            f"ip -n {script.nic_namespace} link add eth0 type veth peer name eth0 netns peer"
        ], []
    return (
        [f'ip link set dev "{nic}" netns {end} name eth0' for nic, end in ends],
        [f'ip -n {end} link set dev eth0 down netns $$ name "{nic}"' for nic, end in ends],
    )


def runner(script: Script, subject: Subject) -> str:
    wiring, teardown = _wiring(script)
    setup = [*wiring, *_setup(script)]
    if teardown:
        for end in (script.nic_namespace, "peer"):
            setup.append(
                f"timeout 20 /bin/sh -c 'until ip -n {end} link show eth0 | grep -q \"state UP\"; do :; done'"
            )
    own = _first_namespace(script)
    named = {own, *(step.namespace for step in script.steps)}
    words = {*re.findall(r"[^\s'\"]+", "\n".join([*setup, *_statements(script)]))}
    namespaces = [n for n in dict.fromkeys([HOST, *subject.namespaces]) if n in named | words]
    made = [f"ip netns add {shlex.quote(name)}" for name in namespaces]
    if not any(" lo up" in line for line in setup) or own != "sender":
        made.append(f"ip -n {shlex.quote(own)} link set lo up")
    parameters = (re.fullmatch(r"(\w+)\.(\w+)=(\S+)", word) for word in subject.boot_arguments)
    stand_in = [script.wiring] if wiring and not teardown else []
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quote"] = shlex.quote
    return environment.from_string(data_path("vm/export/run.sh").read_text()).render(
        name=re.sub(r"[^\w.\[\]-]+", "_", subject.test.rpartition("::")[2], flags=re.ASCII),
        nics=subject.nic.hardware.chip.name if subject.nic and teardown else None,
        parameters=[found.groups() for found in parameters if found],
        modules=[*subject.modules, *stand_in],
        setup=[*made, *setup],
        teardown=teardown,
        namespace=own,
    )
