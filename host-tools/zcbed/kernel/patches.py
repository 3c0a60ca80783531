"""Reading `--patch` arguments: diffs, mails, mailboxes and directories, as an ordered series."""

import codecs
import email
import email.policy
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from email.message import Message
from pathlib import Path

from zcbed.errors import ZcbedError, unknown_name
from zcbed.kernel.shipped import find_series, shipped_series

MAX_BYTES = 64 << 20

_SUFFIXES = (".patch", ".diff", ".eml", ".mbox", ".mbx")
_MBOX_SEPARATOR = re.compile(rb"^From \S+ .*\d\d:\d\d.*\n(?=[\w-]+:)", re.MULTILINE)
_MAIL = re.compile(rb"([\w-]+:.*\n([ \t].*\n)*)*?Subject:", re.IGNORECASE)
_DIFF = re.compile(rb"^(diff --git |--- .+\n\+\+\+ .+\n@@ )", re.MULTILINE)
_TAGS = re.compile(r"(\s*\[[^]]*\])*\s*")
_REPLY = re.compile(r"(\s*\[[^]]*\])*\s*(re|aw):", re.IGNORECASE)


@dataclass(frozen=True)
class Patch:
    title: str
    """The subject without its tags, or the name of a plain diff's file."""
    diff: bytes
    origin: Path
    number: int | None = None
    total: int | None = None
    revision: int = 1
    fragments: tuple[Path, ...] = ()
    """Config that a shipped series needs once this, its last patch, is applied."""

    def __str__(self) -> str:
        if self.title == self.origin.name:
            return str(self.origin)
        place = f"{self.number}/{self.total} " if self.number else ""
        return f"{place}'{self.title}' ({self.origin})"


def read_series(arguments: Iterable[str]) -> list[Patch]:
    """Return the patches in the order in which they apply."""
    series = [patch for argument in arguments for patch in _read_argument(argument)]
    return _by_number(series) if _is_one_series(series) else series


def _read_argument(argument: str) -> list[Patch]:
    series = find_series(argument)
    path = series or Path(argument).expanduser()
    fragments = tuple(sorted(series.glob("*.config"))) if series else ()
    if not argument or not path.exists():
        if re.fullmatch(r"[\w-]+", argument):
            raise unknown_name("patch file or shipped series", argument, shipped_series())
        raise ZcbedError(f"no such patch: {argument}")
    try:
        found = list(_read_directory(path) if path.is_dir() else _parse(path, _load(path)))
    except OSError as error:
        raise ZcbedError(f"cannot read the patch {error.filename}: {error.strerror}") from error
    if not found:
        raise ZcbedError(f"{path} holds no patch")
    *patches, last = _in_order(path, found)
    return [*patches, replace(last, fragments=fragments)]


def _read_directory(directory: Path) -> Iterator[Patch]:
    def natural(file: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(12), file.name)

    for file in sorted(directory.iterdir(), key=natural):
        if file.is_file() and not file.name.startswith("."):
            suffix = file.suffix.lower()
            if suffix in _SUFFIXES:
                yield from _parse(file, _load(file))
            elif suffix in ("", ".txt") and _mails(content := _load(file)):
                yield from _parse(file, content)


def _load(file: Path) -> bytes:
    with file.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ZcbedError(f"{file} is larger than {MAX_BYTES >> 20} MiB, the limit for a patch")
    if content.startswith(b"\x1f\x8b"):
        raise ZcbedError(f"{file} is compressed; gunzip it first")
    if b"\0" in content:
        raise ZcbedError(f"{file} is not a patch: it is binary or UTF-16, not UTF-8 text")
    return _clean(content).lstrip()


def _clean(text: bytes) -> bytes:
    text = re.sub(rb"\r+\n?", b"\n", text.removeprefix(codecs.BOM_UTF8))
    return text if text.endswith(b"\n") else text + b"\n"


def _mails(content: bytes) -> list[bytes]:
    first, *rest = _MBOX_SEPARATOR.split(content)
    return [first, *rest] if _MAIL.match(first) else rest


def _parse(file: Path, content: bytes) -> Iterator[Patch]:
    mails = _mails(content)
    if not mails:
        if not (diff := _diff(content)):
            raise ZcbedError(f"{file} holds no patch: there is no unified diff in it")
        yield Patch(file.name, diff, file)
    for raw in mails:
        mail = email.message_from_bytes(raw, policy=email.policy.default)
        subject = " ".join(str(mail["Subject"] or "").split())
        title = _TAGS.sub("", subject, count=1)
        tags = subject.removesuffix(title)
        place = re.search(r"(\d{1,5})/(\d{1,5})", tags)
        number, total = (int(place[1]), int(place[2])) if place else (None, None)
        # A cover letter may hold an interdiff, and a review a suggestion: neither is to be applied.
        if number == 0 or (_REPLY.match(subject) and len(mails) > 1):
            continue
        if _REPLY.match(subject):
            number = total = None
        diff = b"".join(map(_diff, _bodies(mail)))
        version = re.search(r"(?:\b|PATCH)v(\d{1,5})", tags, re.IGNORECASE)
        revision = int(version[1]) if version else 1
        patch = Patch(title or file.name, diff, file, number, total, revision)
        if diff:
            yield patch
        elif "PATCH" in tags.upper():
            raise ZcbedError(f"patch {patch} is empty: there is no unified diff in it")


def _bodies(mail: Message) -> Iterator[bytes]:
    for part in mail.walk():
        body = part.get_payload(decode=True)
        if isinstance(body, bytes) and part.get_content_type() != "text/html":
            body = _clean(body)
            if str(part.get_param("format")).lower() == "flowed":
                body = re.sub(rb"(?m)^ ", b"", body)  # RFC 3676 space-stuffing.
            yield body


def _diff(body: bytes) -> bytes:
    """From the first diff on. git skips the signature, as it counts each hunk's lines."""
    # A commit message may quote a diff; the real one follows the "---" line.
    start = _DIFF.search(body, _end_of_message(body)) or _DIFF.search(body)
    return body[start.start() :] if start else b""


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


def _in_order(path: Path, patches: list[Patch]) -> list[Patch]:
    # A mail that came both directly and through the list is saved twice.
    unique: dict[object, Patch] = {}
    for position, patch in enumerate(patches):
        unique.setdefault(
            (patch.number, patch.title, patch.revision, patch.number or position), patch
        )
    patches = list(unique.values())
    revisions = sorted({patch.revision for patch in patches})
    if len(revisions) > 1:
        names = " and ".join(f"v{revision}" for revision in revisions)
        raise ZcbedError(f"{path} mixes {names} of a series; keep one of them")
    if not _is_one_series(patches):
        return patches
    numbers = {patch.number or 0 for patch in patches}
    if missing := sorted(set(range(min(numbers), max(numbers))) - numbers):
        raise ZcbedError(f"{path} lacks patch {missing[0]}/{patches[0].total} of its series")
    return _by_number(patches)


def _is_one_series(patches: list[Patch]) -> bool:
    numbers = {patch.number for patch in patches if patch.number}
    return len(numbers) == len(patches) and len({patch.total for patch in patches}) == 1


def _by_number(patches: list[Patch]) -> list[Patch]:
    return sorted(patches, key=lambda patch: patch.number or 0)
