"""KTAP, the format of the kernel's own test runners."""

from zcbed.report.model import Result, Run
from zcbed.report.text import describe_failure, printable


def ktap(run: Run) -> str:
    lines = ["KTAP version 1", f"1..{max(run.selected, len(run.tests))}"]
    lines += _comments(f"kernel: {run.kernel.release}", *run.notes)
    for number, result in enumerate(run.tests, 1):
        if result.outcome in ("fail", "error"):
            lines += _comments(describe_failure(result))
        status = "not ok" if result.outcome in ("fail", "error") else "ok"
        lines.append(f"{status} {number} {_one_line(result.id)}{_directive(result)}")
    return "\n".join(lines) + "\n"


def _directive(result: Result) -> str:
    return {
        "skip": f" # SKIP {_one_line(result.message)}",
        "known": f" # XFAIL {_one_line(result.known_fault or result.message)}",
        "error": " # ERROR",
    }.get(result.outcome, "")


def _one_line(text: str) -> str:
    return " ".join(printable(text).replace("#", "_").split())


def _comments(*texts: str) -> list[str]:
    return [f"# {line}" for text in texts for line in printable(text).splitlines()]
