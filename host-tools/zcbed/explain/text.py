"""A survey as a table."""

import textwrap

from zcbed.explain.model import Send, Survey
from zcbed.report.text import aligned, printable

_HEADINGS = (" ", "send", "bytes", "ee_code", "rewrite", "payload copied in")
LEGEND = """\
rewrite: which bytes the peer got, when the buffer was overwritten with the packet in the qdisc
!  ee_code says zerocopy, but the payload was copied
?  the probes do not account for what the peer got, or for ee_code"""


def describe_survey(survey: Survey, *, stacks: bool = False) -> str:
    lines = [f"{survey.topology}: {survey.description}"]
    if survey.sends:
        lines += _table(survey.sends, stacks)
    if survey.missing:
        lines.append(f"   not traced: {survey.missing}")
    if survey.failure:
        lines.append(textwrap.indent(f"FAILED: {survey.failure}", "   "))
    return printable("\n".join(lines))


def _table(sends: list[Send], stacks: bool) -> list[str]:
    lines = []
    for line, send in zip(aligned([_HEADINGS, *map(_cells, sends)]), [None, *sends], strict=True):
        lines.append(line)
        if stacks and send and send.first_copy:
            lines += (f"       {frame}" for frame in send.first_copy.stack)
    return lines


def _cells(send: Send) -> tuple[str, ...]:
    what = (f"{send.protocol} {send.family}, {send.shape}", str(send.size))
    if send.refused:
        return ("", *what, "-", "-", f"- (the send fails with {send.refused})")
    flag = "?" if not send.explained else "!" if send.unreported_copy else ""
    where = "- (not copied)" if send.explained else "unknown: no probe saw a copy"
    return (flag, *what, str(send.ee_code), str(send.peer_got), str(send.first_copy or where))
