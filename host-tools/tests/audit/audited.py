"""Building the programs in senders/, and judging them in a guest that is already up."""

import contextlib
import subprocess
from pathlib import Path

from zcbed.audit.auditor import Auditor, audit_machine
from zcbed.audit.program import Program
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve
from zcbed.net.lab import Lab, checked_machine
from zcbed.net.topology import load_topology
from zcbed.options import SuiteOptions
from zcbed.report.text import describe_failure

SENDERS = Path(__file__).with_name("senders")
SINK = ("{address}", "{port}")


def build(directory, name, *flags, fixed=False, compiler="gcc"):
    program = directory / f"{name}-{'fixed' if fixed else 'faulty'}"
    options = ["-std=gnu2x", "-g", "-O2", "-Wall", "-Wextra", "-Werror", f"-DFIXED={int(fixed)}"]
    source = SENDERS / f"{name}.c"
    subprocess.run([compiler, *options, "-pthread", *flags, "-o", program, source], check=True)
    return program


@contextlib.contextmanager
def auditing(kernel="debian:6.12", topology="virtio", arch=None):
    """Gives a function from a command to its Audit."""
    loaded, spec = load_topology(topology), audit_machine(checked_machine(SuiteOptions()))
    with Lab(resolve(KernelRequest(kernel, arch=arch), print), spec, [loaded]) as lab:
        auditor = Auditor(lab, loaded)
        yield lambda *argv, **options: Audit(auditor, Program(tuple(map(str, argv)), **options))


class Audit:
    def __init__(self, auditor, program):
        self.results, self.notes = {}, []
        for entry in auditor.audit(program):
            result = entry.result
            condition = result.id.partition(f"[{result.topology}-")[2].removesuffix("]")
            self.results[condition] = result
            self.notes += entry.notes
            print(result.id, result.outcome, result.seconds, *entry.notes, sep="; ")
            if result.findings:
                print(describe_failure(result))

    @property
    def outcomes(self):
        return {result.outcome for result in self.results.values()}

    def findings(self, condition):
        return self.results[condition].every_finding()
