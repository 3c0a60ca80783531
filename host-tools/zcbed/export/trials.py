"""Run an exported program in a guest."""

import contextlib
import dataclasses
import functools
import re
import shlex
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.export.program import program
from zcbed.export.runner import runner
from zcbed.export.script import Script
from zcbed.export.subject import Subject
from zcbed.guest.boot import run_without_agent
from zcbed.guest.channel import GuestLost
from zcbed.guest.guest import KernelBug
from zcbed.machine.fabric import Fabric, Nic
from zcbed.machine.features import FEATURE_MODULES
from zcbed.machine.root import MODULES
from zcbed.machine.splats import find_splat, find_splats, last_lines, signature
from zcbed.machine.virtme import MOUNT_OPTIONS, ROOT_TAG, export_read_only
from zcbed.net import nic as nics
from zcbed.net.lab import Lab
from zcbed.tools import run_tool

PASS, FAIL = 0, 1
_HASTE = "-DPATIENCE_MS=500"
_SECONDS, _SECONDS_IN_HASTE = 120, 10
_TAG, _LAST_WORD = "zcbed.export", "run.sh exited with"
# BusyBox's shell would take its own `ip` and `tc`.
_REAL_SHELL = "ln -sf bash /bin/sh"
_MOUNT = f"mount -t 9p -o ro,{MOUNT_OPTIONS},cache=loose"


@dataclass(frozen=True)
class Ending:
    status: int | None
    """That of run.sh, unless the guest did not live to tell."""
    output: str
    reports: frozenset[str] = frozenset()
    """The signature of each that the kernel logged."""

    @property
    def passed(self) -> bool:
        return self.status == PASS and not self.reports

    @property
    def symptom(self) -> object:
        """Equal for two programs that fail in the same way. Their variables have other names."""
        got = re.search(r"got (-?\d+)$", self.output, re.MULTILINE)
        if self.status not in (FAIL, None):
            return None
        return self.reports or (got and got[1])


def _reports(log: str | None) -> frozenset[str]:
    return frozenset(map(signature, find_splats(log or "")[:1]))


class Bench:
    """One kernel, on which to try a program after another."""

    def __init__(self, lab: Lab, subject: Subject, scratch: Path) -> None:
        self.lab = lab
        self._subject = subject
        self._directory = scratch
        self.boots = 0
        lab.after_boot.append(self._prepare)

    def start(self, script: Script, *, hasty: bool = False) -> Callable[[], Ending]:
        """Call the result to wait for the end."""
        self._build(script, *([_HASTE] if hasty else []))
        guest = self.lab.guest(self._subject.boot_arguments)
        used = self._nics(guest.fabric, script)
        for nic in used:
            nics.bind(guest, nic)
        guest.agent.submit("unlinkat", 0, "/tmp/repro", 0).status()  # One that hangs keeps it busy.
        for name in ("repro", "run.sh"):
            guest.write(f"/tmp/{name}", (self._directory / name).read_bytes())
        guest.agent.post("fchmodat", 0, "/tmp/repro", 0o755)
        seconds = (_SECONDS_IN_HASTE if hasty else _SECONDS) * self.lab.patience.factor
        variables = ["REPRO=/tmp/repro", f"TIMEOUT={seconds:.0f}"]
        words = ["env", *variables, "/bin/sh", "/tmp/run.sh", "eth0", "eth1"]
        command = guest.initial_namespace.start(*words)

        def ending() -> Ending:
            log = None
            try:
                with contextlib.suppress(GuestLost):
                    command.wait(check=False, seconds=seconds + guest.patience.hang_seconds)
                    for nic in used:
                        nics.unbind(guest, nic)
                guest.check_health()
            except KernelBug as bug:
                self.lab.discard_guest()
                log = bug.log
            output = (command.stdout + command.stderr).decode(errors="replace")
            return Ending(command.status, output or log or "", _reports(log))

        return ending

    def prove(self, script: Script) -> Ending:
        """In a new guest, which has no agent."""
        self._build(script)
        lab = self.lab
        spec = dataclasses.replace(
            lab.spec,
            accel=lab.accel or "tcg",
            boot_arguments=(*lab.spec.boot_arguments, *self._subject.boot_arguments),
            qemu_arguments=tuple(export_read_only(self._directory, _TAG)),
        )

        def init(fabric: Fabric) -> str:
            (self._directory / "proof.sh").write_text(self._proof(fabric, script))
            return f"{_MOUNT} {_TAG} /host; sh /host/proof.sh"

        console = run_without_agent(
            lab.kernel, spec, init, _LAST_WORD, 10 * lab.patience.hang_seconds
        )
        _, began, output = console.partition("KTAP version")
        if not began:
            raise ZcbedError(f"run.sh did not start; the console ends with:\n{last_lines(console)}")
        status = re.search(rf"{_LAST_WORD} (\d+)", output)
        reports = _reports(find_splat(output))
        if not status:
            return Ending(None, began + output, reports)
        own = re.sub(r"(?m)^\[ *\d+\.\d+\].*\n", "", output[: status.start()])
        return Ending(int(status[1]), began + own, reports)

    def _prepare(self) -> None:
        self.boots += 1
        guest = self.lab.current_guest
        assert guest
        guest.run("sh", "-c", _REAL_SHELL)
        if self._subject.nic:
            nics.prepare_nics(guest)

    def _nics(self, fabric: Fabric, script: Script) -> list[Nic]:
        nic = self._subject.nic
        return [fabric.sender(nic.hardware), fabric.peer] if nic and script.needs_nics else []

    def _proof(self, fabric: Fabric, script: Script) -> str:
        lines = [
            "exec > /dev/console 2>&1",
            f"{_MOUNT} {ROOT_TAG} /mnt && mount --bind /mnt/{MODULES} /{MODULES}",
            _REAL_SHELL,
        ]
        names = []
        for nic in self._nics(fabric, script):
            fabric.plug(nic, True)
            lines.append(f"modprobe {FEATURE_MODULES[nic.model.chip.driver_feature]}")
            device = shlex.quote(f"/sys/bus/pci/devices/{nic.pci_address}")
            names.append(f"$(ls {device}/net {device}/virtio*/net 2>/dev/null | grep ^eth)")
        lines.append(f"REPRO=/host/repro /bin/sh /host/run.sh {' '.join(names)}")
        return "\n".join([*lines, f"echo {_LAST_WORD} $?", ""])

    def _build(self, script: Script, *flags: str) -> None:
        directory = self._directory
        directory.mkdir(exist_ok=True)
        source = program(script, self._subject)
        (directory / "repro.c").write_text(source)
        (directory / "run.sh").write_text(runner(script, self._subject))
        compiler = self.lab.kernel.architecture.tool("gcc")
        (directory / "repro").write_bytes(_compiled(source, compiler, *flags))
        (directory / "repro").chmod(0o755)


@functools.lru_cache(maxsize=1)
def _compiled(source: str, compiler: str, *flags: str) -> bytes:
    """Once for the faulty and the sound kernel."""
    options = ("-O2", "-Wall", "-Wextra", "-Werror", "-static", "-pthread", "-s", *flags)
    with tempfile.TemporaryDirectory() as scratch:
        run_tool(
            [compiler, *options, "-o", "repro", "-x", "c", "-"], stdin=source, cwd=Path(scratch)
        )
        return Path(scratch, "repro").read_bytes()
