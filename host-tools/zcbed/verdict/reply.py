"""A verdict as a mail for `git send-email`, which adds the sender. zcbed sends nothing."""

import re
from collections.abc import Sequence
from email.header import Header
from email.utils import getaddresses

from zcbed.kernel.mail import Mail
from zcbed.kernel.ordering import Patch
from zcbed.report.text import printable

_ADDRESS = re.compile(r"\w[\w.+=%'-]*@[\w.-]+", re.ASCII)
_REFERENCES_KEPT = 20


def answered_mail(patches: Sequence[Patch]) -> Mail | None:
    """The head of the last series, if it was ever a mail. Those before it are what it needs."""
    last = patches[-1]
    first = next((p for p in reversed(patches) if p.total == last.total and p.number == 1), last)
    return next((mail for mail in (last.cover, first.mail) if mail and mail.id), None)


def reply_to(mail: Mail, verdict: str) -> str:
    """To all. Of what a stranger wrote, only bare addresses and ids are more than text."""
    author = _addresses(mail, "reply-to") or _addresses(mail, "from")
    others = [each for each in _addresses(mail, "from", "to", "cc") if each not in author]
    ancestors = mail.ids("references") or mail.ids("in-reply-to")
    headers = {
        "To": ",\n ".join(author),
        "Cc": ",\n ".join(others),
        "Subject": _subject(mail),
        "In-Reply-To": f"<{mail.id}>",
        "References": "\n ".join(f"<{each}>" for each in [*ancestors, mail.id][-_REFERENCES_KEPT:]),
        "MIME-Version": "1.0",
        "Content-Type": "text/plain; charset=UTF-8",
        "Content-Transfer-Encoding": "8bit",
    }
    head = "".join(f"{name}: {value}\n" for name, value in headers.items() if value)
    # git would take such a line, as in a compiler's message, for one more recipient.
    body = re.sub(r"(?im)^(?=(cc|\S*-by):)", " ", verdict)
    return f"{head}\nzcbed tested the zerocopy contract before and after this change.\n\n{body}"


def _addresses(mail: Mail, *headers: str) -> list[str]:
    pairs = (pair for name in headers for pair in getaddresses([mail.headers.get(name, "")]))
    return list(dict.fromkeys(address for _, address in pairs if _ADDRESS.fullmatch(address)))


def _subject(mail: Mail) -> str:
    text = printable(mail.subject if mail.subject[:3].lower() == "re:" else f"Re: {mail.subject}")
    # Readers would decode "=?", and git refuses a cover letter's "*** SUBJECT HERE ***".
    plain = text.isascii() and not re.search(r"=\?|\*\*\*|\S{70}", text)
    return Header(text, "us-ascii" if plain else "utf-8", header_name="Subject").encode()
