"""A survey as a table."""

import itertools

from zcbed.explain.survey import Send, Survey

_HEADINGS = ("", "send", "bytes", "ee_code", "rewrite", "payload copied in")
LEGEND = """\
rewrite: which bytes the peer got, when the buffer was overwritten with the packet in the qdisc
!  ee_code says zerocopy, but the payload was copied
?  the probes do not account for what the peer got, or for ee_code"""


def describe_survey(survey: Survey, *, stacks: bool = False) -> str:
    lines = [f"{survey.topology}: {survey.description}"]
    if survey.missing:
        return f"{lines[0]}\n  not traced: {survey.missing}"
    rows: list[tuple[tuple[str, ...], list[str]]] = [(_HEADINGS, [])]
    for send in survey.sends:
        rows.append((_cells(send), send.first_copy.stack if stacks and send.first_copy else []))
    widths = [max(map(len, column)) for column in zip(*(cells for cells, _ in rows), strict=True)]
    for cells, stack in rows:
        padded = itertools.starmap(str.ljust, zip(cells, [1, *widths[1:]], strict=True))
        lines += ["  ".join(padded).rstrip(), *(f"       {frame}" for frame in stack)]
    return "\n".join(lines)


def _cells(send: Send) -> tuple[str, ...]:
    what = (f"{send.protocol} {send.family}, {send.shape}", str(send.size))
    if send.refused:
        return ("", *what, "-", "-", f"- (the send fails with {send.refused})")
    shared = send.pinned and send.ee_code == "zerocopy" and send.peer_got == "new"
    explained = send.witness_agrees and (send.first_copy or shared)
    flag = "!" if send.unreported_copy and explained else "" if explained else "?"
    where = send.first_copy or ("- (not copied)" if shared else "unknown: no probe saw a copy")
    return (flag, *what, str(send.ee_code), str(send.peer_got), str(where))
