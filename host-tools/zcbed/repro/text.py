"""A scenario's report as a timeline."""

from zcbed.repro.model import CaseResult, Report


def describe_report(report: Report) -> str:
    lines = [
        f"{report.scenario}: {report.summary}",
        f"Linux {report.kernel}, {report.topology}, {report.family}",
        *(f"with {patch}" for patch in report.patches),
    ]
    width = max(len(step.point) for case in report.cases for step in case.steps)
    for number, case in enumerate(report.cases, 1):
        lines += ["", f"{number}. {case.role}: {case.title}"]
        lines += (f"   {step.point:{width}}  {step.text}" for step in case.steps)
        lines.append(f"   => {_verdict(case)}")
    return "\n".join([*lines, "", f"{report.scenario}: {report.outcome}"])


def _verdict(case: CaseResult) -> str:
    if case.role == "experiment":
        cause = f": {case.prevented_by}" if case.prevented_by else ""
        return "reproduced" if case.effect else f"not reproduced{cause}"
    effect = "the effect shows" if case.effect else "no effect"
    return f"CONTROL FAILED: {effect}" if case.failed_control else f"{effect}, as it must be"
