"""Threads from a mailing list's archive, which b4 fetches."""

import functools
import re
import subprocess
from collections.abc import Iterator, Sequence
from email.utils import parseaddr
from urllib.parse import quote, unquote

from zcbed.errors import ZcbedError
from zcbed.kernel.mail import Mail, clean, mark_replies, read_mails
from zcbed.kernel.model import Progress
from zcbed.tools import find_tool

_URL = re.compile(r"(https?://[^/\s]+)([^?#\s]*)\S*", re.IGNORECASE)
# Without its brackets, an id with a slash would pass for a mistyped path, and the reverse.
_ID = re.compile(r"(?i:(?:message-)?id: ?)?(?:<([^\s<>]+@[^\s<>]+)>|([^\s<>/]+@[^\s<>/]+))")
_SECONDS = 120


def names_a_mail(argument: str) -> bool:
    return any(pattern.fullmatch(argument.strip()) for pattern in (_URL, _ID))


def posted_series(argument: str, note: Progress) -> list[Mail]:
    """The cover letter and patches of the posting that the named mail is in, or answers."""
    wanted, address = _locate(argument.strip())
    note(f"fetching the thread of {wanted}")
    thread = _fetch(wanted, address)
    named = next((mail for mail in thread if mail.id == wanted), None)
    posted = [mail for mail in thread if mail.is_cover or (mail.diff and not mail.is_reply)]
    anchor = next((mail for mail in _ancestry(named, thread) if mail in posted), None)
    if anchor is None and named and named.diff:  # "Try this", in answer to a report.
        anchor = named
    anchor = anchor or max(posted, key=lambda mail: mail.revision, default=None)
    chosen = [mail for mail in thread if anchor and _posted_together(mail, anchor)]
    if not any(mail.diff and not mail.is_cover for mail in chosen):
        raise ZcbedError(f"the thread of {wanted} holds no patch; name a mail that has a diff")
    for mail in thread:
        if mail.diff and mail not in chosen:
            note(f"leaving out the diff in {mail.subject!r} ({mail.id})")
    return chosen


def _locate(argument: str) -> tuple[str, str]:
    """The message id, and what to ask b4 for."""
    if found := _ID.fullmatch(argument):
        return (found[1] or found[2],) * 2
    url = _URL.fullmatch(argument)
    assert url, "it names a mail"
    parts = [unquote(part) for part in url[2].split("/") if part]
    at = next((index for index, part in enumerate(parts) if "@" in part), None)
    if at is None:
        raise ZcbedError(
            f"{argument} holds no message id; give the address of a patch or its cover letter"
        )
    # Only HOST/LIST/ID is an archive. For patchwork and short links, b4 asks the one that it knows.
    archive = f"{url[1]}/{parts[0]}/{quote(parts[at], safe='@')}"
    return parts[at], archive if at == 1 else parts[at]


@functools.cache  # All kernels of one verdict are made from the same mails.
def _fetch(wanted: str, address: str) -> list[Mail]:
    command = [str(find_tool("b4")), "mbox", "--no-cache", "--outdir", "-", "--", address]
    try:
        done = subprocess.run(command, input=b"", capture_output=True, timeout=_SECONDS)
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if not done.returncode:
            return mark_replies(read_mails(clean(done.stdout)))
    except subprocess.TimeoutExpired:
        reason = f"no answer in {_SECONDS} s"
    if re.search(r"is not known|\b404\b|No messages found", reason):
        raise ZcbedError(
            f"no such patch: {wanted} is no file, and the archive knows no such message id;"
            " check it, or wait a few minutes if the mail is new"
        )
    raise ZcbedError(
        f"b4 could not fetch {wanted}; check the network and git's b4.midmask, or save the thread"
        f" and give --patch the file. b4 says: {reason}"
    )


def _ancestry(mail: Mail | None, thread: Sequence[Mail]) -> Iterator[Mail]:
    unseen = {each.id: each for each in thread}
    while mail:
        yield mail
        parents = [*mail.ids("in-reply-to"), *reversed(mail.ids("references"))]
        mail = next((unseen.pop(parent) for parent in parents if parent in unseen), None)


def _posted_together(mail: Mail, anchor: Mail) -> bool:
    """A thread may also hold other versions, and others' counter-proposals."""

    def posting(each: Mail) -> tuple[object, ...]:
        return each.revision, each.place[1], each.is_reply

    def author(each: Mail) -> str:
        return parseaddr(each.headers.get("from", ""))[1].lower()

    numbered = anchor.place[1] and not anchor.is_reply
    together = posting(mail) == posting(anchor) and author(mail) == author(anchor)
    return mail is anchor or bool(numbered and together)
