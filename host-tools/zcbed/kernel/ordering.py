"""Which of a heap of mails are patches, and in what order they apply."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.mail import Mail, mark_replies
from zcbed.kernel.model import Progress


@dataclass(frozen=True)
class Patch:
    mail: Mail = field(repr=False)
    origin: Path
    number: int | None = None
    total: int | None = None
    cover: Mail | None = field(default=None, repr=False)
    options: tuple[str, ...] = ()
    """`-pN` and `-R`, from a quilt series."""
    fragments: tuple[Path, ...] = ()
    """Config that a shipped series needs once this, its last patch, is applied."""

    @property
    def title(self) -> str:
        """The subject without its tags, or the name of a plain diff's file."""
        return self.mail.title or self.origin.name

    @property
    def diff(self) -> bytes:
        return self.mail.diff

    def __str__(self) -> str:
        if self.title == self.origin.name:
            return str(self.origin)
        place = f"{self.number}/{self.total} " if self.number else ""
        return f"{place}{self.title!r} ({self.origin})"


def in_order(
    name: str, found: Sequence[tuple[Path, Mail]], note: Progress, *, whole: bool
) -> list[Patch]:
    """The patches among the mails that `name` gave. With `whole`, no series may lack one."""
    mails = mark_replies([mail for _, mail in found])
    covers = {(mail.revision, mail.place[1]): mail for mail in mails if mail.is_cover}
    patches: list[Patch] = []
    replies: list[Patch] = []
    for (file, _), mail in zip(found, mails, strict=True):
        number, total = mail.place
        patch = Patch(mail, file, number, total, covers.get((mail.revision, total)))
        if mail.is_cover:
            if mail.diff:
                note(f"leaving out the diff in the cover letter {patch}")
        elif mail.diff:
            (replies if mail.is_reply else patches).append(patch)
        elif "PATCH" in mail.tags.upper() and not mail.is_reply:
            raise ZcbedError(f"patch {patch} is empty: there is no unified diff in it")

    replies = [replace(reply, number=None, total=None) for reply in _once_each(replies)]
    if patches:
        patches = _once_each(patches)
        newest = max(patch.mail.revision for patch in patches)
        _one_revision(name, [*patches, *(r for r in replies if r.mail.revision > newest)])
        for reply in replies:
            note(f"leaving out the diff in the reply {reply}")
    elif len(replies) > 1:
        patches = _forwarded(name, replies)
    elif not (patches := replies):
        raise ZcbedError(f"{name} holds no patch: there is no unified diff in it")
    for patch in patches:
        if patch.mail.quotes_diff:
            note(f"leaving out the diff above the line '---' of {patch}")
    return [patch for series in _split(name, patches) for patch in _sorted(name, series, whole)]


def is_one_series(patches: Sequence[Patch]) -> bool:
    numbers = {patch.number for patch in patches if patch.number}
    return len(numbers) == len(patches) and len({patch.total for patch in patches}) == 1


def missing_numbers(series: Sequence[Patch]) -> list[int]:
    """An afterthought is numbered beyond the total, as in 4/3."""
    numbers = {patch.number or 0 for patch in series}
    return sorted(set(range(1, max(series[0].total or 0, *numbers) + 1)) - numbers)


def _once_each(patches: Sequence[Patch]) -> list[Patch]:
    """A mail that came both directly and through the list is saved twice, once with a footer."""
    kept: list[Patch] = []
    latest: dict[object, Patch] = {}
    for patch in patches:
        key = patch.mail.place, patch.title, patch.mail.revision
        if earlier := latest.get(key):
            short, long = sorted((earlier.diff.rstrip(), patch.diff.rstrip()), key=len)
            # Further apart, and in another mail, a patch may be applied again after its revert.
            same_mail = patch.mail.id and patch.mail.id == earlier.mail.id
            near = patch.number or same_mail or earlier is kept[-1]
            if near and long.startswith(short) and b"\n@@ " not in long[len(short) :]:
                continue
            if patch.number and not patch.mail.is_reply:
                raise ZcbedError(f"patch {patch} is there twice, with different diffs; keep one")
        latest[key] = patch
        kept.append(patch)
    return kept


def _one_revision(name: str, patches: Sequence[Patch]) -> None:
    revisions = sorted({patch.mail.revision for patch in patches})
    if len(revisions) > 1:
        names = " and ".join(f"v{revision}" for revision in revisions)
        raise ZcbedError(f"{name} mixes {names} of a series; keep one of them")


def _forwarded(name: str, replies: Sequence[Patch]) -> list[Patch]:
    """Marked mails, with no patch beside them, can still be a series that someone passed on."""
    patches = [Patch(reply.mail, reply.origin, *reply.mail.place) for reply in replies]
    if not is_one_series(patches):
        raise ZcbedError(f"{name} holds only replies, {len(replies)} with a diff; keep one of them")
    _one_revision(name, patches)
    return patches


def _split(name: str, patches: Sequence[Patch]) -> list[list[Patch]]:
    """Into series and single patches, each where its first mail stands."""
    every: list[list[Patch]] = []
    latest: dict[int | None, list[Patch]] = {}
    for patch in patches:
        series = latest.get(patch.total) if patch.number else None
        if series and any(other.number == patch.number for other in series):
            if missing_numbers(series):
                raise ZcbedError(
                    f"{name} mixes two series, each with a {patch.number}/{patch.total}"
                )
            series = None
        if series is None:
            every.append(series := [])
            latest[patch.total] = series
        series.append(patch)
    return every


def _sorted(name: str, series: Sequence[Patch], whole: bool) -> list[Patch]:
    if whole and (missing := missing_numbers(series)):
        raise ZcbedError(
            f"{name} lacks patch {missing[0]}/{series[0].total} of its series;"
            " to take only a part, give each mail a --patch of its own"
        )
    return sorted(series, key=lambda patch: patch.number or 0)
