"""Make a script shorter, for as long as it fails for the same reason.

That it still fails is not enough. Without the release of a hold, say, a program misses its
notification on every kernel. So a call of the test's own goes only if a sound kernel still passes,
or if the check holds for any program.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator

from zcbed.export.script import Command, Script, Step, Wiring

Judge = Callable[[Script], bool]
"""Whether a script is as good as the first."""

_ABOUT_BYTES = r"byte_received|\.data\["
_ABOUT_COPIES = rf"ee_code|\.usage|{_ABOUT_BYTES}"
_LARGEST_ROUND = 16


def stand_ins(script: Script, *, checked: bool, plain_nic: bool) -> Iterator[Script]:
    """With a dummy device or a veth pair for the NIC. With `checked`, a sound kernel is asked."""
    free = checked or script.check.universal
    if not script.needs_nics or not (free or plain_nic):
        return
    # A dummy frees a packet as a NIC does, but has no peer. Behind a veth, the peer gets a copy.
    if not any("accept(" in step.text for step in script.steps):
        peers = [step for step in script.steps if _namespace(step) == "peer"]
        if alone := script.without(peers):
            yield _wired(alone, "dummy")
    if free or not _checks(script, _ABOUT_COPIES):
        yield _wired(script, "veth")


def shrunk(script: Script, judge: Judge, *, checked: bool) -> Script:
    if checked or not _checks(script, _ABOUT_BYTES):
        payloads = [step for step in script.steps if step.role == "payload"]
        script = _dropping(script, [payloads], judge)
    if not (checked or script.check.universal):
        return script
    for role in ("action", "setup"):
        size = max(len(_droppable(script, role)) // _LARGEST_ROUND, 1)
        while size:
            steps = _droppable(script, role)[::-1]
            groups = [steps[start : start + size] for start in range(0, len(steps), size)]
            script, size = _dropping(script, groups, judge), size // 2
    return script


def _droppable(script: Script, role: str) -> list[Step]:
    """A wait stays, or the program would pass and fail by chance. So do the sysctls."""
    steps = (step for step in script.steps if step.role == role and not step.inert)
    return [step for step in steps if not step.needed_by and " sysctl " not in step.text]


def _dropping(script: Script, groups: list[list[Step]], judge: Judge) -> Script:
    for group in groups:
        shorter = script.without(group)
        if shorter and len(shorter.steps) < len(script.steps) and judge(shorter):
            script = shorter
    return script


def _checks(script: Script, pattern: str) -> bool:
    return any(re.search(pattern, str(claim)) for claim in script.check.claims)


def _wired(script: Script, wiring: Wiring) -> Script:
    return dataclasses.replace(script, wiring=wiring)


def _namespace(step: Step) -> str | None:
    return step.code.namespace if isinstance(step.code, Command) else step.namespace
