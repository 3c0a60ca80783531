"""Write a script's set-up as run.sh."""

import itertools
import re
import shlex
from collections.abc import Iterator

import jinja2

from zcbed.export.script import HOST, IPROUTE_TOOLS, Command, Script
from zcbed.export.subject import Subject
from zcbed.resources import data_path

_NICS = ("$1", "$2")


def runner(script: Script, subject: Subject) -> str:
    ends = (
        list(zip(_NICS, (script.nic_namespace, "peer"), strict=True)) if script.needs_nics else []
    )
    setup = [*_wiring(script), *_commands(script)]
    named = {script.first_namespace, *(step.namespace for step in script.steps)}
    named.update(re.findall(r"[^\s'\"]+", "\n".join([*setup, *(s.text for s in script.steps)])))
    parameters = (re.fullmatch(r"(\w+)\.(\w+)=(\S+)", word) for word in subject.boot_arguments)
    stand_in = [script.wiring] if script.wiring != "nic" else []
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quote"] = shlex.quote
    return environment.from_string(data_path("vm/export/run.sh").read_text()).render(
        name=re.sub(r"[^\w.\[\]-]+", "_", subject.test.partition("::")[2], flags=re.ASCII),
        nics=ends,
        model=subject.nic.hardware.chip.name if subject.nic else None,
        parameters=[found.groups() for found in parameters if found],
        modules=[*subject.modules, *stand_in],
        namespaces=[
            name
            for name in dict.fromkeys([HOST, *subject.namespaces])
            if name in named or name in (end for _, end in ends)
        ],
        setup=setup,
        namespace=script.first_namespace,
    )


def _wiring(script: Script) -> list[str]:
    kinds = {"dummy": "dummy", "veth": "veth peer name eth0 netns peer"}
    kind = kinds.get(script.wiring)
    return [f"ip -n {script.nic_namespace} link add eth0 type {kind}"] if kind else []


def _commands(script: Script) -> Iterator[str]:
    """In few processes, since an emulated CPU is slow to start one."""

    def batch(command: Command) -> object:
        plain = all(shlex.quote(word) == word for word in command.words) and not command.stdin
        batched = plain and command.words[0] in (*IPROUTE_TOOLS, "sysctl")
        return (command.namespace, command.words[0]) if batched else object()

    commands = [s.code for s in script.steps if s.role == "setup" and isinstance(s.code, Command)]
    for _, members in itertools.groupby(commands, batch):
        first, *others = group = list(members)
        namespace = shlex.quote(first.namespace)
        if not others:
            yield str(first)
        elif first.words[0] == "sysctl":
            yield f"ip netns exec {namespace} sysctl -qw \\"
            yield " \\\n\t".join(f"\t{command.words[-1]}" for command in group)
        else:
            yield f"{first.words[0]} -n {namespace} -batch - <<-END"
            yield from (f"\t{' '.join(command.words[1:])}" for command in group)
            yield "END"
