"""Mails as clients and archives save them: what each is to a series, and its diff."""

import codecs
import email
import email.policy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from email.message import Message

_SEPARATOR = re.compile(rb"^From (?:\S+ .*\d\d:\d\d.*|-? ?)\n(?=[\w-]+:)", re.MULTILINE)
_MAIL = re.compile(rb"([\w-]+:.*\n([ \t].*\n)*)*?Subject:", re.IGNORECASE)
_DIFF = re.compile(rb"^(diff --git |--- .+\n\+\+\+ .+\n@@ )", re.MULTILINE)
_KEPT_HEADERS = ("from", "reply-to", "to", "cc", "message-id", "in-reply-to", "references")
_SUBJECT_LIMIT = 1000

_TAGS = re.compile(r"(?:\[[^]]*\] ?)*+")
_PATCH_TAG = re.compile(r"\[[^]]*(?:PATCH|RFC|\d/\d)", re.IGNORECASE)
# "Re:", "SV:", "Re[2]:", "RE :" or "Fwd:". Each language has its own, so none is listed.
_MARK = re.compile(r"[^][ :\uff1a]{1,16}(?:\[\d+\])? ?[:\uff1a] ?")
_MARKS = re.compile(rf"(?:{_MARK.pattern}{_TAGS.pattern})++")
_PLACE = re.compile(r"(?<![\d.])(\d{1,5}) ?(?:/|of) ?(\d{1,5})(?![\d.])")
_REVISION = re.compile(r"(?:(?<![a-z\d])|PATCH|RFC)v(\d{1,5})(?!\d|\.\d)", re.IGNORECASE)


@dataclass(frozen=True)
class Mail:
    """A plain diff counts as one without headers."""

    subject: str
    diff: bytes
    headers: Mapping[str, str] = field(default_factory=dict)
    """Those that thread and address it, undecoded, by their names in lower case."""
    is_reply: bool = False
    quotes_diff: bool = False
    """Whether the commit message holds a diff of its own."""
    base_commit: str | None = None
    has_prerequisites: bool = False

    @property
    def title(self) -> str:
        return _TAGS.sub("", self.subject, count=1)

    @property
    def tags(self) -> str:
        """Of a reply, those of the mail that it answers."""
        marks = _MARKS.match(self.title) if self.is_reply else None
        return self.subject.removesuffix(self.title) + "".join(
            re.findall(r"\[[^]]*\]", marks[0] if marks else "")
        )

    @property
    def place(self) -> tuple[int, int] | tuple[None, None]:
        found = _PLACE.search(self.tags)
        return (int(found[1]), int(found[2])) if found else (None, None)

    @property
    def revision(self) -> int:
        found = _REVISION.search(self.tags)
        return int(found[1]) if found else 1

    @property
    def is_cover(self) -> bool:
        return self.place[0] == 0 and not self.is_reply

    @property
    def id(self) -> str | None:
        return next(iter(self.ids("message-id")), None)

    def ids(self, header: str) -> list[str]:
        return re.findall(r"<([!-;=?-~]{1,900})>", self.headers.get(header, ""))


def clean(text: bytes) -> bytes:
    text = re.sub(rb"\r+\n?", b"\n", text.removeprefix(codecs.BOM_UTF8))
    return text if text.endswith(b"\n") else text + b"\n"


def read_mails(content: bytes) -> list[Mail]:
    """Of a mailbox, a mail or a plain diff, with `clean` line ends."""
    first, *rest = _SEPARATOR.split(content.lstrip())
    if _MAIL.match(first):
        return [_parse(raw) for raw in (first, *rest)]
    plain = [_with_bodies(Mail("", b""), [first])] if _DIFF.search(first) else []
    return [*plain, *map(_parse, rest)]


def mark_replies(mails: Sequence[Mail]) -> list[Mail]:
    """Some replies show only beside the mail that they answer."""
    tagged_titles = {mail.title for mail in mails if _PATCH_TAG.search(mail.tags)}
    subjects = {mail.id: mail.subject for mail in mails}

    def answers(mail: Mail) -> bool:
        parents = mail.ids("in-reply-to")
        if any(subjects.get(parent) == mail.subject for parent in parents):
            return True
        # Without a tag, "SV: net: fix" looks like "selftests: net: fix".
        if _PATCH_TAG.search(mail.tags):
            return False
        ends = (mark.end() for mark in _MARK.finditer(mail.title))
        threaded = bool(parents and tagged_titles and not mail.tags)
        return threaded or any(mail.title[end:] in tagged_titles for end in ends)

    return [replace(mail, is_reply=mail.is_reply or answers(mail)) for mail in mails]


def _parse(raw: bytes) -> Mail:
    message = email.message_from_bytes(raw, policy=email.policy.default)
    headers = {
        name.lower(): " ".join(value.split())
        for name, value in message.raw_items()
        if name.lower() in _KEPT_HEADERS
    }
    mail = Mail(" ".join(str(message["Subject"] or "").split())[:_SUBJECT_LIMIT], b"", headers)
    marks = _MARKS.match(mail.title)
    if _PATCH_TAG.search(mail.tags):  # "[PATCH] Re: a bug" is a patch, in answer to a report.
        is_reply = bool(re.match(rf"(?i)re: ?{_PATCH_TAG.pattern}", mail.title))
    else:
        is_reply = bool(marks and (_PATCH_TAG.search(marks[0]) or re.match(r"(?i)re:", marks[0])))
    return _with_bodies(replace(mail, is_reply=is_reply), list(_bodies(message)))


def _bodies(message: Message) -> Iterator[bytes]:
    for part in message.walk():
        body = part.get_payload(decode=True)
        if isinstance(body, bytes) and part.get_content_type() != "text/html":
            body = clean(body)
            if str(part.get_param("format")).lower() == "flowed":
                body = re.sub(rb"(?m)^ ", b"", body)  # RFC 3676 space-stuffing.
            yield body


def _with_bodies(mail: Mail, bodies: Sequence[bytes]) -> Mail:
    """Take each from its first diff on. git skips a signature, as it counts each hunk's lines."""
    for body in bodies:
        if first := _DIFF.search(body):
            # A commit message may quote a diff; the real one follows the "---" line.
            start = (_DIFF.search(body, _end_of_message(body)) or first).start()
            quotes = mail.quotes_diff or start > first.start()
            mail = replace(mail, diff=mail.diff + body[start:], quotes_diff=quotes)
        if base := re.search(rb"(?m)^base-commit: *([0-9a-f]{7,64}) *$", body):
            needs = b"\nprerequisite-" in body
            mail = replace(mail, base_commit=base[1].decode(), has_prerequisites=needs)
    return mail


def _end_of_message(body: bytes) -> int:
    """Where the first "---" is that does not remove a line "--" in a hunk."""
    old_lines = 0
    for line in re.finditer(rb".*\n", body):
        if hunk := re.match(rb"@@ -\d+(?:,(\d{1,9}))? ", line[0]):
            old_lines = int(hunk[1] or 1)
        elif old_lines and line[0][:1] in b" \n-+":
            old_lines -= line[0][:1] != b"+"
        elif line[0] == b"---\n":
            return line.start()
        else:
            old_lines = 0
    return 0
